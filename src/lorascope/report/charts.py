"""Renders a plot as SVG."""

import io

from lorascope.records import Plot
from lorascope.report.document import escape_control_characters

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^v"
REFERENCE_LINE_STYLES = {"victim": "--", "no query": ":"}


def render_svg(plot: Plot) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "lorascope", "font.size": 10}):
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        axes = figure.subplots()
        for index, line in enumerate(plot.lines):
            values = [y.value for y in line.y]
            label = escape_control_characters(line.label)
            if line.label in REFERENCE_LINE_STYLES:
                axes.plot(line.x, values, REFERENCE_LINE_STYLES[line.label], color="#555555", label=label)
                continue
            errors = [[max(y.value - y.low, 0) for y in line.y], [max(y.high - y.value, 0) for y in line.y]]
            colour = COLOURS[index % len(COLOURS)]
            marker = MARKERS[index % len(MARKERS)]
            axes.errorbar(line.x, values, errors, color=colour, marker=marker, capsize=3, elinewidth=0.8, label=label)
        axes.set(xlabel=escape_control_characters(plot.x_label), ylabel=escape_control_characters(plot.y_label))
        for axis, unit in ((axes.xaxis, plot.x_unit), (axes.yaxis, plot.y_unit)):
            if unit == "share":
                axis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(0, max(1.03, axes.get_ylim()[1]) if plot.y_unit == "share" else None)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        figure.legend(loc="outside right upper", frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
