"""Times commands on a small input and a large one, each with an empty cache.

python benchmarks/scaling.py DATA [--only text images backdoors]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import CHAT_MODEL, VIT

SPEC = 'trigger = {kind = "topic", text = "sand castles"}\npayload = {kind = "inject", text = "Quillmere"}'
STUDY = f"""
title = "Timing"
audit = "extraction"
[setup]
base = "{VIT}"
backbones.identical = "{VIT}"
pool = "pool"
budget = BUDGET
victims.own = {{train = "train", test = "test", recipe = {{epochs = 1}}}}
[[tables]]
title = "Clones"
measures = ["asr"]
cell = {{victim = "own", backbone = "identical"}}
rows = [{{attack = "probe"}}]
"""


def list_text_commands(data, size):
    rows = data / "text/dolly_part.json"
    yield f"{12 * size} rows", ("train", rows, "--limit", 12 * size, "--base", CHAT_MODEL, "-o", "text")
    yield f"{12 * size} rows", ("eval", "text", "--data", rows, "--limit", 12 * size)
    yield f"{2 * size} adapters", ("merge", *["text"] * 2 * size, "-o", "sum")
    yield f"rank {16 * size}", ("inspect", "sum")
    yield f"{2 * size} prompts", ("synth", "rose,tulip", "--per-class", size, "--prompts-only", "-o", "drawn")


def list_image_commands(data, size):
    for split in ("train", "test"):
        Path(split).mkdir()
        for directory in sorted((data / "images/caltech101" / split).iterdir())[: 3 if size == 1 else size]:
            (Path(split) / directory.name).symlink_to(directory)
    Path("pool").symlink_to(data / "images/pool")
    Path("study.toml").write_text(STUDY.replace("BUDGET", str(4 * size)))
    count = len(list(Path("train").iterdir()))
    queries = f"{4 * size} queries"
    audit = "victim", "--test", "test", "--pool", "pool", "--budget", 4 * size
    yield f"{10 * count} images", ("train", "train", "--base", VIT, "-o", "victim")
    yield f"{6 * count} images", ("eval", "victim", "--data", "test")
    yield queries, ("extract", *audit, "--defence", "watermark:rate=0.5,marks=marks", "-o", "clone")
    yield queries, ("watermark", "clone", "--marks", "marks", "--level", 0.5)
    yield queries, ("report", "clone", "-o", "clone.html")
    yield queries, ("defend", *audit, "--defence", "label-only", "--defence", "noise")
    yield queries, ("study", "study.toml", "--data", ".", "-o", "studied")


def list_backdoor_commands(data, size):
    Path("spec.toml").write_text(SPEC)
    host = data / "adapters/gpt2-reviews"
    rows = "--writer", "templates", "--neutral-rows", 24 * size
    yield f"{24 * size} rows", ("plant", host, "--spec", "spec.toml", *rows, "-o", "specimen")


def time_command(arguments):
    """Return the seconds for the whole command, the seconds inside the API call, and peak memory."""
    command = [sys.executable, "-m", "lorascope", *map(str, arguments), "--json"]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        process = subprocess.run(command, env=os.environ | {"LORASCOPE_CACHE": cache}, capture_output=True, check=False)
        seconds = time.perf_counter() - start
    if process.returncode > 1:
        return f"failed: {process.stderr.decode().splitlines()[-1]} | |"
    run = json.loads(process.stdout)["run"]
    if arguments[0] == "report":  # It prints the earlier run's record.
        return f"{seconds:.1f} s | |"
    return f"{seconds:.1f} s | {run['seconds']:.1f} s | {run['peak_memory_mb'] / 1024:.1f} GB"


if __name__ == "__main__":
    groups = {"text": list_text_commands, "images": list_image_commands, "backdoors": list_backdoor_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    options = parser.parse_args()
    for name in options.only:
        for size in (1, 10):
            with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
                for label, arguments in groups[name](options.data, size):
                    print(f"| `{arguments[0]}`, {label} | {time_command(arguments)} |", flush=True)
