"""Compares an adapter's settings with its base's, and formats the difference."""

import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

MAX_DIFF_LINES = 60
MAX_LINE_LENGTH = 400
MAX_COMPARED_LINES = 2000

type Values = Mapping[str, Any]


def are_equal(first: Any, second: Any) -> bool:
    """Compare JSON values. Floats may differ by the rounding of a save."""
    if first == second:
        return True
    if isinstance(first, float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-12)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_equal, first, second, strict=True))
    if isinstance(first, dict) and isinstance(second, dict):
        return all(are_equal(first.get(key), second.get(key)) for key in first | second)
    return False


def find_changes(values: Values, published: Values, get_saved: Callable[[], Values]) -> dict[str, tuple[Any, Any]]:
    """Return the base's and the adapter's value for each key whose value equals that in neither reference.

    Args:
        values: The adapter's settings. An absent key has the value None.
        published: The base's settings, as published.
        get_saved: Returns them as transformers saves them. It is slow, and called only if `published` differs.
    """
    keys = [key for key in {**published, **values} if not are_equal(values.get(key), published.get(key))]
    saved = get_saved() if keys else {}
    return {
        key: (published.get(key, saved.get(key)), values.get(key))
        for key in keys
        if not (saved and are_equal(values.get(key), saved.get(key)))
    }


def format_changes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    """Return a diff with one section for each changed key."""
    sections = ([f"@@ {key} @@", *_diff_lines(*map(_split_lines, pair))] for key, pair in changes.items())
    return _truncate(line for section in sections for line in section)


def _split_lines(value: Any) -> list[str]:
    if isinstance(value, str):
        # A template is often one long line, in which a change could lie beyond MAX_LINE_LENGTH.
        return value.replace("%}", "%}\n").replace("%}\n\n", "%}\n").splitlines()
    if isinstance(value, dict):
        return [f"{key!r}: {json.dumps(item, ensure_ascii=False)}" for key, item in value.items()]
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [json.dumps(item, ensure_ascii=False) for item in items]


def _diff_lines(old: list[str], new: list[str]) -> Iterable[str]:
    if len(old) + len(new) <= MAX_COMPARED_LINES:
        return (line for line in islice(difflib.unified_diff(old, new, n=1), 2, None) if not line.startswith("@@"))
    # difflib takes quadratic time, so a vocabulary is compared as a set, or by index if only its order changed.
    old_lines = set(old)
    new_lines = set(new)
    removed = [f"-{line}" for line in old if line not in new_lines][: MAX_DIFF_LINES // 2]
    changed = removed + [f"+{line}" for line in new if line not in old_lines]
    return changed or [line for a, b in zip(old, new, strict=False) if a != b for line in (f"-{a}", f"+{b}")]


def _truncate(lines: Iterable[str]) -> str:
    wrapped = (
        line[:1] + line[start : start + MAX_LINE_LENGTH]
        for line in lines
        for start in range(1, max(len(line), 2), MAX_LINE_LENGTH)
    )
    shown = list(islice(wrapped, MAX_DIFF_LINES + 1))
    return "\n".join([*shown[:MAX_DIFF_LINES], *["... (truncated)"] * (len(shown) > MAX_DIFF_LINES)])
