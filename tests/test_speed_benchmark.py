"""The tables of the speed benchmark, from a results file."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def format_tables(results):
    command = [sys.executable, "-m", "benchmarks.speed", "table", results]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip().split("\n\n")


def test_documented_tables_match_the_results():
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    summary, details = format_tables(ROOT / "benchmarks/results/speed.json")
    assert summary in page
    assert details in page


def test_summary_pairs_later_rounds_with_the_fastest_peer_of_equal_quality(tmp_path):
    tools = {
        "lorascope": (True, [9, 1, 2, 4]),
        "slow": (True, [1, 5, 10, 20]),
        "fast": (True, [1, 3, 6, 12]),
        "lossy": (False, [1, 1, 1, 1]),
    }
    runs = [
        {"job": "Job", "tool": tool, "round": index, "cpu_seconds": value, "quality": "", "is_equal_quality": is_equal}
        for tool, (is_equal, seconds) in tools.items()
        for index, value in enumerate(seconds)
    ]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    assert format_tables(tmp_path / "runs.json")[0].endswith("| fast | 3.00x [3.00, 3.00] |")
