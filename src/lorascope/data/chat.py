"""Converts lists of chat messages to turns of plain text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from lorascope.data.cells import format_cell, is_blank, normalise_column_name
from lorascope.data.omissions import Omissions

MAX_MESSAGE_COUNT = 2000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool_response"),
}
TOOL_TURN_ROLES = {"tool_call": "assistant", "tool_response": "user"}


@dataclass(frozen=True)
class Turn:
    """`role` is system, user or assistant. An assistant turn is a training target if `is_target` is set."""

    role: str
    text: str
    is_target: bool = True


def is_message_list(value: object) -> bool:
    """Return True for a list in which some object has a `role` or `from` field."""
    return isinstance(value, list) and any(
        isinstance(item, dict) and not {"role", "from"}.isdisjoint(map(normalise_column_name, item)) for item in value
    )


def decode_list(value: Any) -> Any:
    """Return the list that a string holds as JSON, which is how CSV stores one, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def parse_messages(messages: Any, location: str, omissions: Omissions) -> list[Turn]:
    """Return one turn for each message, or raise a ValueError that completes a sentence about the row."""
    messages = decode_list(messages)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError("is not a JSON list of messages; give each a role and a content")
    if len(messages) > MAX_MESSAGE_COUNT:
        raise ValueError(f"has {len(messages):,} messages, and the limit is {MAX_MESSAGE_COUNT:,}; split it")
    return [_parse_message(message, location, omissions) for message in messages]


def merge_turns(turns: Sequence[Turn]) -> Iterator[tuple[Turn, str | None]]:
    """Merge consecutive turns of one role, and yield each result with its target text (None if it has none)."""
    for role, group in groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        targets = [turn for turn in run if turn.is_target] if role == "assistant" else []
        if targets != run[: len(targets)]:
            raise ValueError(
                "has an assistant turn of weight 0 directly before one of weight 1; give both the same weight"
            )
        yield Turn(role, _join_turns(run)), _join_turns(targets) if targets else None


def _join_turns(turns: Sequence[Turn]) -> str:
    return "\n\n".join(turn.text for turn in turns if turn.text)


def _parse_message(message: dict[str, Any], location: str, omissions: Omissions) -> Turn:
    fields = {normalise_column_name(key): value for key, value in message.items() if not is_blank(value)}
    role_name = _pop_first(fields, "role", "from")
    role = ROLES.get(normalise_column_name(str(role_name)))
    if role is None:
        raise ValueError(f"has a message with the role {role_name!r}; use system, user, assistant or tool")
    weight = fields.pop("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise ValueError(f"has a message with the weight {weight!r}; use 0 or 1")
    text = _format_content(_pop_first(fields, "content", "value", "text"), omissions)
    calls = decode_list(_pop_first(fields, "tool_calls", "function_call")) or []
    if calls or role in TOOL_TURN_ROLES:
        reason = "Tool turns are written as <tool_call> and <tool_response> text, not in the template's own syntax"
        omissions.add_name("tool syntax", reason, location)
    blocks = [_wrap_in_tag(role, text) if role in TOOL_TURN_ROLES else text]
    blocks += map(_format_tool_call, calls if isinstance(calls, list) else [calls])
    for key in fields:
        omissions.add_name("message fields", "These fields are not used", key)
    return Turn(TOOL_TURN_ROLES.get(role, role), "\n".join(filter(None, blocks)), is_target=bool(int(weight)))


def _pop_first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _format_content(content: Any, omissions: Omissions) -> str:
    if not isinstance(content, list):
        return format_cell(content)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("text") is None:
            omissions.add_name("message content", "Parts of these types are not text", str(part.get("type")))
        else:
            texts.append(format_cell(part["text"] if isinstance(part, dict) else part))
    return "\n".join(texts)


def _format_tool_call(call: Any) -> str:
    function = (call.get("function") or call) if isinstance(call, dict) else call
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # OpenAI stores the arguments as a string of JSON.
            function = function | {"arguments": json.loads(function["arguments"])}
    return _wrap_in_tag("tool_call", format_cell(function))


def _wrap_in_tag(tag: str, text: str) -> str:
    return text if text.startswith(f"<{tag}>") else f"<{tag}>\n{text}\n</{tag}>"
