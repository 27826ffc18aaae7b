"""Converts a run record to a document."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lorascope.records import Record
from lorascope.report import (
    adapter_views,
    backdoor_views,
    cleaning_views,
    defence_views,
    extraction_views,
    scan_views,
    study_views,
)
from lorascope.report.document import Document, Table

VIEWS: dict[str, Callable[[Any], Document]] = {
    "inspect": adapter_views.inspect_view,
    "inspect-many": adapter_views.inspect_batch_view,
    "merge": adapter_views.merge_view,
    "train": adapter_views.train_view,
    "synth": adapter_views.synth_view,
    "plant": backdoor_views.plant_view,
    "eval": backdoor_views.eval_view,
    "scan": scan_views.scan_view,
    "scan-many": scan_views.batch_view,
    "clean": cleaning_views.clean_view,
    "extract": extraction_views.extract_view,
    "defend": defence_views.defend_view,
    "serve": defence_views.serve_view,
    "watermark": defence_views.watermark_view,
    "study": study_views.build_study_document,
    "demo": study_views.build_demo_document,
}


def build_document(record: Record) -> Document:
    """Return the command's document, followed by the skipped items and the provenance."""
    document = VIEWS[record.command](record)
    run = record.run
    blocks = list(document.blocks)
    if record.skipped:
        blocks.append(Table(("Skipped", "Reason"), [(skipped.what, skipped.why) for skipped in record.skipped]))
    seed = "" if run.seed is None else f", seed {run.seed}"
    provenance = [
        ("Run", f"lorascope {run.lorascope}, started {run.started}{seed}"),
        ("Hardware", ", ".join(f"{key} {value}" for key, value in run.hardware.items())),
        ("Libraries", ", ".join(f"{key} {value}" for key, value in run.libraries.items())),
        *((name, f"revision {revision or 'unknown'}") for name, revision in run.models.items()),
        *((role, f"SHA-256 {value[:16]}") for role, value in run.inputs.items()),
    ]
    return replace(document, blocks=[*blocks, Table(("", ""), provenance, "About this run", is_collapsed=True)])
