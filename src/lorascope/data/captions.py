"""Matches the rows of a pool's metadata file to its images."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lorascope.data.cells import format_cell
from lorascope.data.omissions import Omissions
from lorascope.data.tables import read_rows
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Loaded

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.tsv")
FILE_COLUMNS = ("file_name", "filename")
CAPTION_COLUMNS = ("text", "caption")


def read_captions(metadata: Path, images: Sequence[Path]) -> Loaded[list[str] | None]:
    """Return the caption of each image ("" where it has none), or None if no image has one."""
    omissions = Omissions(metadata)
    indices_by_key = defaultdict[str, list[int]](list)
    for index, image in enumerate(images):
        indices_by_key[_normalise_path(image)].append(index)
    captions = [""] * len(images)
    for row in read_rows(metadata, lambda columns: not columns.isdisjoint(FILE_COLUMNS), omissions):
        file_column = next((column for column in FILE_COLUMNS if column in row.cells), None)
        if file_column is None:
            columns = format_truncated_list(row.cells, 8)
            raise LorascopeError(f"In {metadata}, {row.location} has no file_name column ({columns}); add one.")
        file_name = format_cell(row.cells.pop(file_column)).strip()
        texts = (format_cell(row.cells.pop(column, None)).strip() for column in CAPTION_COLUMNS)
        caption = next(filter(None, texts), "")
        path = metadata.parent / file_name.replace("\\", "/")
        candidates = indices_by_key.get(_normalise_path(path), [])
        matches = [index for index in candidates if images[index] == path] or candidates
        if len(matches) > 1:
            raise LorascopeError(
                f"In {metadata}, {row.location} names {file_name!r}, which matches "
                f"{format_truncated_list(images[index].name for index in matches)}; write the exact file name."
            )
        if not matches:
            omissions.add_name("captions", "These file names match no image", file_name or row.location)
        elif caption:
            if captions[matches[0]] not in ("", caption):
                omissions.add_name("captions", "Only the last caption is used for these images", file_name)
            captions[matches[0]] = caption
    for image, caption in zip(images, captions, strict=True):
        if not caption:
            omissions.add_name("captions", "These images have no caption", str(image.relative_to(metadata.parent)))
    return Loaded(captions if any(captions) else None, omissions.list_skipped())


def _normalise_path(path: Path) -> str:
    """Return a key that ignores letter case and Unicode normalisation form, as macOS does."""
    text = os.path.abspath(path)  # noqa: PTH100 - links must stay unresolved
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # UTF-8 names under an ASCII locale.
    return unicodedata.normalize("NFKD", text).casefold()
