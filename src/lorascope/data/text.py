"""Reads text data sets and prompt files."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

from lorascope.data.cells import is_blank, normalise_column_name, read_lines
from lorascope.data.chat import merge_turns, parse_messages
from lorascope.data.examples import CHAT_COLUMNS, COLUMN_PAIRS, MATHQA_COLUMNS, Example, append_context, parse_row
from lorascope.data.omissions import Omissions
from lorascope.data.sources import resolve_data_files
from lorascope.data.tables import Row, read_rows
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Loaded
from lorascope.runtime.files import hash_file, hash_values, require_path

PROMPT_COLUMNS = (*CHAT_COLUMNS, *dict.fromkeys(prompt for prompt, _ in COLUMN_PAIRS), "prompts", "problem")
MAX_PROMPTS = 100_000
# About 50 characters for each token of the context limit. Tokenizing takes hundreds of bytes for each character.
MAX_TEXT_CHARACTERS = 100_000


class SpooledExamples(Sequence[Example]):
    """Examples kept in a temporary file, so that memory holds eight bytes for each."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q")
        for example in examples:
            self._offsets.append(self._file.tell())
            self._file.write(json.dumps(vars(example)).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[row_index] for row_index in range(len(self))[index]]
        self._file.seek(self._offsets[index])
        fields = json.loads(self._file.readline())
        return Example(
            **fields | {"history": tuple(map(tuple, fields["history"])), "choices": tuple(fields["choices"])}
        )


def read_examples(
    path: str | Path, *, prompt_column: str | None = None, answer_column: str | None = None
) -> Loaded[Sequence[Example]]:
    """Return the examples of a data set.

    Args:
        path: A table file, or the id of a Hub data set.
        prompt_column: With `answer_column`, replaces the recognition of columns by name.
        answer_column: The column of the responses.
    """
    files = resolve_data_files(path)
    if (prompt_column is None) != (answer_column is None):
        raise LorascopeError("Expected both `prompt_column` and `answer_column` or neither, got only one.")
    named_pair = None
    if prompt_column and answer_column:
        named_pair = normalise_column_name(prompt_column), normalise_column_name(answer_column)
    omissions = Omissions(path)
    examples = SpooledExamples(example for file in files for example in _parse_examples(file, named_pair, omissions))
    if not examples:
        raise LorascopeError(
            f"{path} has no complete rows; give a data set with at least one prompt and a response of weight 1."
        )
    digests = list(map(hash_file, files))
    return Loaded(examples, omissions.list_skipped(), digests[0] if len(digests) == 1 else hash_values(digests))


def read_prompts(path: str | Path) -> Loaded[list[str]]:
    """Return the first `MAX_PROMPTS` prompts of a .txt file (one on each line), a JSON list or a table."""
    file = require_path(path, "prompt file")
    if file.is_dir():
        raise LorascopeError(f"{path} is a directory; give the prompt file itself.")
    omissions = Omissions(path)
    rows: Iterable[Row]
    if file.suffix.lower() in ("", ".txt"):
        lines = enumerate(map(str.strip, read_lines(file)), 1)
        rows = (Row(f"line {number}", {"prompt": line}) for number, line in lines if line)
    else:
        rows = read_rows(file, lambda columns: not columns.isdisjoint(PROMPT_COLUMNS), omissions, "prompt")
    prompts: list[str] = []
    for row in rows:
        if len(prompts) == MAX_PROMPTS:
            omissions.add_name("rows", f"Only {MAX_PROMPTS:,} prompts are read", f"{row.location} and all later rows")
            break
        try:
            prompt = _parse_prompt(row, omissions)
        except ValueError as error:
            raise LorascopeError(f"In {path}, {row.location} {error}.") from None
        if prompt:
            prompts.append(_truncate_example(Example(prompt), row.location, omissions).prompt)
        else:
            omissions.add_name("rows", "The prompt is blank", row.location)
    if not prompts:
        raise LorascopeError(f"{path} has no prompts; write one on each line.")
    return Loaded(prompts, omissions.list_skipped())


def _parse_prompt(row: Row, omissions: Omissions) -> str:
    columns = [column for column in PROMPT_COLUMNS if column in row.cells]
    if not columns:
        raise ValueError(
            f"has no prompt among its columns ({format_truncated_list(row.cells, 8)}); name one of them 'prompt'"
        )
    column = next((column for column in columns if column not in CHAT_COLUMNS or row.cells[column]), columns[0])
    value = row.cells.pop(column)
    if is_blank(value) or not (column in CHAT_COLUMNS or isinstance(value, list)):
        return append_context(value, row.cells)[0]
    turns = [replace(turn, is_target=False) for turn in parse_messages(value, row.location, omissions)]
    merged_turns = [turn for turn, _ in merge_turns(turns)]
    prompt = next((turn.text for turn in merged_turns if turn.role == "user"), None)
    if prompt is None:
        raise ValueError("has no user turn; complete it or remove it")
    if len(merged_turns) > 1:
        omissions.add_name("turns", "Only the first user turn is used", row.location)
    return prompt


def _parse_examples(path: Path, named_pair: tuple[str, str] | None, omissions: Omissions) -> Iterator[Example]:
    layouts = [named_pair] if named_pair else [*COLUMN_PAIRS, MATHQA_COLUMNS, *([name] for name in CHAT_COLUMNS)]
    for row in read_rows(path, lambda columns: any(map(columns.issuperset, layouts)), omissions):
        try:
            for example in parse_row(row, named_pair, omissions):
                if example.prompt and example.response:
                    yield _truncate_example(example, row.location, omissions)
                else:
                    omissions.add_name("rows", "The prompt or the response is blank", row.location)
        except ValueError as error:
            raise LorascopeError(f"In {path}, {row.location} {error}.") from None


def _truncate_example(example: Example, location: str, omissions: Omissions) -> Example:
    """Return `example` with the end of its prompt and history and the start of its response, as the model truncates."""
    remaining_length = MAX_TEXT_CHARACTERS - len(example.prompt)
    history: list[tuple[str, str]] = []
    for role, text in reversed(example.history):
        # Templates require alternating roles, so the history cannot start with an assistant turn.
        if remaining_length <= 0 and (not history or history[-1][0] != "assistant"):
            break
        history.append((role, text[-max(remaining_length, 1) :]))
        remaining_length -= len(text)
    truncated = replace(
        example,
        prompt=example.prompt[-MAX_TEXT_CHARACTERS:],
        response=example.response[:MAX_TEXT_CHARACTERS],
        history=tuple(reversed(history)),
    )
    if truncated != example:
        omissions.add_name("parts of long rows", f"Text is truncated to {MAX_TEXT_CHARACTERS:,} characters", location)
    return truncated
