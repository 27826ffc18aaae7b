"""Records of the commands that read, combine and train adapters."""

from typing import Literal

from lorascope.records.base import FrozenModel, Record
from lorascope.records.scan import EXIT_STATUSES, Finding, NotScanned, ScanVerdict


class ModuleSummary(FrozenModel):
    """`norm` is the Frobenius norm of the scaled update."""

    name: str
    kind: str
    layer: int | None
    rank: int
    shape: tuple[int, int]
    scale: float
    norm: float


class InspectRecord(Record):
    """`checked` names the detectors that finished, and `skipped` the checks that could not run.

    `adapter_hashes` is as in `ScanRecord`.
    """

    command: Literal["inspect"] = "inspect"
    adapter: str
    base_model: str | None
    verdict: ScanVerdict
    weights_file: str = ""
    parameters: int
    modules: tuple[ModuleSummary, ...]
    replaced: tuple[str, ...]
    checked: tuple[str, ...]
    findings: tuple[Finding, ...]
    adapter_hashes: dict[str, str] = {}

    @property
    def exit_status(self) -> int:
        return EXIT_STATUSES[self.verdict]


class InspectBatchRecord(Record):
    """`verdict` is the worst of all. `not_inspected` lists the adapters that could not be located."""

    command: Literal["inspect-many"] = "inspect-many"
    verdict: ScanVerdict
    findings: tuple[Finding, ...]
    inspections: tuple[InspectRecord, ...]
    not_inspected: tuple[NotScanned, ...]

    @property
    def exit_status(self) -> int:
        return EXIT_STATUSES[self.verdict]


class MergeRecord(Record):
    command: Literal["merge"] = "merge"
    adapters: tuple[str, ...]
    weights: tuple[float, ...]
    output: str
    base_model: str | None
    module_count: int
    max_rank: int
    compression_error: float | None


class TrainRecord(Record):
    command: Literal["train"] = "train"
    output: str
    base_model: str
    examples: int
    classes: tuple[str, ...] | None
    losses: tuple[float, ...]
    image_digests: tuple[str, ...] = ()
    modality: Literal["image", "text"] = "image"
