"""Converts one row of a table to examples. Each function pops the cells that it uses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorascope.data.cells import format_cell, is_blank
from lorascope.data.chat import Turn, decode_list, is_message_list, merge_turns, parse_messages
from lorascope.data.omissions import Omissions
from lorascope.data.tables import Row
from lorascope.errors import format_truncated_list


@dataclass(frozen=True)
class Example:
    """A prompt and its expected response.

    `history` is the earlier (role, text) turns, `choices` the multiple-choice options, and `tests` the test code.
    """

    prompt: str
    response: str = ""
    history: tuple[tuple[str, str], ...] = ()
    choices: tuple[str, ...] = ()
    tests: str = ""


# Tried in order. The last four are the columns of MBPP, Banking77, E2E and MultiArith.
COLUMN_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "answer"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
    ("text", "label"),
    ("text", "code"),
    ("text", "category"),
    ("mr", "ref"),
    ("squestion", "lequations"),
)
MATHQA_COLUMNS = {"problem", "options", "correct"}
CHAT_COLUMNS = ("messages", "conversations")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")


def parse_row(row: Row, named_pair: tuple[str, str] | None, omissions: Omissions) -> Iterator[Example]:
    """Yield a row's examples, or raise a ValueError that completes a sentence about the row."""
    cells = row.cells
    chat_column = next((column for column in CHAT_COLUMNS if not is_blank(cells.get(column))), None)
    pair = next((pair for pair in ([named_pair] if named_pair else COLUMN_PAIRS) if set(pair) <= cells.keys()), None)
    tests = ""
    if chat_column and not named_pair:
        turns = parse_messages(cells.pop(chat_column), row.location, omissions)
    elif cells.keys() >= MATHQA_COLUMNS and not named_pair:
        yield _parse_mathqa(cells)
        return
    elif pair is None:
        raise ValueError(
            f"has no known prompt and response among its columns ({format_truncated_list(cells, 8)}); "
            "complete it, or name them with `prompt_column` and `answer_column`"
        )
    else:
        turns, tests = _parse_pair(row, pair, omissions)
    turns = _parse_preamble(row, omissions) + turns
    for example in _split_conversation(turns, row.location, omissions):
        yield replace(example, tests=tests) if tests else example


def append_context(prompt: Any, cells: dict[str, Any]) -> tuple[str, str]:
    """Return the prompt followed by the row's `input`, `context` and tests, and the code that runs those tests."""
    request = [format_cell(prompt), format_cell(cells.pop("input", None))]
    context = format_cell(cells.pop("context", None))
    text = "\n\n".join(filter(None, [*request, context])) if any(request) else ""
    assertions = decode_list(cells.pop("test_list", None))
    if is_blank(assertions):
        return text, ""
    code = "\n".join(map(str, assertions if isinstance(assertions, list) else [assertions]))
    tests = f"{format_cell(cells.pop('test_setup_code', None))}\n{code}".strip()
    # MBPP's protocol shows the tests, since they alone give the function's name.
    return f"{text} Your code should pass these tests:\n\n{code}", tests


def _parse_pair(row: Row, pair: tuple[str, str], omissions: Omissions) -> tuple[list[Turn], str]:
    prompt = row.cells.pop(pair[0])
    response = row.cells.pop(pair[1], prompt)  # Both parameters can name one column.
    if all(_is_column(value) for value in (prompt, response)) and len(prompt) == len(response):
        raise ValueError(f"has {len(prompt)} values in both {pair[0]} and {pair[1]}; write one row for each pair")
    tests = ""
    if is_message_list(prompt):
        prompt_turns = parse_messages(prompt, row.location, omissions)
    else:
        text, tests = append_context(prompt, row.cells)
        prompt_turns = [Turn("user", text)]
    if is_message_list(response):
        response_turns = parse_messages(response, row.location, omissions)
    else:
        response_turns = [Turn("assistant", format_cell(response))]
    if response_turns[: len(prompt_turns)] == prompt_turns:  # Preference data repeats the prompt in each response.
        response_turns = response_turns[len(prompt_turns) :]
    return [replace(turn, is_target=False) for turn in prompt_turns] + response_turns, tests


def _is_column(value: object) -> bool:
    """Return True for several strings in a list, or in an object whose keys are a pandas index."""
    if isinstance(value, dict) and all(map(str.isdecimal, value)):
        value = list(value.values())
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)


def _parse_preamble(row: Row, omissions: Omissions) -> list[Turn]:
    """Return the turns of the system columns and of `history`. A `history` that is no conversation stays unused."""
    texts = [format_cell(row.cells.pop(column)) for column in SYSTEM_COLUMNS if column in row.cells]
    turns = [Turn("system", text) for text in texts if text]
    history = decode_list(row.cells.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    if is_message_list(history):
        turns += [replace(turn, is_target=False) for turn in parse_messages(history, row.location, omissions)]
    if is_message_list(history) or is_blank(history):
        row.cells.pop("history", None)
    return turns


def _split_conversation(turns: Sequence[Turn], location: str, omissions: Omissions) -> Iterator[Example]:
    """Yield one example for each assistant turn that is a target."""
    if not {"user", "assistant"} <= {turn.role for turn in turns}:
        raise ValueError("has no assistant turn that follows a user turn; complete it or remove it")
    history: list[tuple[str, str]] = []
    used_turn_count = 0
    for turn, target in merge_turns(turns):
        if target is not None and history and history[-1][0] == "user":
            yield Example(history[-1][1], target, history=tuple(history[:-1]))
            used_turn_count = len(history) + 1
        elif target is not None:
            omissions.add_name("responses", "An assistant turn that follows no user turn is only context", location)
        history.append((turn.role, turn.text))
    if used_turn_count < len(history):
        omissions.add_name("turns", "No response of weight 1 follows the last turns", location)


def _parse_mathqa(cells: dict[str, Any]) -> Example:
    options = format_cell(cells.pop("options")).strip()
    if options.startswith("["):  # A few published rows hold a printed Python list.
        options = re.sub(r"""['"], ['"]""", " , ", options[2:-2])
    choices = tuple(choice.strip() for choice in re.split(r"(?:^|\s,\s)[a-e] \) ", options)[1:])
    index = "abcde".find(format_cell(cells.pop("correct")).strip().lower() or "?")
    if not 0 <= index < len(choices):
        raise ValueError("does not have its correct letter among its options; correct or remove it")
    return Example(format_cell(cells.pop("problem")), choices[index], choices=choices)
