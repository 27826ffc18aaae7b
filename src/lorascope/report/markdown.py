"""Renders a document as Markdown with SVG plots. Data set images are omitted: their licence may forbid publishing."""

import re
from collections.abc import Sequence
from html import escape
from urllib.parse import quote

from lorascope.records import Plot
from lorascope.report.charts import render_svg
from lorascope.report.document import Code, DecisionTable, Diff, Document, Heading, Table, escape_control_characters


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>|&#]|(?<!\w)_|\](?=[(:\[]))", r"\\\1", escape_control_characters(text))


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def render_markdown(document: Document, stem: str) -> tuple[str, dict[str, bytes]]:
    """Return the page, and the contents of the plots that it links to, by file name."""
    parts = [f"# {_escape_markdown(document.title)}", f"**{_escape_markdown(document.conclusion)}**"]
    files: dict[str, bytes] = {}
    for block in document.blocks:
        if isinstance(block, DecisionTable):
            block = block.to_table()
        if isinstance(block, str):
            parts.append(_escape_markdown(block))
        elif isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {_escape_markdown(block.text)}")
        elif isinstance(block, Diff | Code):  # An indented code block.
            parts.append("\n".join(f"    {escape_control_characters(line)}" for line in block.lines))
        elif isinstance(block, Plot):
            name = f"{stem}-{len(files) + 1}.svg"
            files[name] = render_svg(block)
            parts.append(
                f"![{_escape_markdown(block.y_label)} against {_escape_markdown(block.x_label)}]({quote(name)})"
            )
        elif isinstance(block, Table):
            table = "\n".join(
                [_format_row(block.columns), "|---" * len(block.columns) + "|", *map(_format_row, block.rows)]
            )
            collapsed = f"<details><summary>{escape(block.caption)}</summary>\n\n{table}\n\n</details>"
            parts.append(collapsed if block.is_collapsed else table)
    return "\n\n".join(parts) + "\n", files
