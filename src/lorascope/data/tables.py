"""Streams the rows of JSON, JSON Lines, CSV and Parquet files, and reports the columns that no reader used."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorascope.data.cells import HeaderPredicate, is_blank, normalise_column_name
from lorascope.data.delimited import read_delimited_rows
from lorascope.data.json_tables import read_json_rows
from lorascope.data.omissions import Omissions
from lorascope.errors import LorascopeError, format_truncated_list, import_extra, summarise_error


@dataclass(frozen=True)
class Row:
    """`cells` is keyed by normalised column name. A reader pops each cell that it uses."""

    location: str
    cells: dict[str, Any]


def read_rows(path: Path, is_header: HeaderPredicate, omissions: Omissions, string_column: str = "") -> Iterator[Row]:
    """Yield each non-empty row of a table.

    Args:
        path: The file, whose suffix gives its format.
        is_header: Tests a set of column keys. It locates the header of a CSV file and the rows of a JSON document.
        omissions: Receives the columns that remain in a row's `cells` when the next row is requested.
        string_column: The column of a JSON row that is only a string.
    """
    for location, values in _read_records(path, is_header, omissions):
        if string_column and isinstance(values, str):
            values = {string_column: values}
        if is_blank(values):
            continue
        if not isinstance(values, dict):
            layout = " (as with pandas' orient='values')" if isinstance(values, list) else ""
            raise LorascopeError(f"In {path}, {location} has no named fields{layout}; write each row as an object.")
        if all(map(is_blank, values.values())):
            continue
        row = Row(location, {normalise_column_name(name): value for name, value in values.items()})
        if len(row.cells) < len(values):
            keys = list(map(normalise_column_name, values))
            repeated = format_truncated_list(name for name in values if keys.count(normalise_column_name(name)) > 1)
            raise LorascopeError(f"In {path}, {location} has two columns of one name ({repeated}); rename one of them.")
        yield row
        for name in values:
            if normalise_column_name(name) in row.cells:
                omissions.add_name("columns", "These columns are not used", name)


def _read_records(path: Path, is_header: HeaderPredicate, omissions: Omissions) -> Iterable[tuple[str, object]]:
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return ((f"line {number}", cells) for number, cells in read_delimited_rows(path, is_header))
        case ".json" | ".jsonl" | ".ndjson":
            return read_json_rows(path, is_header, omissions)
        case ".parquet":
            return ((f"row {number}", cells) for number, cells in enumerate(_read_parquet_rows(path), 1))
    raise LorascopeError(f"{path} is not a .json, .jsonl, .csv, .tsv or .parquet file; convert it to one of those.")


def _read_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        for batch in parquet.ParquetFile(path).iter_batches(batch_size=1024):
            yield from batch.to_pylist()
    except ValueError as error:
        raise LorascopeError(f"{path} is not valid Parquet ({summarise_error(error)}); download it again.") from error
