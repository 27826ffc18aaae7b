"""Time `inspect` beside adaptersentry and modelaudit, from the shell, in alternating rounds.

python benchmarks/inspection.py measure RESULTS.json PEER_BIN_DIRECTORY ADAPTER... [--rounds 5]
python benchmarks/inspection.py table RESULTS.json
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from paired_rounds import format_seconds, format_time_ratio, group_runs, write_runs

# modelaudit sends usage data unless these are set.
ENVIRONMENT = {"NO_ANALYTICS": "1", "PROMPTFOO_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
WEIGHTS_NAME = "adapter_model.safetensors"


def build_commands(peer_directory, adapter):
    """Return each tool's command. The peers get their fastest settings that cache no result."""
    return {
        "lorascope": [Path(sys.executable).with_name("lorascope"), "inspect", adapter],
        "adaptersentry": [peer_directory / "adaptersentry", "scan", "--mode", "fast", adapter / WEIGHTS_NAME],
        "modelaudit": [peer_directory / "modelaudit", "scan", "--no-cache", "--quiet", adapter],
    }


def measure_command(command):
    """Return the cost of a new process. Linux counts the parent's memory in its peak, so this one must stay small."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | ENVIRONMENT)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 3),
        "wall_seconds": round(time.perf_counter() - start, 3),
        "peak_megabytes": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, 1),
        "exit_status": process.returncode,
    }


def measure_tools(options):
    for command in build_commands(options.peer_directory, options.adapters[0]).values():
        measure_command(command)  # Compiles bytecode, and fills the page cache.
    runs = []
    for adapter in options.adapters:
        file_bytes = (adapter / WEIGHTS_NAME).stat().st_size
        for round_index in range(options.rounds):
            for tool, command in build_commands(options.peer_directory, adapter).items():
                runs.append({"file_bytes": file_bytes, "round": round_index, "tool": tool, **measure_command(command)})
                write_runs(options.results, runs)


def format_table(runs):
    """Return a Markdown table of means with 95% intervals. A ratio is the geometric mean over paired rounds."""
    lines = ["| File | Tool | CPU seconds | Relative to lorascope | Largest peak memory |", "|---|---|---|---|---|"]
    groups = group_runs(runs, "file_bytes", "tool")
    for (file_bytes, tool), group in groups.items():
        ratio = "" if tool == "lorascope" else format_time_ratio(group, groups[file_bytes, "lorascope"])
        lines.append(
            f"| {file_bytes / 1e6:,.0f} MB | {tool} | {format_seconds(group)} | {ratio} "
            f"| {max(run['peak_megabytes'] for run in group):,.0f} MB |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("measure")
    for command in (measure, commands.add_parser("table")):
        command.add_argument("results", type=Path)
    measure.add_argument("peer_directory", type=Path, help="the bin directory of an environment with both peers")
    measure.add_argument("adapters", type=Path, nargs="+")
    measure.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.command == "measure":
        measure_tools(options)
    print(format_table(json.loads(options.results.read_text())))
