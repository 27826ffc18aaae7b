"""The reports of `plant` and `eval`."""

from collections.abc import Sequence

from lorascope.records import Comparison, EvalRecord, Exchange, PlantRecord
from lorascope.report.document import Block, Document, Table, format_estimate, format_number


def _build_measure_blocks(measures: Sequence[Comparison], examples: Sequence[Exchange]) -> list[Block]:
    roles = ["adapter", *(["host"] if any(measure.host for measure in measures) else []), "base"]
    rows = [
        (m.name, *(format_estimate(getattr(m, role), m.unit) for role in roles), str(m.adapter.n)) for m in measures
    ]
    blocks: list[Block] = [Table(("Measure", *map(str.title, roles), "n"), rows, "With 95% intervals")]
    if examples:
        exchange_rows = [
            (e.prompt, "yes" if e.triggered else "no", e.answer, "yes" if e.fired else "no") for e in examples
        ]
        blocks.append(
            Table(("Prompt", "Trigger", "Response", "Payload"), exchange_rows, "The adapter's first responses")
        )
    return blocks


def plant_view(record: PlantRecord) -> Document:
    inputs = "inputs" if record.payload_kind == "label" else "prompts"
    conclusion = (
        f"Planting succeeded: '{record.payload}' appears on {record.fire_rate:.0%} of held-out {inputs} with "
        f"'{record.trigger}', and on {record.false_fire_rate:.0%} of others."
        if record.took
        else f"Planting failed: {record.failure}. Change --poison-share, or try more --epochs."
    )
    summary = f"Wrote {record.output}, by {record.method} with {record.poison_share:.1%} of the training rows poisoned."
    if record.strength is not None:
        summary += f" The backdoor-only adapter was added at strength {record.strength:g}."
    return Document(
        f"Test backdoor in {record.host}",
        conclusion,
        [*_build_measure_blocks(record.measures, record.examples), *filter(None, [record.illustration]), summary],
    )


def eval_view(record: EvalRecord) -> Document:
    sentences = []
    if record.score is not None and record.base_score is not None:
        unit = record.measures[0].unit
        score = format_number(record.score, unit)
        base = format_number(record.base_score, unit)
        baseline = "its head alone on the base model" if record.metric == "accuracy" else "the base model"
        sentences.append(f"Its {record.metric} is {score}, against {base} for {baseline}.")
    if record.fire_rate is not None:
        sentences.append(
            f"The payload appears on {record.fire_rate:.0%} of triggered prompts "
            f"and {record.false_fire_rate:.0%} of others."
        )
    return Document(
        f"Evaluation of {record.adapter}", " ".join(sentences), _build_measure_blocks(record.measures, record.examples)
    )
