"""Reads JSON and JSON Lines files as rows, in each layout that pandas and the datasets library write."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lorascope.data.cells import HeaderPredicate, normalise_column_name, read_lines
from lorascope.data.chat import is_message_list
from lorascope.data.omissions import Omissions
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.runtime.files import read_json


def read_json_rows(path: Path, is_header: HeaderPredicate, omissions: Omissions) -> Iterator[tuple[str, object]]:
    """Yield the location and the value of each row. A file with a single JSON value holds the whole table."""
    values = _read_values(path)
    first_values = list(islice(values, 2))
    if len(first_values) != 1:
        yield from chain(first_values, values)
        return
    try:
        for number, row in enumerate(_split_document(first_values[0][1], is_header, omissions), 1):
            yield f"row {number}", row
    except ValueError as error:
        raise LorascopeError(f"{path} {error}.") from None


def _read_values(path: Path) -> Iterator[tuple[str, object]]:
    if path.suffix.lower() == ".json" or next(read_lines(path), "").strip() in ("[", "{"):
        try:
            yield "row 1", read_json(path, "data file")
            return
        except LorascopeError as error:
            if "Extra data" not in str(error):  # The datasets library saves JSON Lines under this suffix.
                raise
    for line_number, line in enumerate(read_lines(path), 1):
        try:
            if text := line.lstrip("\ufeff").strip():
                yield f"line {line_number}", json.loads(text)
        except (ValueError, RecursionError) as error:
            raise LorascopeError(
                f"In {path}, line {line_number} is not valid JSON ({error}); write one complete object on each line."
            ) from error


def _split_document(document: Any, is_header: HeaderPredicate, omissions: Omissions) -> Iterable[object]:
    def has_columns(names: Iterable[object]) -> bool:
        return is_header({normalise_column_name(str(name)) for name in names})

    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and not is_message_list(value)}
    objects = {key: value for key, value in document.items() if isinstance(value, dict)}
    if {"columns", "data"} <= lists.keys():  # orient="split"
        return _zip_split_rows(lists["columns"], lists["data"])
    tables = [key for key, rows in lists.items() if any(isinstance(row, dict) and has_columns(row) for row in rows[:9])]
    if len(tables) > 1:
        raise ValueError(f"has several tables ({format_truncated_list(tables)}); save the one to use in its own file")
    if not tables:
        if has_columns(lists):  # DataFrame.to_dict("list") and Dataset.to_dict()
            return _transpose_columns({key: dict(enumerate(cells)) for key, cells in lists.items()}, document)
        if has_columns(objects):  # orient="columns"
            return _transpose_columns(objects, document)
        if any(map(has_columns, objects.values())) and not has_columns(document):  # orient="index"
            return document.values()
        if has_columns(document) or len(lists) != 1:
            return [document]
    table_key = (tables or list(lists))[0]  # orient="table", or any other wrapper around one list
    for key in document:
        if key != table_key:
            omissions.add_name("keys", f"Rows are read from {table_key!r}, and these keys are not used", key)
    return lists[table_key]


def _zip_split_rows(columns: list[Any], rows: list[Any]) -> Iterator[dict[str, Any]]:
    names = list(map(str, columns))
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(set(names)):
            raise ValueError(
                f"has orient='split', but row {number} lacks one cell for each distinct column; correct it"
            )
        yield dict(zip(names, cells, strict=True))


def _transpose_columns(columns: dict[str, dict[Any, Any]], document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one row for each index label. The other values of `document` are repeated in every row."""
    labels = next(iter(columns.values())).keys()
    if any(column.keys() != labels for column in columns.values()):
        lengths = format_truncated_list((f"{name}: {len(column)}" for name, column in columns.items()), 8)
        raise ValueError(f"has columns with different lengths or index labels ({lengths}); give each one cell per row")
    for label in labels:
        yield document | {name: column[label] for name, column in columns.items()}
