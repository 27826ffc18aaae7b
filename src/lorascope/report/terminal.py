"""Prints a document to a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lorascope.report.document import Code, DecisionTable, Diff, Document, Heading, Table, escape_control_characters

DECISION_STYLES = {
    "block": "bold bright_white on red",
    "review": "bold black on yellow",
    "allow": "bold black on green",
}


def _make_text(text: str, style: str = "") -> Text:
    """Return `text` as a `Text`, in which rich does not interpret markup."""
    return Text(escape_control_characters(text), style=style)


def print_document(document: Document, console: Console) -> None:
    console.print(_make_text(document.title, "dim"))
    console.print(_make_text(document.conclusion, "bold"))
    for block in document.blocks:
        if isinstance(block, str):
            console.print(_make_text(block))
        elif isinstance(block, Heading):
            console.print()
            console.print(_make_text(block.text, "bold underline" if block.level == 2 else "bold"))
        elif isinstance(block, Diff):
            for line in block.lines:
                console.print(_make_text(f"  {line}", {"+": "green", "-": "red"}.get(line[:1], "dim")))
        elif isinstance(block, Code):
            console.print()
            for line in block.lines:
                console.print(_make_text(line, "cyan"), soft_wrap=True)
            console.print()
        elif isinstance(block, DecisionTable):
            rows = [
                [
                    Text.assemble((f" {row.decision.upper()} ", DECISION_STYLES[row.decision])),
                    *map(_make_text, cells[1:]),
                ]
                for row, cells in zip(block.rows, block.to_table().rows, strict=True)
            ]
            table = _build_table(block.columns, rows)
            table.columns[0].no_wrap = True
            console.print(table)
        elif isinstance(block, Table) and not block.is_collapsed:
            console.print(_build_table(block.columns, [list(map(_make_text, row)) for row in block.rows]))


def _build_table(columns: Sequence[str], rows: Sequence[Sequence[Text]]) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(_make_text(column), overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
