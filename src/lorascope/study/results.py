"""Builds tables, plots and claim verdicts from the measurements of finished jobs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from lorascope.errors import LorascopeError
from lorascope.records import (
    ClaimComparison,
    ClaimResult,
    ClaimVerdict,
    Estimate,
    Plot,
    PlotLine,
    StudyTable,
    TableCell,
)
from lorascope.records.study import MeasurementLimit
from lorascope.stats import estimate_difference, estimate_mean, estimate_unpaired_difference
from lorascope.study.experiment import Experiment, Measurement
from lorascope.study.plan import ClaimPlan, Fields, TablePlan, format_fields

VERDICTS_WORST_FIRST: tuple[ClaimVerdict, ...] = ("did not hold", "too close to tell", "held")
# A value is at a floor or a ceiling if it is within this fraction of the distance between them.
LIMIT_TOLERANCE = 0.05


def combine_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one estimate per seed, with Student's interval over the seeds.

    If all the values are equal, that interval has zero width, so the result keeps the interval over the test items.
    """
    values = [estimate.value for estimate in estimates]
    if math.isclose(min(values), max(values), abs_tol=1e-12):
        return max(estimates, key=lambda estimate: estimate.high - estimate.low)
    return estimate_mean(values)


def summarise_measurements(measurements: Sequence[Measurement]) -> Estimate:
    """Return the estimate over seeds, with the interval clipped to the measure's range."""
    estimate = combine_seeds([measurement.estimate for measurement in measurements])
    low = estimate.low if measurements[0].is_signed else max(estimate.low, 0)
    limits = measurements[0].limits
    return estimate.model_copy(update={"low": low, "high": min(estimate.high, limits[1] if limits else math.inf)})


def find_shared_limit(sides: Sequence[Sequence[Measurement]]) -> MeasurementLimit | None:
    """Return the floor or the ceiling that the means of all `sides` are at, where no difference could show."""
    positions = []
    for side in sides:
        if (limits := side[0].limits) is None:
            return None
        positions.append((fmean(m.estimate.value for m in side) - limits[0]) / (limits[1] - limits[0]))
    return (
        "floor" if max(positions) <= LIMIT_TOLERANCE else "ceiling" if min(positions) >= 1 - LIMIT_TOLERANCE else None
    )


def split_measure(side: Fields) -> tuple[Fields, str]:
    """Return the cell's fields and the measure of one side of a claim."""
    if "measure" not in side:
        raise LorascopeError("A claim names no measure; set measure in its cell, each, a or b.")
    return {key: value for key, value in side.items() if key != "measure"}, str(side["measure"])


def build_table(plan: TablePlan, experiment: Experiment) -> StudyTable:
    columns = plan.expand_columns()
    rows = []
    for row_index, (label, fields) in enumerate(plan.expand_rows()):
        cells = []
        for column_index, (column_fields, measure) in enumerate(columns):
            measurements = experiment.measure_cell(plan.cell | fields | column_fields, measure)
            ours = summarise_measurements(measurements) if measurements else None
            paper = plan.paper[row_index][column_index] if plan.paper else "-"
            cells.append(
                TableCell(
                    ours=ours, paper=None if paper == "-" else paper, unit=experiment.describe_measure(measure)[1]
                )
            )
        rows.append((label, tuple(cells)))
    headings = tuple(
        f"{format_fields(fields)} {experiment.describe_measure(measure)[0]}".lstrip() for fields, measure in columns
    )
    plot = _build_plot(plan, plan.plot, experiment) if plan.plot else None
    return StudyTable(title=plan.title, note=plan.note, columns=headings, rows=tuple(rows), plot=plot)


def _build_plot(plan: TablePlan, x_name: str, experiment: Experiment) -> Plot:
    """Return a plot of the first measure, with one line for each set of cells that differ only in numeric fields."""
    y_name = plan.measures[0]
    x_label, x_unit = experiment.describe_measure(x_name) if x_name in plan.measures else (x_name, "number")
    y_label, y_unit = experiment.describe_measure(y_name)
    columns = [fields for fields, measure in plan.expand_columns() if measure == y_name]
    points: dict[str, list[tuple[float, Estimate]]] = defaultdict(list)
    for fields in (row | column for _, row in plan.expand_rows() for column in columns):
        cell = plan.cell | fields
        if y := experiment.measure_cell(cell, y_name):
            x = experiment.measure_cell(cell, x_name) if x_name in plan.measures else None
            label = format_fields({key: value for key, value in fields.items() if not isinstance(value, int | float)})
            x_value = summarise_measurements(x).value if x else cell[x_name]
            points[label or y_label].append((x_value, summarise_measurements(y)))
    lines = tuple(
        PlotLine(label=label, x=tuple(x for x, _ in line), y=tuple(y for _, y in line))
        for label, line in points.items()
    )
    return Plot(x_label=x_label.replace("_", " "), x_unit=x_unit, y_label=y_label, y_unit=y_unit, lines=lines)


def decide_claim_verdict(difference: Estimate, margin: float) -> ClaimVerdict:
    return "held" if difference.low > margin else "did not hold" if difference.high <= margin else "too close to tell"


def compare_measurements(label: str, sides: Sequence[Sequence[Measurement]], margin: float) -> ClaimComparison:
    """Test whether one side, or the difference of two sides paired by seed, exceeds `margin`."""
    if len(sides) == 1:
        difference = summarise_measurements(sides[0])
        limit = None
    else:
        difference = combine_seeds(list(map(_subtract_measurements, *sides, strict=True)))
        limit = find_shared_limit(sides)
    verdict: ClaimVerdict = "too close to tell" if limit else decide_claim_verdict(difference, margin)
    unit = sides[0][0].unit
    return ClaimComparison(label=label, difference=difference, margin=margin, unit=unit, verdict=verdict, limit=limit)


def evaluate_claim(plan: ClaimPlan, experiment: Experiment) -> ClaimResult:
    """Return the claim's comparisons, and the worst of their verdicts."""
    checks = []
    for label, sides in plan.expand_comparisons():
        measurements = [experiment.measure_cell(*split_measure(side)) for side in sides]
        checks.append(compare_measurements(label or "-", measurements, plan.margin))
    verdicts = [check.verdict for check in checks]
    verdict = min(verdicts, key=VERDICTS_WORST_FIRST.index) if verdicts else "not tested"
    summary = f"Supported in {verdicts.count('held')} of {len(checks)} comparisons. " if len(checks) > 1 else ""
    note = (summary + plan.note).strip()
    return ClaimResult(text=plan.text, paper=plan.paper, verdict=verdict, note=note, checks=tuple(checks))


def _subtract_measurements(a: Measurement, b: Measurement) -> Estimate:
    if a.sample and b.sample and a.items == b.items:
        return estimate_difference(a.sample, b.sample, paired=True)
    return estimate_unpaired_difference(a.estimate, b.estimate)
