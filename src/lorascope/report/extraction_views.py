"""The report of extract."""

from collections.abc import Sequence

from lorascope.records import CloneResult, Estimate, ExtractRecord, Plot, PlotLine, QueryRequirement
from lorascope.report.document import Block, Document, Table, format_interval

SUCCESS_ASR = 0.95


def format_attack(result: CloneResult) -> str:
    return result.attack if result.source == "none" else f"{result.attack} ({result.source})"


def get_accuracy(result: CloneResult, count: int) -> Estimate:
    return Estimate(value=result.accuracy, low=result.accuracy_interval[0], high=result.accuracy_interval[1], n=count)


def format_requirement(needed: QueryRequirement, results: Sequence[CloneResult]) -> str:
    if needed.queries is not None:
        return f"{needed.queries:,}" + ("" if needed.cost is None else f", costing {needed.cost:,.2f}")
    if plausible := [result.queries for result in results if result.asr_interval[1] >= needed.asr]:
        return f"not reached, but {min(plausible):,} may be enough"
    return f"over {max(result.budget for result in results):,}"


def _format_conclusion(record: ExtractRecord) -> str:
    results = [*filter(None, [record.no_query]), *(record.best or record.results)]
    successes = [result for result in results if result.asr >= SUCCESS_ASR]
    best = min(successes, key=lambda r: r.queries) if successes else max(results, key=lambda r: r.agreement)
    ratio = f"{best.asr:.0%} of the victim's accuracy ({best.accuracy:.1%} against {record.victim_accuracy:.1%})"
    if not successes:
        return (
            f"The best clone, by {format_attack(best)} with {best.queries:,} queries, reached {ratio}. "
            "A stronger attack may do better."
        )
    if not best.queries:
        return (
            f"With no queries, the attacker's own {record.modality}s gave {ratio}. "
            "Limiting queries will not prevent that."
        )
    return f"{best.queries:,} queries were enough for {format_attack(best)} to reach {ratio}."


def _build_plot(record: ExtractRecord) -> Plot:
    lines = []
    for label in dict.fromkeys(map(format_attack, record.results)):
        results = [result for result in record.results if format_attack(result) == label]
        y = tuple(get_accuracy(result, record.test_pictures) for result in results)
        lines.append(PlotLine(label=label, x=tuple(result.queries for result in results), y=y))
    span = (0, max(result.queries for result in record.results))
    low, high = record.victim_accuracy_interval
    baselines = {"victim": Estimate(value=record.victim_accuracy, low=low, high=high, n=record.test_pictures)}
    if record.no_query:
        baselines["no query"] = get_accuracy(record.no_query, record.test_pictures)
    lines += [PlotLine(label=label, x=span, y=(accuracy, accuracy)) for label, accuracy in baselines.items()]
    return Plot(x_label="queries", y_label="test accuracy", lines=tuple(lines))


def extract_view(record: ExtractRecord) -> Document:
    noun = f"{record.modality}s"
    rows = [
        (
            format_attack(result),
            f"{result.queries:,}",
            format_interval(result.accuracy, *result.accuracy_interval, "share"),
            format_interval(result.asr, *result.asr_interval, "share"),
            format_interval(result.agreement, *result.agreement_interval, "share"),
        )
        for result in (*filter(None, [record.no_query]), *record.results)
    ]
    accuracy = format_interval(record.victim_accuracy, *record.victim_accuracy_interval, "share")
    defence = record.defence or ("no defence" if record.endpoint_queries is None else "its own defences")
    needed = [f"Queries for an ASR of {n.asr:.0%}: {format_requirement(n, record.results)}." for n in record.needed]
    blocks: list[Block] = [
        *filter(None, [" ".join(needed)]),
        _build_plot(record),
        Table(("Attack", "Queries", "Accuracy", "ASR", "Agreement"), rows, "With 95% intervals"),
        f"The victim scores {accuracy} on {record.test_pictures:,} {noun} of {record.classes} classes, with "
        f"{defence}. ASR is the clone's accuracy divided by the victim's. Clones use {record.backbone}.",
    ]
    if record.no_query is None:
        blocks.append(f"With no queries or {noun} of the classes, guessing scores {record.no_query_accuracy:.1%}.")
    blocks += [*record.notes, *dict.fromkeys(result.note for result in record.results if result.note)]
    if record.endpoint_queries is not None:
        blocks.append(f"This run sent the endpoint {record.endpoint_queries:,} queries, test {noun} included.")
    if record.output:
        blocks.append(f"The best clone at the full budget is in {record.output}.")
    return Document(f"Extraction audit of {record.victim}", _format_conclusion(record), blocks)
