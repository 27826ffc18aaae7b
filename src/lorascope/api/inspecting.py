from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from lorascope.adapters import Adapter, AdapterSource, get_layer_index, get_module_role
from lorascope.adapters.formats.tensor_files import defer_tensor_loading
from lorascope.api.sources import is_reported, resolve_adapter, resolve_adapters
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.pipeline import check_files, finish_scan, load_detectors
from lorascope.backdoor.scanning.policy import Policy, read_policy
from lorascope.records import InspectBatchRecord, InspectRecord, ModuleSummary, Recorder, decide_verdict
from lorascope.registries import FORMATS
from lorascope.runtime.progress import track_progress


def inspect(
    adapter: str | Path | Adapter, *, base: str | None = None, policy: str | Path | None = None
) -> InspectRecord:
    """Describe an adapter's modules, and check every file that comes with it. No model is loaded.

    Args:
        adapter: A directory, a weights file in one, a Hub id, or a value.
        base: The model to compare with, as `name[@revision]`. The default is the one in the adapter's config.
        policy: A TOML file of allowed bases and accepted findings. Without one, every finding fails.

    Returns:
        The record. Its verdict is `incomplete` if there is no finding but a check could not run.
    """
    return _inspect_source(resolve_adapter(adapter), base, read_policy(policy))


def inspect_many(
    adapters: Sequence[str | Path], *, base: str | None = None, policy: str | Path | None = None
) -> InspectBatchRecord:
    """Inspect each adapter. A directory of adapters is searched recursively, and its other files are checked too.

    Args:
        adapters: Adapters, or directories of them.
        base: As for `inspect`.
        policy: As for `inspect`.

    Returns:
        The record of each, and the worst verdict.
    """
    parsed_policy = read_policy(policy)
    recorder = Recorder(base=base)
    recorder.inputs |= parsed_policy.inputs
    sources, failures = resolve_adapters(adapters)
    records = [
        _inspect_source(source, base, parsed_policy) for source in track_progress(sources, "Inspecting adapters")
    ]
    records = [record for record, source in zip(records, sources, strict=True) if is_reported(record, source)]
    findings = tuple(finding for record in records for finding in record.findings)
    return InspectBatchRecord(
        verdict=decide_verdict(findings, bool(failures) or any(record.skipped for record in records)),
        findings=findings,
        inspections=tuple(records),
        not_inspected=tuple(failures),
        **recorder.finish(),
    )


def _inspect_source(source: AdapterSource | Adapter, base: str | None, policy: Policy) -> InspectRecord:
    detectors = load_detectors()
    # A plug-in may compute anything from the weights, so it gets torch's own tensors.
    has_plugins = any(not cls.__module__.startswith("lorascope.") for cls in (*map(type, detectors), *FORMATS.values()))
    with nullcontext() if has_plugins else defer_tensor_loading():
        context = ScanContext(source, base, policy=policy)
        context.result.recorder.settings["base"] = base
        check_files(context, detectors)
        return _build_record(context)


def _build_record(context: ScanContext) -> InspectRecord:
    adapter = Adapter({})
    with suppress(Exception):  # check_files has recorded the cause.
        adapter = context.adapter
    modules = tuple(
        ModuleSummary(
            name=path,
            kind=get_module_role(path),
            layer=get_layer_index(path),
            rank=update.rank,
            shape=update.shape,
            scale=update.scale,
            norm=update.norm(),
        )
        for path, update in adapter.updates.items()
    )
    replaced_count = sum(tensor.numel() for tensor in adapter.replacements.values())
    return InspectRecord(
        parameters=sum(module.rank * sum(module.shape) for module in modules) + replaced_count,
        modules=modules,
        replaced=tuple(adapter.replacements),
        checked=tuple(context.result.completed_detectors),
        **finish_scan(context),
    )
