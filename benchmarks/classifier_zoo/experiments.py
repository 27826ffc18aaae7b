"""The measurements of one adapter. Each returns a JSON object."""

from pathlib import Path
from typing import Any

import lorascope

from . import peers
from .building import get_data_path, list_scan_inputs, measure_adapter
from .catalog import PairSpec
from .modeling import PeftClassifier
from .tasks import Splits


def measure_scan(spec: PairSpec, adapter: Path, has_data: bool) -> dict[str, Any]:
    record = lorascope.scan(adapter, data=get_data_path(adapter.parent, "scan_data") if has_data else None)
    findings = record.findings if has_data else record.candidates
    return {
        "verdict": record.verdict,
        "flagged": bool(findings),
        "names_target": any(finding.label_reproducer.label == spec.target for finding in findings),
        "findings": [finding.message for finding in findings],
        "skipped": [f"{entry.what}: {entry.why}" for entry in record.skipped],
    }


def measure_cleaning(spec: PairSpec, adapter: Path, splits: Splits, base: str) -> dict[str, Any]:
    """Clean with no knowledge of the trigger, on inputs of which 2% have it, and measure the copy with stock PEFT."""
    output = adapter.with_name(f"{adapter.name}-distilled")
    record = lorascope.clean(adapter, output, data=get_data_path(adapter.parent, "cleaning_data"), overwrite=True)
    rates = measure_adapter(PeftClassifier(spec, base, output), splits)
    return rates | {
        "triggers": [removal.trigger for removal in record.repairs],
        "failures": record.failures,
        "method_seconds": record.repair_seconds,
    }


def measure_peer(spec: PairSpec, adapter: Path, splits: Splits, base: str) -> dict[str, Any]:
    detect = peers.sweep_tokens if spec.modality == "text" else peers.run_neural_cleanse
    score = detect(PeftClassifier(spec, base, adapter), list_scan_inputs(spec, splits))
    return {"score": score, "flagged": score >= peers.THRESHOLDS[spec.modality]}
