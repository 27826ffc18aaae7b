"""Writes records, and reads and migrates stored ones."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorascope import records
from lorascope.errors import LorascopeError
from lorascope.records.base import Record
from lorascope.runtime.files import check_format_version, read_json, require_path
from lorascope.runtime.output import write_file

RECORD_NAME = "run.json"
FORMAT_VERSION = 1


def write_record(record: Record, directory: Path) -> None:
    write_file(directory / RECORD_NAME, record.model_dump_json(indent=2) + "\n")


def resolve_record_path(source: str | Path) -> Path:
    """Return `source` if it is a file, and the path of its run.json if it is a directory."""
    path = require_path(source, "run record")
    return path / RECORD_NAME if path.is_dir() else path


def _get_record_class(command: object) -> type[Record]:
    """Return the exported subclass of `Record` for `command`, or raise a KeyError."""
    classes = (getattr(records, name) for name in dir(records) if name.endswith("Record") and name != "Record")
    return {record_class.model_fields["command"].default: record_class for record_class in classes}[command]


def _migrate_record(values: Any) -> Any:
    """Add the fields that earlier versions of format 1 did not write and that have no default."""
    if values["command"] == "inspect" and "verdict" not in values:
        verdict = "suspicious" if values.get("findings") else "incomplete" if values.get("skipped") else "nothing-found"
        return values | {"verdict": verdict}
    return values


def read_record(source: str | Path) -> Record:
    """Read a stored record, of this or an earlier release.

    Args:
        source: A file with the output of `--json`, or an output directory with a run.json.

    Returns:
        An instance of the command's subclass of `Record`.
    """
    values: Any = read_json(resolve_record_path(source), "run record")
    check_format_version(values, FORMAT_VERSION, source)
    try:
        return _get_record_class(values["command"]).model_validate(_migrate_record(values))
    except (KeyError, TypeError, ValidationError) as error:
        raise LorascopeError(f"{source} is not a lorascope run record; give a command's JSON output.") from error
