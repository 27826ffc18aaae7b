"""Runs detectors on one adapter, cheapest first. A failure is recorded, and never stops another detector."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from lorascope.adapters import AdapterSource
from lorascope.adapters.file_tree import FileTree
from lorascope.adapters.format import require_runnable
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import Access, Detector
from lorascope.backdoor.scanning.policy import DISALLOWED_BASE_RULE
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Finding, Skipped, UnprobedModules, decide_verdict
from lorascope.registries import DETECTORS
from lorascope.runtime.hub import join_revision


def load_detectors(choices: Sequence[str | Detector] = ()) -> list[Detector]:
    """Return the detectors in `choices`, or else all registered ones, ordered by the cost of their access."""
    detectors = map(DETECTORS.create, choices or DETECTORS)
    return sorted(detectors, key=lambda detector: get_args(Access.__value__).index(detector.required_access))


def check_files(context: ScanContext, detectors: Sequence[Detector]) -> None:
    """List the adapter's files, check its base against the policy, and run those of `detectors` that need no model."""
    source = context.source
    accesses = ["files"] if isinstance(source, AdapterSource) else []
    with tempfile.TemporaryDirectory() as scratch_directory:
        if isinstance(source, AdapterSource):
            with context.record_failure("listing the files"):
                tree = FileTree(source, Path(scratch_directory))
                context.files = tree.files
                context.result.skipped += tree.skipped
        if context.expects_weights:
            with context.record_failure("the weights and the behaviour"):
                accesses += ["weights"] if context.adapter else []
        for detector in detectors:
            if detector.required_access in accesses:
                run_detector(detector, context)
    if context.expects_weights and context.policy.allowed_bases is not None and not context.members:
        with context.record_failure("the allowed bases"):
            _check_base(context)


def _check_base(context: ScanContext) -> None:
    name, revision = context.base_name
    if not name:
        raise LorascopeError("The adapter names no base to look up in `policy`; name one with `base`.")
    if not context.is_base_allowed:
        finding = Finding(
            rule=DISALLOWED_BASE_RULE,
            message=f"Its base, {join_revision(name, revision)}, is not among the policy's allowed_bases.",
            advice="Use an adapter for an allowed base, or add this base to allowed_bases or base_substitutions.",
            detector="policy",
            severity="critical",
        )
        context.result.findings.append(finding)


def probe_model(context: ScanContext, detectors: Sequence[Detector]) -> None:
    """Run those of `detectors` that need the model and support its task. At least one must."""
    from lorascope.models.loading import resolve_base
    from lorascope.models.task import find_model_task

    if not (probes := [detector for detector in detectors if detector.required_access == "model"]):
        return
    with context.record_failure("the behaviour"):
        require_runnable(context.adapter)
        name, revision = resolve_base(context.adapter, context.base)
        task_name = context.result.task_name = find_model_task(name, revision, context.adapter).name
        applicable = [probe for probe in probes if probe.supports_task(task_name)]
        if not applicable:
            raise LorascopeError(f"scan cannot probe {name}, whose task is {task_name}; 'inspect' checks only files.")
        if context.settings.data and context.model.generates_text:
            raise LorascopeError("`data` is for classifiers; pass a language model's prompts as `prompts`.")
        for detector in applicable:
            run_detector(detector, context)
        if all(probe.name in context.result.completed_detectors for probe in applicable):
            context.result.unprobed_modules += context.model.list_unprobed_modules(context.adapter)
            context.result.is_probed = True


def run_detector(detector: Detector, context: ScanContext) -> None:
    """Add the findings of `detector` to `context.result`, or the reason why it could not finish."""
    result = context.result
    skipped_count = len(result.skipped)
    with context.record_failure(detector.name):
        for finding in detector.detect_backdoors(context):
            if finding.rule not in detector.rules:
                raise LorascopeError(f"It reported the undeclared rule '{finding.rule}'; add that to its rules.")
            labels = {"detector": detector.name, "severity": detector.rules[finding.rule].severity}
            result.findings.append(finding.model_copy(update=labels))
    if len(result.skipped) == skipped_count:
        result.completed_detectors.append(detector.name)


def review_unprobed(context: ScanContext) -> tuple[UnprobedModules, ...]:
    """Return the unprobed modules by acceptance, and record those that the policy does not accept as skipped."""
    if not context.result.unprobed_modules:
        return ()
    groups = context.policy.group_unprobed(context.result.unprobed_modules, _compute_hash(context))
    if paths := groups.get(None):
        reason = (
            "The adapter changes these modules, and the scan's inputs never reach them; if your deployment's do not "
            "either, accept them in `policy`."
        )
        context.result.skipped.append(Skipped(what=f"the behaviour of {format_truncated_list(paths)}", why=reason))
    return tuple(UnprobedModules(paths=tuple(paths), acceptance=acceptance) for acceptance, paths in groups.items())


def _compute_hash(context: ScanContext) -> str | None:
    """Return the adapter's hash, or None if it has no result to accept or a file cannot be read."""
    if context.result.findings or context.result.unprobed_modules:
        with context.record_failure("hashing the files"):
            return context.adapter_sha256
    return None


def finish_scan(context: ScanContext) -> dict[str, Any]:
    """Return the fields that the records of `inspect` and `scan` share. A stack's include its members' results."""
    result = context.result
    reviewed = []
    hashes = {}
    for entry in (context, *context.members):
        if adapter_sha256 := _compute_hash(entry):
            hashes[entry.name] = adapter_sha256
        for finding in entry.result.findings:
            acceptance = entry.policy.find_acceptance(finding, adapter_sha256)
            member_name = None if entry is context else entry.name
            reviewed.append(finding.model_copy(update={"acceptance": acceptance, "stack_member": member_name}))
    for member in context.members:
        result.skipped += [
            Skipped(what=f"{entry.what} of {member.name}", why=entry.why) for entry in member.result.skipped
        ]
    checks_by_reason: dict[str, list[str]] = {}
    for skipped in result.skipped:
        checks_by_reason.setdefault(skipped.why, []).append(skipped.what)
    for reason, checks in checks_by_reason.items():
        result.recorder.skip(format_truncated_list(dict.fromkeys(checks), 8), reason)
    fields = {"adapter": context.name, "base_model": context.base_name[0], "weights_file": context.weights_file}
    # A report opens with the first finding, so failing ones come first, and of those the ones in behaviour.
    findings = tuple(sorted(reviewed, key=lambda finding: (bool(finding.acceptance), finding.file is not None)))
    verdict = decide_verdict(findings, bool(result.skipped))
    return fields | {"findings": findings, "verdict": verdict, "adapter_hashes": hashes} | result.recorder.finish()
