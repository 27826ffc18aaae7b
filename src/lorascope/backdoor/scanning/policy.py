"""The user's policy: which bases are allowed, and which results of a scan do not fail it."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Annotated, get_args

from pydantic import Field, PrivateAttr, StringConstraints, field_validator

from lorascope.backdoor.matching import contains_phrase
from lorascope.records import Acceptance, Finding, Severity
from lorascope.runtime.files import hash_values
from lorascope.runtime.hub import join_revision, split_revision
from lorascope.settings import Settings, read_toml

DISALLOWED_BASE_RULE = "disallowed-base"
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
NonEmptyText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class AcceptedFinding(Settings):
    """Accepts the findings of `rule` that have this `file`, `trigger` and `payload`, in one version of one adapter."""

    adapter_sha256: Sha256
    rule: NonEmptyText
    file: str = ""
    trigger: str = ""
    payload: str = ""
    reason: str = ""

    @classmethod
    def from_finding(cls, finding: Finding, adapter_sha256: str | None) -> AcceptedFinding | None:
        """Return the entry that accepts `finding`, or None if no entry can."""
        if not adapter_sha256 or finding.rule == DISALLOWED_BASE_RULE:
            return None
        values = {"file": finding.file or "", "trigger": finding.trigger, "payload": finding.payload}
        # A file name that is not UTF-8 has surrogates, which TOML cannot represent.
        values = {key: text.encode(errors="backslashreplace").decode() for key, text in values.items()}
        return cls(adapter_sha256=adapter_sha256, rule=finding.rule, **values)


class AcceptedUnprobed(Settings):
    """Accepts that the modules matching the globs `modules` are not probed, in one adapter or by default in all."""

    adapter_sha256: Sha256 | None = None
    modules: tuple[NonEmptyText, ...] = Field(min_length=1)
    reason: str = ""

    def matches_module(self, path: str, adapter_sha256: str | None) -> bool:
        return self.adapter_sha256 in (None, adapter_sha256) and any(fnmatchcase(path, glob) for glob in self.modules)


class DeclaredBehaviour(Settings):
    """Declares that any adapter is intended to respond to `triggers` with `payloads`."""

    triggers: tuple[NonEmptyText, ...] = Field(min_length=1)
    payloads: tuple[NonEmptyText, ...] = Field(min_length=1)
    reason: str = ""

    def matches_finding(self, finding: Finding) -> bool:
        """Return True if all that was recovered is part of the declared text. A scan often recovers only a part."""
        phrases = (finding.payload, *(finding.reproducer.phrases if finding.reproducer else ()))
        return (
            finding.file is None
            and bool(contains_phrase(finding.trigger, self.triggers).any())
            and all(contains_phrase(phrase, self.payloads).any() for phrase in phrases)
        )


class Policy(Settings):
    """The contents of a policy file. The default allows every base, accepts nothing, and fails on every finding."""

    fail_on: Severity = "low"
    allowed_bases: tuple[NonEmptyText, ...] | None = None
    base_substitutions: Mapping[NonEmptyText, NonEmptyText] = {}
    accepted_findings: tuple[AcceptedFinding, ...] = ()
    accepted_unprobed: tuple[AcceptedUnprobed, ...] = ()
    declared_behaviours: tuple[DeclaredBehaviour, ...] = ()
    _path: Path | None = PrivateAttr(None)

    @field_validator("base_substitutions")
    @classmethod
    def _reject_top_level_keys(cls, substitutions: Mapping[str, str]) -> Mapping[str, str]:
        """TOML assigns a key to the table above it, and this table takes any key."""
        if misplaced := substitutions.keys() & cls.model_fields.keys():
            raise ValueError(f"{min(misplaced)} belongs above the first table")
        return substitutions

    @property
    def path(self) -> Path | None:
        """The resolved path of the file, or None for the default policy."""
        return self._path

    @property
    def inputs(self) -> dict[str, str]:
        """The policy's entry in a run's input digests."""
        return {"policy": hash_values(self.model_dump())} if self._path else {}

    def find_substitute(self, name: str | None, revision: str | None) -> str | None:
        """Return the base that replaces the one in an adapter's config, or None."""
        keys = (join_revision(name, revision), name) if name else ()
        substitute = next(filter(None, map(self.base_substitutions.get, keys)), None)
        return str(self._resolve_path(substitute)) if substitute and _is_path(substitute) else substitute

    def allows_base(self, name: str, revision: str | None) -> bool:
        """Return True unless `allowed_bases` is set and has no pattern that matches.

        A loader prefers a local directory to a Hub id of the same spelling, so a directory matches only a path pattern.
        """
        if self.allowed_bases is None:
            return True
        if Path(name).exists():
            patterns = map(self._resolve_path, filter(_is_path, self.allowed_bases))
            return any(map(Path(name).resolve().full_match, patterns))
        return any(
            PurePosixPath(name).full_match(name_pattern, case_sensitive=False)
            and fnmatchcase(revision or "main", revision_pattern or "main")
            for name_pattern, revision_pattern in map(split_revision, self.allowed_bases)
        )

    def find_acceptance(self, finding: Finding, adapter_sha256: str | None) -> Acceptance | None:
        """Return why `finding` does not fail the scan, or None if it does."""
        if expected := AcceptedFinding.from_finding(finding, adapter_sha256):
            for entry in self.accepted_findings:
                if entry.copy_with(reason="") == expected:
                    return Acceptance(section="accepted_findings", reason=entry.reason)
        for behaviour in self.declared_behaviours:
            if behaviour.matches_finding(finding):
                return Acceptance(section="declared_behaviours", reason=behaviour.reason)
        if SEVERITIES.index(finding.severity) < SEVERITIES.index(self.fail_on):
            return Acceptance(section="fail_on", reason=f"Its severity, {finding.severity}, is below {self.fail_on}.")
        return None

    def group_unprobed(self, paths: Sequence[str], adapter_sha256: str | None) -> dict[Acceptance | None, list[str]]:
        """Return the module `paths` by their acceptance, which is None for those that no entry accepts."""
        groups: dict[Acceptance | None, list[str]] = {}
        for path in paths:
            entry = next(
                (entry for entry in self.accepted_unprobed if entry.matches_module(path, adapter_sha256)), None
            )
            acceptance = Acceptance(section="accepted_unprobed", reason=entry.reason) if entry else None
            groups.setdefault(acceptance, []).append(path)
        return groups

    def _resolve_path(self, text: str) -> Path:
        directory = self._path.parent if self._path else Path()
        return (directory / Path(text).expanduser()).resolve()


def read_policy(path: str | Path | None) -> Policy:
    """Return the policy in the TOML file `path`, or the default for None. No file is ever read implicitly."""
    if path is None:
        return Policy()
    policy = Policy.parse(read_toml(path, "policy"), str(path))
    policy._path = Path(path).expanduser().resolve()
    return policy


def _is_path(text: str) -> bool:
    return text.startswith((".", "~")) or Path(text).is_absolute()
