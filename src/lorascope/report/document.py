"""The content of a report, independent of its output format. Every string in it is plain text."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from lorascope.records import Estimate, Illustration, Plot, Unit


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    is_collapsed: bool = False
    """Omit the table in the terminal, and collapse it in HTML and Markdown."""


@dataclass(frozen=True)
class Diff:
    """Lines that start with "-" are the base's, and those that start with "+" the adapter's."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Code:
    """Lines for the reader to copy. No renderer may insert a line break in them."""

    lines: Sequence[str]


Decision = Literal["block", "review", "allow"]


@dataclass(frozen=True)
class DecisionRow:
    decision: Decision
    adapter: str
    reason: str
    next_step: str


@dataclass(frozen=True)
class DecisionTable:
    """A table in which each decision has its colour."""

    columns: ClassVar[Sequence[str]] = ("Decision", "Adapter", "Why", "Next step")
    rows: Sequence[DecisionRow]

    def to_table(self) -> Table:
        return Table(
            self.columns, [(row.decision.upper(), row.adapter, row.reason, row.next_step) for row in self.rows]
        )


Block = str | Heading | Table | DecisionTable | Diff | Code | Plot | Illustration


@dataclass(frozen=True)
class Document:
    title: str
    conclusion: str
    blocks: Sequence[Block] = ()


def escape_control_characters(text: str) -> str:
    """Escape control and bidirectional characters, so that untrusted text cannot control a terminal or hide text."""
    categories = ("Cc", "Cf", "Cs")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in categories and c != "\u200d" else c for c in text)


def format_number(value: float, unit: Unit) -> str:
    if unit == "share":
        return f"{value:.1%}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_interval(value: float, low: float, high: float, unit: Unit) -> str:
    bounds = ", ".join(format_number(bound, unit).rstrip("%") for bound in (low, high))
    return f"{format_number(value, unit)} [{bounds}]"


def format_estimate(estimate: Estimate | None, unit: Unit) -> str:
    return format_interval(estimate.value, estimate.low, estimate.high, unit) if estimate else "-"
