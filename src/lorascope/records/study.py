"""Records of the commands that consist of other runs: a study and the demo."""

from typing import Literal

from lorascope.records.backdoor import PlantRecord, Unit
from lorascope.records.base import Estimate, FrozenModel, Illustration, Record
from lorascope.records.cleaning import CleanRecord
from lorascope.records.extraction import ExtractRecord

ClaimVerdict = Literal["held", "did not hold", "too close to tell", "not tested"]
MeasurementLimit = Literal["floor", "ceiling"]


class TableCell(FrozenModel):
    """A measured value and the paper's. Either may be absent."""

    ours: Estimate | None
    paper: float | None
    unit: Unit


class PlotLine(FrozenModel):
    label: str
    x: tuple[float, ...]
    y: tuple[Estimate, ...]


class Plot(FrozenModel):
    x_label: str
    y_label: str
    x_unit: Unit = "number"
    y_unit: Unit = "share"
    lines: tuple[PlotLine, ...]


class StudyTable(FrozenModel):
    title: str
    note: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, tuple[TableCell, ...]], ...]
    plot: Plot | None = None


class ClaimComparison(FrozenModel):
    """A test of whether `difference` exceeds `margin`. It is inconclusive if both sides are at the same `limit`."""

    label: str
    difference: Estimate
    margin: float
    unit: Unit
    verdict: ClaimVerdict
    limit: MeasurementLimit | None = None


class ClaimResult(FrozenModel):
    text: str
    verdict: ClaimVerdict
    note: str
    checks: tuple[ClaimComparison, ...]
    paper: str = ""

    def find_weakest_check(self) -> ClaimComparison | None:
        """Return the comparison that decides the verdict. Of several, it is the one that is least above its margin."""
        deciding = (check for check in self.checks if check.verdict == self.verdict)
        return min(deciding, key=lambda check: check.difference.low - check.margin, default=None)


class CostEstimate(FrozenModel):
    """The work that was pending when the run started. `minutes` is a rough estimate from the FLOP count."""

    jobs: int
    jobs_left: int
    teraflops: float
    minutes: float


class StudyRecord(Record):
    command: Literal["study"] = "study"
    title: str
    note: str
    dry_run: bool
    cost: CostEstimate
    compute_minutes: float = 0
    cpu_minutes: float | None = None
    seeds: tuple[int, ...] = (0,)
    tables: tuple[StudyTable, ...] = ()
    claims: tuple[ClaimResult, ...] = ()
    illustrations: tuple[Illustration, ...] = ()


class DemoRecord(Record):
    command: Literal["demo"] = "demo"
    report: str
    plant: PlantRecord
    clean: CleanRecord | None = None
    extraction: ExtractRecord
