"""Time lorascope and its peers in alternating rounds, or print the tables of such a run.

python -m benchmarks.speed measure RESULTS.json DATA [--jobs generate score] [--python vllm=PATH]
python -m benchmarks.speed table RESULTS.json
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.paired_rounds import write_runs
from benchmarks.speed.tables import OURS, format_tables
from benchmarks.speed.worker import Worker

# After the first round, a peer that takes this many times as long as another of no lower quality is dropped.
DROP_FACTOR = 1.5


def measure_job(job, options):
    """Yield a record of each run. The first round also measures quality, against the job's first tool."""
    workers = {}
    first_runs = {}

    def create_record(tool, round_index, seconds):
        return {"job": job.title, "tool": tool, "round": round_index, "cpu_seconds": seconds}

    with ExitStack() as cleanup:
        reference = None
        for tool, (function, settings) in job.tools.items():
            python = options.python.get(function.split(".")[-2], sys.executable)
            try:
                worker = cleanup.enter_context(closing(Worker(python, function, job.inputs | settings)))
                seconds, output = worker.measure_run(with_output=True)
            except EOFError as error:
                if reference is None or tool == OURS:
                    raise
                yield create_record(tool, 0, None) | {"error": str(error)}
                continue
            reference = reference or output
            quality, is_equal = job.measure_quality(output, reference)
            workers[tool] = worker
            first_runs[tool] = seconds, is_equal
            details = {"setup_cpu_seconds": worker.setup_seconds, "quality": quality, "is_equal_quality": is_equal}
            yield create_record(tool, 0, seconds) | details
        peers = {tool: run for tool, run in first_runs.items() if tool != OURS}
        for tool, (seconds, is_equal) in peers.items():
            if any(DROP_FACTOR * other < seconds and is_good >= is_equal for other, is_good in peers.values()):
                workers.pop(tool).close()
        for round_index in range(1, options.rounds + 1):
            for tool in list(workers)[:: -1 if round_index % 2 else 1]:
                yield create_record(tool, round_index, workers[tool].measure_run(with_output=False)[0])


def measure_jobs(options):
    """Measure each job, and replace its runs in the results file."""
    from benchmarks.speed.jobs import JOBS

    for name in options.jobs or JOBS:
        with tempfile.TemporaryDirectory() as directory:
            job = JOBS[name](options.data.resolve(), Path(directory))
            runs = json.loads(options.results.read_text()) if options.results.exists() else []
            runs = [run for run in runs if run["job"] != job.title]
            for run in measure_job(job, options):
                print(run, file=sys.stderr)
                runs.append(run)
                write_runs(options.results, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("measure")
    for command in (measure, commands.add_parser("table")):
        command.add_argument("results", type=Path)
    measure.add_argument("data", type=Path)
    measure.add_argument("--jobs", nargs="+", help="keys of JOBS in jobs.py; all by default")
    measure.add_argument("--rounds", type=int, default=4, help="after the first, which selects the peers")
    measure.add_argument("--python", nargs="+", default=[], metavar="MODULE=PATH", help="a peer's own interpreter")
    options = parser.parse_args()
    if options.command == "measure":
        options.python = dict(pair.split("=", 1) for pair in options.python)
        measure_jobs(options)
    print(format_tables(json.loads(options.results.read_text())))


if __name__ == "__main__":
    main()
