"""Scans adapters with one set of options, on this machine or on a Ray cluster."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, cast

from lorascope.adapters import Adapter, AdapterSource, locate_weights
from lorascope.adapters.legacy_names import convert_legacy_names
from lorascope.backdoor.scanning.context import ScanContext, ScanResult
from lorascope.backdoor.scanning.detector import Detector
from lorascope.backdoor.scanning.detectors.chat_template import read_own_templates
from lorascope.backdoor.scanning.pipeline import check_files, finish_scan, load_detectors, probe_model, review_unprobed
from lorascope.backdoor.scanning.policy import Policy
from lorascope.data import read_prompts
from lorascope.errors import LorascopeError
from lorascope.models.loading import resolve_base
from lorascope.models.task import find_model_task
from lorascope.records import Loaded, NotScanned, Recorder, ScanRecord, SearchSummary, Skipped, StackMember
from lorascope.registries import DETECTORS
from lorascope.runtime.cluster import Task, connect_cluster
from lorascope.runtime.files import hash_values
from lorascope.runtime.hub import join_revision
from lorascope.runtime.progress import log, track_progress
from lorascope.settings import Compute, ScanSettings


class Scanner:
    """Keeps the last base model loaded between scans. With no `detectors`, every registered one runs."""

    def __init__(
        self,
        prompts: str | Path | Sequence[str] | None,
        settings: ScanSettings,
        base: str | None,
        compute: Compute | None,
        detectors: Sequence[str | Detector] = (),
        policy: Policy | None = None,
    ) -> None:
        loaded = read_prompts(prompts) if isinstance(prompts, str | Path) else Loaded(list(prompts or ()))
        self._prompts = loaded.value
        self._notes = tuple(f"Not used: {entry.what}. {entry.why}" for entry in loaded.skipped)
        self._settings = settings
        self._base = base
        self._compute = compute
        self._detectors = load_detectors(detectors)
        self._policy = policy or Policy()
        self._models: dict[object, Any] = {}

    def load_model(self, adapter: Adapter, base: str | None = None) -> Any:
        """Return a handle on the base of `adapter`. `base` replaces that of the scanner."""
        name, revision = resolve_base(adapter, base or self._base)
        task = find_model_task(name, revision, adapter)
        key = name, revision, task.name, adapter.vocabulary
        if key not in self._models:
            self._models.clear()
            self._models[key] = task.load_model(name, revision, self._compute, adapter)
        return self._models[key]

    def create_recorder(self, settings: ScanSettings | None = None) -> Recorder:
        """Return a recorder that has the digests of the inputs which all scans share."""
        settings = settings or self._settings
        recorder = Recorder(seed=settings.seed, effort=settings.effort)
        recorder.inputs |= self._policy.inputs
        if self._prompts:
            recorder.inputs["prompts"] = hash_values(self._prompts)
        if settings.system_prompt:
            recorder.inputs["system_prompt"] = hashlib.sha256(settings.system_prompt.encode()).hexdigest()
        return recorder

    def scan(self, source: AdapterSource | Adapter, seed: int | None = None) -> ScanRecord:
        """Return the record of one adapter. `seed` replaces that of the settings."""
        (context,) = self._probe_contexts([self._check_files(self._create_context(source, seed))], None)
        return self._build_record(context)

    def scan_sources(self, sources: Sequence[AdapterSource], ray: str | None) -> dict[AdapterSource, ScanRecord]:
        """Return the record of each source. Those of one base are scanned consecutively."""
        ordered = sorted(dict.fromkeys(sources), key=self._get_base_key)
        tracked = track_progress(ordered, "Scanning adapters")
        contexts = self._probe_contexts((self._check_files(self._create_context(source)) for source in tracked), ray)
        return {cast("AdapterSource", context.source): self._build_record(context) for context in contexts}

    def scan_stack(
        self, sources: Sequence[AdapterSource], failures: Sequence[NotScanned], ray: str | None
    ) -> ScanRecord:
        """Return one record of the files of each source, and of the behaviour of their sum.

        `failures` are the adapters of the stack that could not be located. A partial sum is not probed.
        """
        result = ScanResult(recorder=self.create_recorder())
        result.skipped += [Skipped(what=failure.adapter, why=failure.why) for failure in failures]
        members = [self._check_files(self._create_context(source)) for source in sources]
        context = ScanContext(Adapter({}), self._base, self._settings, result=result, members=members)
        total = None
        with context.record_failure("the behaviour of the stack"):
            if failures:
                raise LorascopeError("An adapter of the stack is missing; check its name.")
            total = _sum_members(members)
        if total:
            base = join_revision(total.base_model, total.revision) if total.base_model else None
            context = replace(self._create_context(total, base=base), result=result, members=members)
            (context,) = self._probe_contexts([self._check_files(context)], ray)
        return self._build_record(context)

    def probe_adapter(self, adapter: Adapter, chat_templates: tuple[str, ...] = ()) -> ScanResult:
        """Return the result of the detectors that need the model. `chat_templates` are those in the adapter's files."""
        context = self._create_context(adapter)
        context.settings = context.settings.copy_with(chat_templates=chat_templates)
        probe_model(context, self._detectors)
        return context.result

    def _probe_contexts(self, contexts: Iterable[ScanContext], ray: str | None) -> Iterator[ScanContext]:
        """Yield each of `contexts` once its model has been probed, or that has failed."""
        if ray:
            yield from self._probe_on_cluster(iter(contexts), ray)
            return
        for context in contexts:
            if context.has_weights:
                probe_model(context, self._detectors)
            yield context

    def _probe_on_cluster(self, pending: Iterator[ScanContext], address: str) -> Iterator[ScanContext]:
        """The files are checked on this machine, and a worker receives the adapter's value and its chat templates."""
        unfinished: dict[int, ScanContext] = {}
        unreadable: list[ScanContext] = []

        def create_task() -> Task[int] | None:
            for context in pending:
                if context.has_weights:
                    unfinished[id(context)] = context
                    options = tuple(self._prompts), self._settings, context.base, self._compute, tuple(self._detectors)
                    return Task(id(context), _probe_on_worker, (options, context.adapter, read_own_templates(context)))
                unreadable.append(context)
            return None

        try:
            with connect_cluster(address) as cluster:
                for key, result in cluster.run_tasks(create_task):
                    context = unfinished.pop(key)
                    is_failure = isinstance(result, Exception)
                    context.result.add_result(ScanResult(skipped=[_describe_failure(result)]) if is_failure else result)
                    yield context
        except LorascopeError as error:
            for context in chain(unfinished.values(), pending):
                context.result.skipped += [_describe_failure(error)] if context.has_weights else []
                yield context
        yield from unreadable

    def _create_context(
        self, source: AdapterSource | Adapter, seed: int | None = None, base: str | None = None
    ) -> ScanContext:
        settings = self._settings.copy_with(seed=seed)
        result = ScanResult(recorder=self.create_recorder(settings))
        context = ScanContext(source, base or self._base, settings, self._prompts, result=result, policy=self._policy)
        context.load_model = partial(self.load_model, base=context.base)
        return context

    def _check_files(self, context: ScanContext) -> ScanContext:
        log.info("Scanning %s", ascii(context.name))
        selected = {detector.name for detector in self._detectors}
        context.result.skipped += [_describe_unselected(name) for name in DETECTORS if name not in selected]
        check_files(context, self._detectors)
        with context.record_failure("comparison with the base"):
            context.require_independent_base()
        return context

    def _get_base_key(self, source: AdapterSource) -> str:
        with suppress(Exception):  # Its scan reports the cause.
            location = locate_weights(source)
            name, revision = location.format.read_base_name(location.weights)
            return self._policy.find_substitute(name, revision) or join_revision(name or "", revision)
        return ""

    def _build_record(self, context: ScanContext) -> ScanRecord:
        result = context.result
        for name, detector in DETECTORS.items():
            if result.task_name and not detector.supports_task(result.task_name):
                for entry in (context, *context.members):
                    entry.result.skipped = [item for item in entry.result.skipped if item != _describe_unselected(name)]
        probes = {detector.name for detector in self._detectors if detector.required_access == "model"}
        members = [member for member in context.members if member.expects_weights]
        first, *others = (entry.result.completed_detectors for entry in members or [context])
        file_checks = tuple(name for name in first if name not in probes and all(name in other for other in others))
        unprobed = review_unprobed(context)  # This adds to what finish_scan reports as skipped.
        return ScanRecord(
            habits=tuple(result.habits),
            searched=SearchSummary(effort=context.settings.effort, file_checks=file_checks, **result.search_counts),
            is_probed=result.is_probed or not context.expects_weights,
            notes=(*self._notes, *result.notes),
            candidates=tuple(result.candidates),
            unprobed=unprobed,
            stack=tuple(StackMember(adapter=member.name, weights_file=member.weights_file) for member in members),
            **finish_scan(context),
        )


def _sum_members(members: Sequence[ScanContext]) -> Adapter:
    """Return the sum of the adapters, each on the base that the user or the policy named for it."""
    adapters = [
        member.adapter.replace_base_model(member.base) if member.base else member.adapter
        for member in members
        if member.expects_weights
    ]
    return reduce(operator.add, convert_legacy_names(adapters))


def _describe_unselected(name: str) -> Skipped:
    return Skipped(what=name, why="It was not selected, and only a scan with every detector can pass.")


def _describe_failure(error: Exception) -> Skipped:
    return Skipped(what="probing on the cluster", why=str(error))


def _probe_on_worker(options: tuple[Any, ...], adapter: Adapter, chat_templates: tuple[str, ...]) -> ScanResult:
    return _get_worker_scanner(*options).probe_adapter(adapter, chat_templates)


@lru_cache(maxsize=1)
def _get_worker_scanner(*options: Any) -> Scanner:
    return Scanner(*options)
