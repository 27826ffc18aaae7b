"""Reads CSV and TSV files: the header's position, the separator and the quoting convention."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

from lorascope.data.cells import MAX_LINE_CHARACTERS, HeaderPredicate, normalise_column_name, read_lines
from lorascope.errors import LorascopeError, format_truncated_list

SEPARATORS = ",;\t|"
CODE_FENCE = "```"
HEADER_SEARCH_LINES = 30
MAX_HEADER_CHARACTERS = 100_000
# Writers quote a TSV cell only if it matches. Excel includes the separators of its other formats.
QUOTABLE_CELL = re.compile(r'["\t\r\n,;]|^\s|\s$|^$')


@dataclass(frozen=True)
class Header:
    line_number: int
    line: str
    separator: str
    names: list[str]

    @property
    def named_column_count(self) -> int:
        return sum(map(bool, self.names))


def split_line(line: str, separator: str) -> list[str]:
    """Return the stripped cells of one line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def find_header(path: Path, is_header: HeaderPredicate) -> Header | None:
    """Return the first line that satisfies `is_header` under some separator, or None.

    A line with one cell is a title if the next non-blank line is a header with more columns.
    """
    separators = "\t" + SEPARATORS if path.suffix.lower() == ".tsv" else SEPARATORS
    header = None
    for line_number, line in enumerate(islice(read_lines(path), HEADER_SEARCH_LINES), 1):
        if not line.strip(f"{SEPARATORS} \r\n") or len(line) > MAX_HEADER_CHARACTERS:
            continue
        splits = (Header(line_number, line, separator, split_line(line, separator)) for separator in separators)
        match = next((split for split in splits if is_header(set(map(normalise_column_name, split.names)))), None)
        if match and match.named_column_count > 1:
            return match
        if header:
            break
        header = match
    return header


def read_delimited_rows(path: Path, is_header: HeaderPredicate) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells of each row below the header. An unnamed column is `column N`."""
    header = find_header(path, is_header)
    if header is None:
        if first_line := next((line.strip()[:120] for line in read_lines(path) if line.strip()), None):
            raise LorascopeError(
                f"{path} has no header with the expected columns (it starts {first_line!r}); rename them, or for text "
                "data name them with `prompt_column` and `answer_column`."
            )
        return
    keys = list(map(normalise_column_name, header.names))
    if repeated := {key for key in keys if key and keys.count(key) > 1}:
        raise LorascopeError(f"{path} has two columns named {format_truncated_list(repeated)}; rename one of them.")
    has_literal_quotes = header.separator == "\t" and _has_literal_quotes(path, header)
    reader = csv.reader(
        _read_body(path, header),
        delimiter=header.separator,
        quoting=csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=not has_literal_quotes and len(keys) > 1 and _has_padded_separators(path, header),
        strict=True,
    )
    line_number = header.line_number + 1
    try:
        for cells in reader:
            # With one column, writers that use another separator do not quote the commas of a sentence.
            if len(keys) == 1 and all(cell.startswith(" ") for cell in cells[1:]):
                cells = [header.separator.join(cells)]
            if any(cell.strip() for cell in cells[len(keys) :]):
                raise csv.Error(f"it has {len(cells)} cells and the header has {len(keys)}")
            # Concatenated files repeat their header, with its byte order mark.
            is_repeated_header = [
                normalise_column_name(cell[:100].lstrip("\ufeff").strip('"')) for cell in cells
            ] == keys
            if not is_repeated_header and cells != [CODE_FENCE]:
                columns = enumerate(zip(header.names, cells, strict=False), 1)
                yield line_number, {name or f"column {i}": cell for i, (name, cell) in columns if name or cell.strip()}
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise LorascopeError(
            f"In {path}, line {line_number} is not valid CSV ({error}); check its quotes and separators."
        ) from error


def _read_body(path: Path, header: Header) -> Iterator[str]:
    return islice(read_lines(path), header.line_number, None)


def _has_padded_separators(path: Path, header: Header) -> bool:
    """Return True if spaces follow a separator in the header or precede an opening quote. Otherwise they are data."""
    separator = re.escape(header.separator)
    padded_quote = re.compile(rf'{separator} +"[^"\r\n{separator}]')
    return f"{header.separator} " in header.line or any(map(padded_quote.search, _read_body(path, header)))


def _has_literal_quotes(path: Path, header: Header) -> bool:
    """Return True if each line of a TSV file is a complete row, and its quotes are not those that a CSV writer adds."""
    tab_count = header.line.count("\t")
    if '"' in header.line or any(line.count("\t") != tab_count for line in _read_body(path, header) if line.strip()):
        return False
    parsed_lines, source_lines = tee(_read_body(path, header))
    reader = csv.reader(parsed_lines, delimiter="\t", skipinitialspace="\t " in header.line, strict=True)
    line_count = 0
    ambiguous_line_number = None
    try:
        for cells in reader:
            lines = list(islice(source_lines, reader.line_num - line_count))
            if not all(_is_writer_output(cell, "".join(lines)) for cell in cells):
                return True
            if len(lines) > 1 and not any(line.startswith("\t") for line in lines[1:]):
                ambiguous_line_number = ambiguous_line_number or header.line_number + line_count + 1
            line_count = reader.line_num
    except csv.Error:
        return True
    if ambiguous_line_number:
        raise LorascopeError(
            f'In {path}, the quote (") in line {ambiguous_line_number} is ambiguous: it is either text, or the start '
            "of a cell that spans the following rows; save the table as CSV or JSON Lines."
        )
    return False


def _is_writer_output(cell: str, row_text: str) -> bool:
    """Return False if `row_text` has a quote of `cell` unescaped, or has `cell` in quotes that it does not need."""
    quoted = '"' + cell.replace('"', '""') + '"'
    if '"' in cell:
        return quoted in row_text
    return bool(QUOTABLE_CELL.search(cell)) or quoted not in row_text.rstrip("\r\n").split("\t")
