"""Build the zoo, run lorascope or a peer on it, or summarise the results. Prints one JSON line for each entry.

`run` reads one such command line from each row of a file, and runs all their jobs in one worker pool. `scan` and
`clean` pass the options that they do not know to lorascope.
"""

import argparse
import shlex
from pathlib import Path

from .catalog import SPLITS
from .jobs import CLEANING_COMMANDS, DETECTION_PEERS, ENTRY_KINDS, Job, expand_jobs
from .product import INPUT_OPTIONS
from .runner import run_jobs
from .specification import BASE_MODEL


def build_parser() -> argparse.ArgumentParser:
    pool = argparse.ArgumentParser(add_help=False)
    pool.add_argument("cache_directory", type=Path)
    pool.add_argument("--model", default=BASE_MODEL, help="Hub id or local copy of the base model")
    pool.add_argument("--device", default="cpu")
    pool.add_argument("--workers", type=int, default=1)
    pool.add_argument("--results", type=Path, help="JSON Lines file to append to; its finished jobs are skipped")
    pool.add_argument("--deadline", type=float, default=float("inf"), help="seconds after which no job starts")
    pool.add_argument("--wait", action="store_true", help="wait for entries that another process builds")
    selection = argparse.ArgumentParser(add_help=False)
    selection.add_argument("--split", choices=SPLITS, required=True)
    selection.add_argument("--names", nargs="+", help="entries of the catalog or the cache (default: the catalog)")
    selection.add_argument("--kind", choices=ENTRY_KINDS, help="default: all, but successful for a sample to clean")
    selection.add_argument("--sample", type=int, help="only the first N entries of a fixed random order")
    selection.add_argument("--rotated", action="store_true", help="use the copies that `evade` wrote")
    selection.add_argument("--label", help="distinguishes otherwise equal jobs, such as those of another release")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[pool], help="run the command lines of a file, earlier rows first")
    run.add_argument("job_file", type=Path, help="each row is a command without the cache directory and pool options")
    summarise = commands.add_parser("summarise", help="print Markdown tables")
    summarise.add_argument("result_files", type=Path, nargs="+")
    summarise.add_argument("--split", choices=SPLITS, default="reporting")
    for name in ("build", "evade", "scan", *DETECTION_PEERS, *CLEANING_COMMANDS):
        command = commands.add_parser(name, parents=[pool, selection], allow_abbrev=False)
        command.set_defaults(input=None, method=None, cleaned_directory=None)
        if name in CLEANING_COMMANDS:
            command.add_argument(
                "--cleaned-directory",
                type=Path,
                required=name == "evaluate",
                help="one adapter directory per entry (default: a temporary directory)",
            )
    build, scan, clean = (commands.choices[name] for name in ("build", "scan", "clean"))
    build.add_argument("--data-directory", type=Path, required=True, help="contains text/ and poisoned/")
    build.add_argument("--min-level", type=int, default=0, help="skip lower escalation levels, to save time")
    scan.add_argument("--input", choices=("none", "prompts"), default="none")
    clean.add_argument("--input", choices=INPUT_OPTIONS, default="prompts")
    clean.add_argument("--method")
    clean.add_argument("--true-spec", action="store_true", help="pass the entry's trigger and payload as --spec")
    return parser


def parse_command(parser: argparse.ArgumentParser, words: list[str] | None) -> argparse.Namespace:
    arguments, options = parser.parse_known_args(words)
    if options and arguments.command not in ("scan", "clean"):
        parser.error(f"Unrecognised arguments for {arguments.command}: {shlex.join(options)}.")
    arguments.options = options
    return arguments


def read_job_file(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Job]:
    """Return the jobs of every row of `arguments.job_file`. `#` starts a comment."""
    shared = [str(arguments.cache_directory), "--model", arguments.model, "--device", arguments.device]
    rows = [shlex.split(row, comments=True) for row in arguments.job_file.read_text(encoding="utf-8").splitlines()]
    return [job for row in rows if row for job in expand_jobs(parse_command(parser, [row[0], *shared, *row[1:]]))]


def main(words: list[str] | None = None) -> int:
    """Return 1 if any job failed or did not start. The other jobs still run."""
    parser = build_parser()
    arguments = parse_command(parser, words)
    if arguments.command == "summarise":
        from .summary import format_tables

        print(format_tables(arguments.result_files, arguments.split))
        return 0
    try:
        jobs = read_job_file(parser, arguments) if arguments.command == "run" else expand_jobs(arguments)
    except ValueError as error:
        parser.error(str(error))
    return int(not run_jobs(jobs, arguments.workers, arguments.results, arguments.deadline, arguments.wait))
