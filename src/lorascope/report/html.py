"""Renders a document as a self-contained HTML page."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from lorascope.report.charts import render_svg
from lorascope.report.document import Document, escape_control_characters


def render_html(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("lorascope.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    return environment.get_template("page.html.jinja").render(
        document=document,
        get_type_name=lambda block: type(block).__name__,
        encode_plot=lambda plot: b64encode(render_svg(plot)).decode(),
    )
