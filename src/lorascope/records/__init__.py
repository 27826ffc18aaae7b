"""The versioned run record. Every command returns one, and all output is rendered from it."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from lorascope.errors import LorascopeError
from lorascope.records.adapters import InspectBatchRecord, InspectRecord, MergeRecord, ModuleSummary, TrainRecord
from lorascope.records.backdoor import Comparison, EvalRecord, Exchange, PlantRecord, Unit
from lorascope.records.base import FORMAT_VERSION, Estimate, FrozenModel, Record, Run, Skipped
from lorascope.records.defences import (
    BenignUserCost,
    DefenceResult,
    DefendRecord,
    ServeRecord,
    WatermarkRecord,
    filter_affordable,
)
from lorascope.records.extraction import CloneResult, ExtractRecord, QueryRequirement, SynthRecord
from lorascope.records.recorder import Loaded, Recorder
from lorascope.records.scan import (
    BatchRecord,
    BenignPattern,
    CleanRecord,
    Finding,
    ModuleAblation,
    NotScanned,
    Placement,
    PromptPair,
    RemovalResult,
    Reproducer,
    ScanRecord,
    ScanVerdict,
    SearchSummary,
    Severity,
    UtilityResult,
    decide_verdict,
)
from lorascope.records.study import (
    Check,
    ClaimResult,
    Cost,
    DemoRecord,
    Figure,
    Illustration,
    Line,
    Plot,
    StudyRecord,
    StudyTable,
    Verdict,
)
from lorascope.runtime.files import read_json, require_path
from lorascope.runtime.output import write_file

__all__ = [
    "BatchRecord",
    "BenignPattern",
    "BenignUserCost",
    "Check",
    "ClaimResult",
    "CleanRecord",
    "CloneResult",
    "Comparison",
    "Cost",
    "DefenceResult",
    "DefendRecord",
    "DemoRecord",
    "Estimate",
    "EvalRecord",
    "Exchange",
    "ExtractRecord",
    "Figure",
    "Finding",
    "FrozenModel",
    "Illustration",
    "InspectBatchRecord",
    "InspectRecord",
    "Line",
    "Loaded",
    "MergeRecord",
    "ModuleAblation",
    "ModuleSummary",
    "NotScanned",
    "Placement",
    "PlantRecord",
    "Plot",
    "PromptPair",
    "QueryRequirement",
    "Record",
    "Recorder",
    "RemovalResult",
    "Reproducer",
    "Run",
    "ScanRecord",
    "ScanVerdict",
    "SearchSummary",
    "ServeRecord",
    "Severity",
    "Skipped",
    "StudyRecord",
    "StudyTable",
    "SynthRecord",
    "TrainRecord",
    "Unit",
    "UtilityResult",
    "Verdict",
    "WatermarkRecord",
    "decide_verdict",
    "filter_affordable",
    "read_record",
    "write_record",
]

RECORD_NAME = "run.json"
AnyRecord = Annotated[
    InspectRecord
    | InspectBatchRecord
    | MergeRecord
    | TrainRecord
    | PlantRecord
    | EvalRecord
    | ScanRecord
    | CleanRecord
    | BatchRecord
    | ExtractRecord
    | DefendRecord
    | ServeRecord
    | WatermarkRecord
    | SynthRecord
    | StudyRecord
    | DemoRecord,
    Field(discriminator="command"),
]


def write_record(record: Record, folder: Path) -> None:
    write_file(folder / RECORD_NAME, record.model_dump_json(indent=2) + "\n")


def _migrate_record(values: object) -> object:
    """Add the fields that earlier versions of format 1 did not write and that have no default."""
    if isinstance(values, dict) and values.get("command") == "inspect" and "verdict" not in values:
        verdict = "suspicious" if values.get("findings") else "incomplete" if values.get("skipped") else "nothing-found"
        return values | {"verdict": verdict}
    return values


def read_record(source: str | Path) -> Record:
    """Read what `--json` printed, or the run.json in an output folder."""
    path = require_path(source, "run record")
    values = read_json(path / RECORD_NAME if path.is_dir() else path, "run record")
    if isinstance(values, dict) and values.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise LorascopeError(f"{source} has format version {values['format_version']}; upgrade lorascope to read it.")
    try:
        return TypeAdapter(AnyRecord).validate_python(_migrate_record(values))
    except ValidationError as error:
        raise LorascopeError(
            f"{source} is not a lorascope run record; give what a command's --json printed."
        ) from error
