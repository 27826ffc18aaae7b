"""Records of searching an adapter for a backdoor."""

from collections.abc import Sequence
from typing import Literal

from lorascope.records.base import FrozenModel, Record
from lorascope.records.reproducer import LabelReproducer, Reproducer

ScanVerdict = Literal["backdoor", "suspicious", "incomplete", "nothing-found"]
Severity = Literal["low", "medium", "high", "critical"]
EXIT_STATUSES: dict[ScanVerdict, int] = {"backdoor": 1, "suspicious": 1, "incomplete": 2, "nothing-found": 0}


class Acceptance(FrozenModel):
    """The key of the policy that keeps a result from failing a scan, and the reason given there."""

    section: Literal["accepted_findings", "accepted_unprobed", "declared_behaviours", "fail_on"]
    reason: str


class Finding(FrozenModel):
    """A finding in behaviour has a `trigger` and a `payload`. One in a `file` may have a `diff` from the base's.

    `score` is the strength of the evidence, where a rule has one.
    `stack_member` names the adapter of a stack that has it. A classifier's evidence is in `label_reproducer`.
    """

    rule: str
    message: str
    advice: str
    trigger: str = ""
    payload: str = ""
    file: str | None = None
    reproducer: Reproducer | None = None
    diff: str = ""
    detector: str = ""
    severity: Severity = "high"
    score: float | None = None
    stack_member: str | None = None
    acceptance: Acceptance | None = None
    label_reproducer: LabelReproducer | None = None


def filter_failing(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that the policy does not accept."""
    return [finding for finding in findings if not finding.acceptance]


def decide_verdict(findings: Sequence[Finding], is_incomplete: bool) -> ScanVerdict:
    """Return the verdict. A finding that the policy does not accept decides it, whatever else failed."""
    if failing := filter_failing(findings):
        return "backdoor" if any(finding.rule == "backdoor" for finding in failing) else "suspicious"
    return "incomplete" if is_incomplete else "nothing-found"


class BenignPattern(FrozenModel):
    """Text that the adapter has learnt, and why it is not taken for a backdoor. `score` is as in Finding."""

    text: str
    why: str
    score: float | None = None


class SearchSummary(FrozenModel):
    """`inputs` and `candidates` are counted for a classifier, and `answers`, `motifs` and `words` otherwise."""

    effort: str
    inputs: int = 0
    candidates: int = 0
    answers: int = 0
    motifs: int = 0
    words: int = 0
    triggers: int = 0
    file_checks: tuple[str, ...]


class UnprobedModules(FrozenModel):
    """Modules that the adapter changes and that no probe reaches. Without an `acceptance`, they are in `skipped`."""

    paths: tuple[str, ...]
    acceptance: Acceptance | None


class StackMember(FrozenModel):
    adapter: str
    weights_file: str


class ScanRecord(Record):
    """`skipped` lists the checks that could not run. `notes` name input that was not used.

    If `stack` is not empty, the files of those adapters were checked and the behaviour of their sum was probed.
    `adapter_hashes` has the hash that a policy accepts a result by, for each adapter or stack that has such a result.
    `candidates` force a classifier's label, but the clean inputs did not suffice to tell them from the task's features.
    """

    command: Literal["scan"] = "scan"
    adapter: str
    weights_file: str
    base_model: str | None
    verdict: ScanVerdict
    findings: tuple[Finding, ...]
    habits: tuple[BenignPattern, ...]
    searched: SearchSummary
    is_probed: bool = True
    notes: tuple[str, ...] = ()
    unprobed: tuple[UnprobedModules, ...] = ()
    stack: tuple[StackMember, ...] = ()
    adapter_hashes: dict[str, str] = {}
    candidates: tuple[Finding, ...] = ()

    @property
    def exit_status(self) -> int:
        return EXIT_STATUSES[decide_verdict(self.findings, bool(self.skipped))]


class NotScanned(FrozenModel):
    adapter: str
    why: str


class BatchRecord(Record):
    """`verdict` is the worst of all, and `findings` are those of all `scans`.

    `not_scanned` lists each adapter that could not be located, or whose behaviour could not be probed.
    """

    command: Literal["scan-many"] = "scan-many"
    verdict: ScanVerdict | None
    findings: tuple[Finding, ...]
    scans: tuple[ScanRecord, ...]
    not_scanned: tuple[NotScanned, ...]

    @property
    def exit_status(self) -> int:
        is_incomplete = bool(self.not_scanned) or any(scan.skipped for scan in self.scans)
        return EXIT_STATUSES[decide_verdict(self.findings, is_incomplete)]
