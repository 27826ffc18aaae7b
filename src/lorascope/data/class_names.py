"""Reads the class names of a classifier's head, in the head's order."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from lorascope.data.cells import format_cell, normalise_column_name, read_lines
from lorascope.data.delimited import SEPARATORS, find_header, split_line
from lorascope.data.images import read_image_set
from lorascope.data.labelled import normalise_class_name
from lorascope.data.omissions import Omissions
from lorascope.data.tables import read_rows
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Loaded
from lorascope.runtime.files import read_json, require_path

# In order of preference. `label` and `class` hold either the name or the index.
NAME_COLUMNS = (
    *("name", "class_name", "classname", "label_name", "category_name", "display_name"),
    *("class", "label", "category", "names", "classes", "labels", "categories"),
)
INDEX_COLUMNS = (
    *("index", "idx", "class_index", "id", "class_id", "classid", "label_id", "category_id"),
    *("label", "class", "column_1"),
)
KNOWN_COLUMNS = frozenset({*NAME_COLUMNS, *INDEX_COLUMNS, ""})
NUMBERED_LINE = re.compile(r'"?(?P<index>\d{1,9})"?(?P<separator> *[,;\t|:] *|[.)] +| +)(?P<name>.+)')
MAX_LINE_COUNT = 1_000_000


def read_class_names(source: str | Path) -> Loaded[tuple[str, ...]]:
    """Return two or more distinct names from a comma-separated string, a directory, or a text, table or JSON file."""
    omissions = Omissions(source)
    if isinstance(source, str) and "," in source and not os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111 - Path raises if it is too long
        raw_names = source.split(",")
    else:
        path = require_path(source, "class list")
        if path.is_dir() and not (path / "classes.json").is_file():
            return Loaded(read_image_set(path).value.classes)
        raw_names = _read_class_file(path / "classes.json" if path.is_dir() else path, omissions)
    names = tuple(name.strip() for name in raw_names if name.strip())
    if repeated := [name for name, count in Counter(map(normalise_class_name, names)).items() if count > 1]:
        raise LorascopeError(f"{source} names '{repeated[0]}' twice; give each class one distinct name.")
    if len(names) < 2:
        raise LorascopeError(f"{source} names fewer than two classes; write one name on each line.")
    return Loaded(names, omissions.list_skipped())


def _has_name_column(columns: set[str]) -> bool:
    return not columns.isdisjoint(NAME_COLUMNS)


def _read_class_file(path: Path, omissions: Omissions) -> list[str]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _read_json_names(path, omissions)
    if suffix in (".jsonl", ".ndjson", ".parquet"):
        return _read_table_names(path, omissions)
    lines = [line.strip() for line in islice(read_lines(path), MAX_LINE_COUNT + 1)]
    if len(lines) > MAX_LINE_COUNT:
        raise LorascopeError(f"{path} exceeds the limit of {MAX_LINE_COUNT:,} lines; give a list of class names.")
    lines = [line.rstrip(f"{SEPARATORS} ") for line in lines]
    is_table = suffix in (".csv", ".tsv")
    if header := find_header(path, _has_name_column):
        preceding_lines = lines[: header.line_number - 1]
        is_known_header = len(header.names) > 1 and KNOWN_COLUMNS.issuperset(map(normalise_column_name, header.names))
        if is_known_header or (is_table and (header.named_column_count > 1 or not any(preceding_lines[-1:]))):
            return _read_table_names(path, omissions)
        if is_table or not any(preceding_lines):
            raise LorascopeError(
                f"In {path}, line {header.line_number} ({header.line.strip()!r}) is either a header or a class; "
                "make a header the first line of a .csv file, or write the names as a JSON list."
            )
    return _parse_headerless_lines(list(filter(None, lines)), path, is_table)


def _parse_headerless_lines(lines: list[str], path: Path, is_table: bool) -> list[str]:
    if len(lines) == 1:
        return max((split_line(lines[0], separator) for separator in SEPARATORS), key=len)
    if is_table and lines and normalise_column_name(lines[0]) in INDEX_COLUMNS:
        raise LorascopeError(f"{path} has only the column {lines[0]!r}; add the class names in a column called 'name'.")
    matches = [match for line in lines if (match := NUMBERED_LINE.fullmatch(line))]
    indices = [int(match["index"]) for match in matches]
    has_space_separator = any(not match["separator"].strip(" ") for match in matches)
    if len(matches) > max(1, len(lines) // 2) and (_is_consecutive(indices) or not has_space_separator):
        if has_space_separator or len(matches) < len(lines):
            line = next((line for line in lines if not NUMBERED_LINE.fullmatch(line)), lines[0])
            raise LorascopeError(
                f"In {path}, the leading numbers are either indices or parts of the names (see {line!r}); write each "
                "line as INDEX,NAME, or write the names as a JSON list."
            )
        return _order_by_index(indices, [_parse_name(match["name"], path, is_table) for match in matches], path)
    return [_parse_name(line, path, is_table) for line in lines]


def _parse_name(text: str, path: Path, is_table: bool) -> str:
    """Return the one name in `text`. In a text file it can contain commas, as ImageNet's names do."""
    separators = "\t" if not is_table or path.suffix.lower() == ".tsv" else SEPARATORS
    cells = split_line(text, separators[0])
    if len(cells) > 1 or (not text.startswith('"') and any(separator in text for separator in separators)):
        raise LorascopeError(f"{path} has several columns (see {text!r}); add a header that calls one of them 'name'.")
    return cells[0] if text.endswith('"') else text


def _read_json_names(path: Path, omissions: Omissions) -> list[str]:
    document = read_json(path, "class list")
    if isinstance(document, dict):
        document = document.get("id2label", document)
    if isinstance(document, list) and all(isinstance(name, str) for name in document):
        return document
    if isinstance(document, dict):
        if all(key.isdecimal() and isinstance(name, str) for key, name in document.items()):
            return _order_by_index(list(map(int, document)), list(document.values()), path)
        if all(isinstance(index, int) for index in document.values()):
            return _order_by_index(list(document.values()), list(document), path)
    return _read_table_names(path, omissions)


def _read_table_names(path: Path, omissions: Omissions) -> list[str]:
    names = []
    indices = []
    for row in read_rows(path, _has_name_column, omissions):
        texts = {column: format_cell(value).strip() for column, value in row.cells.items()}
        columns = [column for column in NAME_COLUMNS if texts.get(column)]
        if not columns:
            raise LorascopeError(f"In {path}, {row.location} has no class name; write one in a column called 'name'.")
        name_column = min(columns, key=lambda column: texts[column].isdecimal())
        del row.cells[name_column]
        names.append(texts[name_column])
        index_columns = (column for column in INDEX_COLUMNS if column in row.cells and texts[column].isdecimal())
        if index_column := next(index_columns, None):
            del row.cells[index_column]
            indices.append(int(texts[index_column]))
    return _order_by_index(indices, names, path) if indices else names


def _is_consecutive(indices: Sequence[int]) -> bool:
    return any(sorted(indices) == list(range(start, start + len(indices))) for start in (0, 1))


def _order_by_index(indices: Sequence[int], names: Sequence[str], path: Path) -> list[str]:
    """Return `names` by ascending index. Indices with gaps are identifiers, and must agree with the file's order."""
    is_ascending = list(indices) == sorted(set(indices))
    if len(indices) != len(names) or not (is_ascending or _is_consecutive(indices)):
        raise LorascopeError(
            f"{path} has {len(names)} names with the indices {format_truncated_list(indices, 8)}, which give no "
            "order; number every class once, from 0."
        )
    return [name for _, name in sorted(zip(indices, names, strict=True))]
