"""Column name normalisation, cell formatting and bounded line reading, shared by all table formats."""

import json
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from lorascope.errors import LorascopeError
from lorascope.runtime.files import translate_decode_errors

HeaderPredicate = Callable[[set[str]], bool]
MAX_LINE_CHARACTERS = 1 << 25


@lru_cache(maxsize=1024)
def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, with one underscore for each run of spaces, hyphens and underscores."""
    return "_".join(name.replace("_", " ").replace("-", " ").casefold().split())


def is_blank(value: object) -> bool:
    """Return True for None, NaN, an empty list and a string of whitespace."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def format_cell(value: Any) -> str:
    """Return a cell's text without its padding. A value that is not a string is written as JSON.

    Leading whitespace is indentation, and is kept, unless it is one space or a single line is padded on both sides.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if is_blank(value):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # A lone surrogate, left by truncating a string inside an emoji, would crash the tokenizer.
    text = text.encode(errors="replace").decode().replace("\r\n", "\n")
    content = text.strip()
    indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    is_padding = indentation == " " or indentation.strip(" \t") or ("\n" not in text and text[-1].isspace())
    return content if is_padding else indentation + content


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their terminators, reading at most `MAX_LINE_CHARACTERS` of each."""
    with translate_decode_errors(path), path.open(encoding="utf-8-sig", newline="") as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise LorascopeError(
                    f"In {path}, line {line_number} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters; "
                    "write one row on each line, or remove that row."
                )
            yield line
