"""What a detector can read. The weights, the base's files and the model load on first use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter, AdapterSource, locate_weights
from lorascope.adapters.base_files import BaseFiles
from lorascope.adapters.file_names import CONFIG_NAME
from lorascope.adapters.file_tree import AdapterFile
from lorascope.adapters.location import Location
from lorascope.backdoor.scanning.policy import Policy
from lorascope.errors import LorascopeError, summarise_error
from lorascope.records import BenignPattern, Finding, Recorder, Skipped
from lorascope.registries import FORMATS
from lorascope.runtime.files import hash_file, hash_values
from lorascope.runtime.hub import join_revision, split_revision
from lorascope.settings import ScanSettings

# Git and the Hub's client keep timestamps here, which differ between two downloads of one adapter.
METADATA_PREFIXES = (".git/", ".cache/huggingface/")


@dataclass
class ScanResult:
    """What the detectors have found so far. `skipped` lists the checks that could not run."""

    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    completed_detectors: list[str] = field(default_factory=list)
    habits: list[BenignPattern] = field(default_factory=list)
    search_counts: dict[str, int] = field(default_factory=dict)
    unprobed_modules: list[str] = field(default_factory=list)
    is_probed: bool = False
    task_name: str | None = None
    candidates: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recorder: Recorder = field(default_factory=Recorder)

    def add_result(self, other: ScanResult) -> None:
        """Add what further detectors found in the same adapter."""
        self.findings += other.findings
        self.skipped += other.skipped
        self.completed_detectors += other.completed_detectors
        self.habits += other.habits
        self.unprobed_modules += other.unprobed_modules
        self.task_name = self.task_name or other.task_name
        self.candidates += other.candidates
        self.notes += other.notes
        self.recorder.inputs |= other.recorder.inputs
        self.is_probed |= other.is_probed
        self.search_counts |= other.search_counts
        self.recorder.models |= other.recorder.models
        self.recorder.hardware |= other.recorder.hardware


@dataclass
class ScanContext:
    """One adapter under examination.

    Attributes:
        source: Its files, or its value if it has no files.
        base: The base that the user or the policy named, as `name[@revision]`, or None for the adapter's own.
        settings: The effort, the seed and the deployment's system prompt.
        prompts: The user's ordinary prompts.
        load_model: Returns the base model, given the adapter.
        files: Every file in the adapter's tree, with the members of archives.
        policy: The user's policy. A detector reports its findings regardless.
        members: If `source` is the sum of a stack, the contexts of its adapters.
    """

    source: AdapterSource | Adapter
    base: str | None = None
    settings: ScanSettings = field(default_factory=ScanSettings)
    prompts: Sequence[str] = ()
    load_model: Callable[[Adapter], Any] | None = None
    files: Sequence[AdapterFile] = ()
    result: ScanResult = field(default_factory=ScanResult)
    policy: Policy = field(default_factory=Policy)
    members: Sequence[ScanContext] = ()

    def __post_init__(self) -> None:
        self.result.recorder.inputs |= self.policy.inputs
        if not self.base and self.policy.base_substitutions:
            self.base = self.policy.find_substitute(*self._declared_base)

    @property
    def name(self) -> str:
        """The adapter's name in the record."""
        if self.members:
            return " + ".join(member.name for member in self.members if member.expects_weights)
        return self.source.name if isinstance(self.source, AdapterSource) else str(self.source)

    @property
    def expects_weights(self) -> bool:
        """False for the files that lie between the adapters of a directory."""
        return isinstance(self.source, Adapter) or not self.source.excluded

    @property
    def has_weights(self) -> bool:
        """True if the weights can be read."""
        return isinstance(self._adapter_or_error, Adapter)

    @cached_property
    def location(self) -> Location:
        """The directory and the weights file."""
        assert isinstance(self.source, AdapterSource)
        return locate_weights(self.source, self.base)

    @property
    def weights_file(self) -> str:
        """The name of the weights file, or an empty string if there is none."""
        with suppress(LorascopeError, OSError):  # Reading the weights reports the cause.
            return self.location.weights.name if isinstance(self.source, AdapterSource) else ""
        return ""

    @property
    def adapter(self) -> Adapter:
        """The weights. If they cannot be read, each access raises the same error."""
        if isinstance(self._adapter_or_error, Exception):
            raise self._adapter_or_error
        return self._adapter_or_error

    @cached_property
    def _adapter_or_error(self) -> Adapter | Exception:
        try:
            self.require_allowed_base()  # A format may read the base's config.
            adapter = self.source if isinstance(self.source, Adapter) else self.location.read_adapter()
        except Exception as error:
            return error
        self.result.recorder.inputs["adapter"] = adapter.digest
        return adapter

    @cached_property
    def adapter_sha256(self) -> str:
        """The hash that an acceptance is tied to. It covers the weights, and the name and content of every file.

        It omits download metadata, the policy itself and the files between adapters, unless they have a finding.
        """
        if self.members:
            return hash_values(sorted(member.adapter_sha256 for member in self.members if member.expects_weights))
        flagged_names = {finding.file for finding in self.result.findings}

        def is_covered(file: AdapterFile) -> bool:
            is_metadata = file.name.startswith(METADATA_PREFIXES) or file.path.resolve() == self.policy.path
            return file.name in flagged_names or (self.expects_weights and not is_metadata)

        digests = {file.name: hash_file(file.path) for file in self.files if not file.members and is_covered(file)}
        return hash_values(self.adapter.digest if self.expects_weights and self.has_weights else None, digests)

    @cached_property
    def base_name(self) -> tuple[str | None, str | None]:
        """The base's name and revision. They are known even if the weights cannot be read."""
        name, revision = self._declared_base
        return split_revision(self.base) if self.base and self.base != name else (name, revision)

    @property
    def is_base_allowed(self) -> bool:
        """False if the policy excludes the base."""
        name, revision = self.base_name
        return not name or self.policy.allows_base(name, revision)

    @cached_property
    def _declared_base(self) -> tuple[str | None, str | None]:
        if isinstance(self.source, Adapter):
            return self.source.base_model, self.source.revision
        if self.expects_weights:
            with suppress(Exception):  # Reading the weights reports the cause.
                location = locate_weights(self.source)
                return location.format.read_base_name(location.weights)
            with suppress(Exception):
                return FORMATS.create("peft").read_base_name(self.source.directory / CONFIG_NAME)
        return None, None

    @cached_property
    def base_files(self) -> BaseFiles:
        """The reference for the adapter's tokenizer, templates and configs."""
        name, revision = self.base_name
        if not name:
            raise LorascopeError("The adapter names no base to compare with; name one with `base`.")
        self.require_allowed_base()
        self.require_independent_base()
        return BaseFiles(name, revision)

    @cached_property
    def model(self) -> Any:
        """A handle on the base model with the adapter. `model.with_adapter(None)` is the base alone."""
        assert self.load_model is not None
        model = self.load_model(self.adapter).with_adapter(self.adapter)
        self.result.recorder.add_model(model)
        return model

    def require_allowed_base(self) -> None:
        """Raise LorascopeError if the policy excludes the base, which must then not be downloaded or loaded."""
        if not self.is_base_allowed:
            raise LorascopeError("`policy` does not allow the base, so it was not opened; name another with `base`.")

    def require_independent_base(self) -> None:
        """Raise LorascopeError if the adapter's author also supplies its base, unless the user named that base."""
        name, revision = self.base_name
        if self.base or not name or isinstance(self.source, Adapter):
            return
        root = self.source.root
        path = Path(name)
        is_inside = path.exists() and (
            path.resolve().is_relative_to(root.resolve()) or path.absolute().is_relative_to(root.absolute())
        )
        owners = [repository.partition("/")[0].casefold() for repository in (name, self.source.repository or "/")]
        is_listed = self.policy.allowed_bases is not None and self.is_base_allowed
        is_same_owner = self.source.repository and owners[0] == owners[1] and not is_listed
        if is_inside or is_same_owner or (revision or "").startswith("refs/pr/"):
            raise LorascopeError(
                f"The adapter's author may also control its base, {join_revision(name, revision)}, so "
                "that is no reference; name a base that you trust with `base`."
            )

    @contextmanager
    def record_failure(self, check: str) -> Iterator[None]:
        """Record any exception in the block as the reason why `check` could not run."""
        try:
            yield
        except Exception as error:  # An untrusted file can make a library raise anything.
            is_expected = isinstance(error, LorascopeError)
            reason = (
                f"It failed ({type(error).__name__}: {summarise_error(error)}); check the files and the free memory."
            )
            self.result.skipped.append(Skipped(what=check, why=str(error) if is_expected else reason))
