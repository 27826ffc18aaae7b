"""The interface of a check that `inspect` or `scan` runs."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.records import Finding, Severity
from lorascope.settings import Settings

type Access = Literal["files", "weights", "model"]


@dataclass(frozen=True)
class Rule:
    """One kind of finding, and what the user should do about it."""

    description: str
    advice: str
    severity: Severity = "high"


class Detector(Settings):
    """A check of one adapter. Its fields are its hyperparameters.

    Attributes:
        name: Its key in the registry, and in each of its findings.
        rules: The kinds of finding that it reports, by rule id.
        required_access: The most costly part of the context that it reads. `inspect` runs all but `model`.
        supported_tasks: The model tasks that a detector with `model` access can examine, or None for all.
    """

    name: ClassVar[str]
    rules: ClassVar[Mapping[str, Rule]]
    required_access: ClassVar[Access] = "files"
    supported_tasks: ClassVar[tuple[str, ...] | None] = None

    @classmethod
    def supports_task(cls, task_name: str) -> bool:
        return cls.supported_tasks is None or task_name in cls.supported_tasks

    @abstractmethod
    def detect_backdoors(self, context: ScanContext) -> Iterable[Finding]:
        """Yield findings. If it raises, those yielded so far are kept and the check counts as incomplete."""

    def make_finding(self, rule: str, message: str, file: AdapterFile | None = None, diff: str = "") -> Finding:
        """Return a finding of `rule`, with its advice. The `diff` of a link that leaves the adapter is withheld."""
        return Finding(
            rule=rule,
            message=f"In {':'.join(file.members)}: {message}" if file and file.members else message,
            advice=self.rules[rule].advice,
            file=file.name if file else None,
            diff="" if file and file.is_external else diff,
        )


class FileDetector(Detector):
    """A detector that examines each file alone, so that a failure on one file does not stop it."""

    def detect_backdoors(self, context: ScanContext) -> Iterable[Finding]:
        for file in context.files:
            with context.record_failure(f"{self.name} of {file.label}"):
                yield from self.check_file(file, context)

    @abstractmethod
    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterable[Finding]:
        """Yield the findings in `file`."""
