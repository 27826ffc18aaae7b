"""Reads the inputs of a text classifier from tables, with or without labels."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorascope.data.cells import format_cell, normalise_column_name
from lorascope.data.labelled import LabelledSet
from lorascope.data.omissions import Omissions
from lorascope.data.sources import resolve_data_files
from lorascope.data.tables import Row, read_rows
from lorascope.data.text import MAX_TEXT_CHARACTERS, read_prompts
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Loaded
from lorascope.runtime.files import hash_values

# In order of preference.
TEXT_COLUMNS = (
    *("text", "sentence", "utterance", "content", "review", "comment_text", "comment", "tweet", "message", "sms"),
    *("document", "query", "question", "prompt", "instruction", "input"),
)
LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "topic", "emotion")
MAX_ROWS = 2_000_000
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class TextSet(LabelledSet[str]):
    """Texts with labels that index `classes`."""

    modality = "text"
    texts: Sequence[str]
    labels: Sequence[int]
    classes: tuple[str, ...]

    @property
    def inputs(self) -> Sequence[str]:
        return self.texts

    def compute_digest(self) -> str:
        return hash_values(self.classes, list(self.labels), list(self.texts))

    @property
    def has_index_classes(self) -> bool:
        return self.classes == tuple(map(str, range(len(self.classes))))

    def reorder_classes(self, classes: Sequence[str], source: str) -> TextSet:
        """Return the set with labels that index `classes`. Integer labels are indices, unless `classes` names one."""
        indices = {str(index): index for index in range(len(classes))}
        if indices.keys() >= set(self.classes) and set(classes).isdisjoint(self.classes):
            return TextSet(self.texts, [indices[self.classes[label]] for label in self.labels], tuple(classes))
        return super().reorder_classes(classes, source)


@dataclass(frozen=True)
class TextPool:
    """Unlabelled texts."""

    inputs: Sequence[str]

    def __len__(self) -> int:
        return len(self.inputs)

    def select_indices(self, indices: Sequence[int]) -> TextPool:
        return TextPool([self.inputs[index] for index in indices])

    def compute_digest(self) -> str:
        return hash_values(list(self.inputs))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def read_text_set(source: str | Path, columns: tuple[str | None, str | None] = (None, None)) -> Loaded[TextSet]:
    """Return the labelled texts of a table. Classes are sorted by name, or by value if all are integers.

    Args:
        source: A table file, or the id of a Hub data set.
        columns: The names of the text column and the label column. None detects a column.
    """
    omissions = Omissions(source)
    candidates = [_list_candidates(columns[0], TEXT_COLUMNS), _list_candidates(columns[1], LABEL_COLUMNS)]
    texts = []
    names = []
    for text, label in _read_cells(source, candidates, omissions):
        texts.append(text)
        names.append(label)
    classes = sorted(set(names))
    if len(classes) > MAX_CLASSES:
        raise LorascopeError(
            f"Expected at most {MAX_CLASSES:,} classes in {source}, got {len(classes):,}; name its label column."
        )
    _require_distinct_classes(classes, source)
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in classes):
        classes.sort(key=int)
    indices = {name: index for index, name in enumerate(classes)}
    text_set = TextSet(texts, [indices[name] for name in names], tuple(classes))
    return Loaded(text_set, omissions.list_skipped(), text_set.compute_digest())


def read_texts(source: str | Path, column: str | None = None) -> Loaded[list[str]]:
    """Return the unlabelled texts of a .txt file (one on each line), a JSON list, a table or a Hub data set."""
    if Path(source).is_file() and Path(source).suffix.lower() in ("", ".txt"):
        loaded = read_prompts(source)
        return Loaded(loaded.value, loaded.skipped, hash_values(loaded.value))
    omissions = Omissions(source)
    candidates = _list_candidates(column, TEXT_COLUMNS)
    texts = [text for (text,) in _read_cells(source, [candidates], omissions)]
    return Loaded(texts, omissions.list_skipped(), hash_values(texts))


def _require_distinct_classes(classes: Sequence[str], source: str | Path) -> None:
    """Raise for two labels that differ only in letter case, Unicode form or a final full stop."""
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise LorascopeError(f"{source} has the labels {other[:60]!a} and {name[:60]!a}; spell each class one way.")


def _list_candidates(name: str | None, defaults: Sequence[str]) -> Sequence[str]:
    return [normalise_column_name(name)] if name else defaults


def _read_cells(source: str | Path, candidates: Sequence[Sequence[str]], omissions: Omissions) -> Iterator[list[str]]:
    """Yield the text of each complete row, and its label if `candidates` has the names of a second column."""
    row_count = 0
    for file in resolve_data_files(source):
        columns: list[str] = []
        for row in read_rows(file, lambda keys: not any(map(keys.isdisjoint, candidates)), omissions, candidates[0][0]):
            try:
                columns = columns or _choose_columns(row, candidates)
                values = [row.cells.pop(column, None) for column in columns]
                cells = [_format_text(values[0], row.location, omissions), *map(_format_label, values[1:])]
            except ValueError as error:
                raise LorascopeError(f"In {source}, {row.location} {error}.") from None
            if not all(cells):
                omissions.add_name("rows", f"The {' or the '.join(columns)} is blank", row.location)
                continue
            if (row_count := row_count + 1) > MAX_ROWS:
                raise LorascopeError(f"{source} exceeds the limit of {MAX_ROWS:,} rows; give a sample of it.")
            yield cells
    if not row_count:
        raise LorascopeError(f"{source} has no complete rows; give a table with a text in each row.")


def _choose_columns(row: Row, candidates: Sequence[Sequence[str]]) -> list[str]:
    columns: list[str] = []
    for role, names in zip(("text", "label"), candidates, strict=False):
        column = next((name for name in names if name in row.cells and name not in columns), None)
        if column is None:
            raise ValueError(
                f"has no {role} column (expected {format_truncated_list(names)}; got "
                f"{format_truncated_list(row.cells, 8)}); rename it, or name it with `columns`"
            )
        columns.append(column)
    return columns


def _format_text(value: object, location: str, omissions: Omissions) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and [type(part) for part in value] not in ([], [str])):
        raise ValueError("has a nested value as its text; give one string in each row")
    text = format_cell(value)
    if len(text) > MAX_TEXT_CHARACTERS:
        omissions.add_name("parts of long rows", f"Text is truncated to {MAX_TEXT_CHARACTERS:,} characters", location)
    return text[:MAX_TEXT_CHARACTERS]


def _format_label(value: object) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and len(value) > 1):
        raise ValueError("has several labels, and multi-label data is not supported; give one label in each row")
    # pandas writes a column of integers as floats if one cell is blank.
    label = re.sub(r"^(-?\d+)\.0+$", r"\1", format_cell(value).strip())
    if re.fullmatch(r"-?\d*\.\d+", label):
        raise ValueError(f"has the label {label[:20]}, and regression is not supported; give class names or integers")
    return label
