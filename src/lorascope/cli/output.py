"""Prints a record and ends the command with its status."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from lorascope.errors import LorascopeError

if TYPE_CHECKING:
    from lorascope.records import Record


def run_command(
    call_api: Callable[[], Record],
    as_json: bool,
    html: Path | None = None,
    overwrite: bool = False,
    *,
    sarif: Path | None = None,
    use_exit_status: bool = True,
) -> NoReturn:
    """Call the API, write its reports, and exit with the record's status, or with 0 unless `use_exit_status`."""
    import json
    import sys
    from contextlib import redirect_stdout

    from rich.console import Console

    from lorascope.report import (
        build_document,
        check_report_path,
        escape_control_characters,
        print_document,
        write_report,
    )
    from lorascope.runtime.progress import show_progress

    if sarif and sarif.suffix.lower() != ".sarif":
        raise LorascopeError(f"{sarif} does not end in .sarif, which dashboards look for; rename it.")
    report_paths = [check_report_path(path, overwrite) for path in (sarif, html) if path]
    with show_progress(), redirect_stdout(sys.stderr):  # Some libraries print.
        record = call_api()
    try:
        for path in report_paths:
            write_report(record, path, overwrite)
    finally:
        if as_json:  # ASCII only, so no escape code gets through.
            print(json.dumps(json.loads(record.model_dump_json()), indent=2))
        else:
            print_document(build_document(record), Console(width=None if sys.stdout.isatty() else 120))
    if use_exit_status and record.exit_status == 2:
        print(f"Error: {escape_control_characters(build_document(record).conclusion)}", file=sys.stderr)
    raise typer.Exit(record.exit_status if use_exit_status else 0)
