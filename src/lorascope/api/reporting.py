"""The `report` command."""

from pathlib import Path

from lorascope.records import Record, read_record, resolve_record_path
from lorascope.report import write_report


def render(run: Record | str | Path, output: str | Path, *, overwrite: bool = False) -> Record:
    """Write the report of a run.

    Args:
        run: A record, a file with a command's JSON output, or an output directory.
        output: The report's path. Its suffix selects HTML, Markdown or SARIF.
        overwrite: Replace an existing report.

    Returns:
        The run's record.
    """
    record = run if isinstance(run, Record) else read_record(run)
    write_report(record, output, overwrite, [] if isinstance(run, Record) else [resolve_record_path(run)])
    return record
