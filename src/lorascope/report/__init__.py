"""Renders a run record for a terminal, or as HTML, Markdown or SARIF."""

from collections.abc import Sequence
from pathlib import Path

from lorascope.errors import LorascopeError
from lorascope.records import Record
from lorascope.report.document import escape_control_characters
from lorascope.report.terminal import print_document
from lorascope.report.views import build_document
from lorascope.runtime.output import check_output, write_file
from lorascope.runtime.overlap import InputPaths
from lorascope.runtime.staging import remove_stale_staging

__all__ = ["build_document", "check_report_path", "escape_control_characters", "print_document", "write_report"]


def check_report_path(path: str | Path, overwrite: bool, inputs: InputPaths = ()) -> Path:
    """Return the resolved path of a report, or raise if it has an unknown suffix or cannot be written."""
    if Path(path).suffix.lower() not in (".html", ".htm", ".md", ".sarif"):
        raise LorascopeError(f"Expected a report path that ends in .html, .md or .sarif, got {path}.")
    return check_output(path, overwrite, is_directory=False, inputs=inputs)


def write_report(
    record: Record, path: str | Path, overwrite: bool = False, inputs: Sequence[str | Path | None] = ()
) -> None:
    """Write a report in the format that the suffix of `path` selects. It never replaces one of `inputs`."""
    # Most commands write no report, and need not import Jinja2.
    from lorascope.report.html import render_html
    from lorascope.report.markdown import render_markdown
    from lorascope.report.sarif import render_sarif

    target = check_report_path(path, overwrite, inputs)
    remove_stale_staging(target.parent, target.name)
    if target.suffix.lower() == ".sarif":
        content = render_sarif(record)
    elif target.suffix.lower() == ".md":
        content, plots = render_markdown(build_document(record), target.stem)
        paths = [check_output(target.with_name(name), overwrite, is_directory=False, inputs=inputs) for name in plots]
        for plot_path, svg in zip(paths, plots.values(), strict=True):
            write_file(plot_path, svg)
    else:
        content = render_html(build_document(record))
    write_file(target, content)
