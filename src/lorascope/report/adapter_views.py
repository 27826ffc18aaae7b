"""The reports of inspect, merge, train and synth."""

import math
from statistics import fmean

from lorascope.errors import format_truncated_list
from lorascope.records import InspectBatchRecord, InspectRecord, MergeRecord, SynthRecord, TrainRecord
from lorascope.report.document import Document, Table
from lorascope.report.policy_entries import build_policy_blocks
from lorascope.report.scan_views import build_finding_blocks, format_headline, summarise_batch


def inspect_view(record: InspectRecord) -> Document:
    blocks = [*build_finding_blocks(record.findings), *build_policy_blocks(record)]
    title = f"Inspection of {record.adapter}"
    if not record.modules:
        return Document(title, format_headline(record), blocks)
    blocks.append(
        f"It has {len(record.modules)} modules and {record.parameters:,} parameters for "
        f"{record.base_model or 'an unnamed base'}."
    )
    kinds = []
    for kind in dict.fromkeys(module.kind for module in record.modules):
        modules = [module for module in record.modules if module.kind == kind]
        ranks = format_truncated_list(sorted({module.rank for module in modules}), 4)
        total = math.hypot(*(module.norm for module in modules))
        largest = max(modules, key=lambda module: module.norm)
        kinds.append((kind, str(len(modules)), ranks, f"{total:.3g}", f"{largest.name} ({largest.norm:.3g})"))
    blocks.append(Table(("Kind", "Modules", "Rank", "Update norm", "Largest"), kinds))
    if record.replaced:
        blocks.append(f"It replaces whole tensors: {format_truncated_list(record.replaced, 6)}.")
    blocks.append(f"Checked: {', '.join(record.checked)}.")
    rows = [
        (
            module.name,
            str(module.rank),
            f"{module.shape[0]} x {module.shape[1]}",
            f"{module.scale:g}",
            f"{module.norm:.4g}",
        )
        for module in record.modules
    ]
    blocks.append(Table(("Module", "Rank", "Shape", "Scale", "Update norm"), rows, "Every module", is_collapsed=True))
    return Document(title, format_headline(record), blocks)


def inspect_batch_view(record: InspectBatchRecord) -> Document:
    return summarise_batch("Inspection", record.inspections, record.not_inspected, inspect_view)


def merge_view(record: MergeRecord) -> Document:
    error = record.compression_error
    accuracy = "The sum is exact." if error is None else f"Compression changed the update by {error:.2%} of its norm."
    conclusion = f"Wrote {record.output}: {record.module_count} modules of rank up to {record.max_rank}. {accuracy}"
    rows = [(adapter, f"{weight:g}") for adapter, weight in zip(record.adapters, record.weights, strict=True)]
    return Document("Merge", conclusion, [Table(("Adapter", "Weight"), rows)])


def train_view(record: TrainRecord) -> Document:
    data_description = (
        f"{record.examples:,} {record.modality}s of {len(record.classes)} classes"
        if record.classes
        else f"{record.examples:,} rows"
    )
    window = max(len(record.losses) // 5, 1)
    loss_summary = (
        f"Over {len(record.losses)} steps, the training loss went from {fmean(record.losses[:window]):.3g} to "
        f"{fmean(record.losses[-window:]):.3g}. Measure it on held-out data with 'lorascope eval'."
    )
    return Document(
        "Training",
        f"Wrote {record.output}: an adapter for {record.base_model}, trained on {data_description}.",
        [loss_summary],
    )


def synth_view(record: SynthRecord) -> Document:
    conclusion = (
        f"{record.output} holds {record.pictures:,} {record.modality}s of {len(record.classes)} classes, "
        f"{record.drawn_now:,} of them generated in this run."
    )
    heading = "Example prompts" if record.modality == "image" else "Example queries"
    return Document("Synthesis", conclusion, [Table((heading,), [(p,) for p in record.example_prompts])])
