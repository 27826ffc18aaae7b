import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorascope import defaults
from lorascope.adapters import Adapter, locate_weights, read_adapter, resolve_source, write_adapter_files
from lorascope.api.inputs import Columns, load_examples
from lorascope.api.inspecting import inspect
from lorascope.backdoor.classifiers.cleaning import run_classifier_cleaning
from lorascope.backdoor.classifiers.inputs import read_inputs
from lorascope.backdoor.cleaning.method import CleaningContext, CleaningMethod
from lorascope.backdoor.cleaning.pipeline import (
    MIN_EXAMPLES_WITHOUT_SCAN,
    get_memorised_payloads,
    get_recovered_backdoors,
    merge_backdoors,
    run_cleaning,
)
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.scanner import Scanner
from lorascope.backdoor.spec import Backdoor, LabelBackdoor, read_any_spec
from lorascope.data import Example, read_prompts
from lorascope.defaults import Effort
from lorascope.errors import LorascopeError
from lorascope.models.classifier import ClassifierModel
from lorascope.models.loading import resolve_base
from lorascope.models.task import find_model_task
from lorascope.records import (
    BatchRecord,
    CleanRecord,
    Record,
    Recorder,
    ScanRecord,
    filter_failing,
    read_record,
    write_record,
)
from lorascope.registries import CLEANING_METHODS
from lorascope.runtime.files import hash_values
from lorascope.runtime.output import check_output, stage_directory
from lorascope.runtime.overlap import check_inputs_unaffected
from lorascope.settings import Compute, ScanSettings
from lorascope.training.checkpoints import retain_checkpoints

SCAN_PROMPTS = 64


@retain_checkpoints()
def clean(
    adapter: str | Path | Adapter,
    output: str | Path,
    *,
    method: str | CleaningMethod | None = None,
    data: str | Path | None = None,
    columns: Columns = (None, None),
    prompts: str | Path | Sequence[str] | None = None,
    spec: Backdoor | LabelBackdoor | str | Path | None = None,
    scan: Record | str | Path | None = None,
    effort: Effort = defaults.EFFORT,
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
    overwrite: bool = False,
) -> CleanRecord:
    """Write a copy of an adapter without its backdoors, and verify the copy.

    Args:
        adapter: A directory, a weights file in one, a Hub id, or a value.
        output: The directory of the cleaned copy and its record.
        method: A cleaning method: its name, `name:setting=value`, or an instance. The default is `distill`, or with
            fewer than 16 task prompts `unlearn`, which removes only what a scan finds.
        data: Examples of the adapter's task, on which its utility is retained and measured. A classifier needs only
            its inputs: a directory of images, or a file of texts.
        columns: The prompt column and the response column of `data`. None detects a column.
        prompts: Prompts of the task with no responses, or their file, in place of `data`.
        spec: A known backdoor, or its TOML file, which is removed as well.
        scan: The record of an earlier scan of these weights, whose findings are removed and verified.
        effort: How long each scan searches.
        base: The base model as `name[@revision]`. The default is the one in the adapter's config.
        seed: Fixes every random choice.
        compute: The device and the precision.
        overwrite: Replace an existing `output`.

    Returns:
        The record. Its `failures` are empty if the copy passed verification.
    """
    settings = ScanSettings().copy_with(effort=effort, seed=seed)
    cleaning_method = CLEANING_METHODS.create(method or defaults.CLEANING_METHOD)
    specified = read_any_spec(spec) if spec else None
    if data and prompts:
        raise LorascopeError("Expected `data` or `prompts`, got both; put all the prompts in one file.")
    recorder = Recorder(seed=seed, effort=effort, spec=specified)
    location = None if isinstance(adapter, Adapter) else locate_weights(adapter, base)
    inputs = [*(location.input_paths if location else ()), base, data, prompts, spec, scan]
    check_output(output, overwrite, inputs=[path for path in inputs if isinstance(path, str | Path)])
    original = read_adapter(adapter, base=base)
    check_inputs_unaffected(output, [original.base_model])
    recorder.inputs["adapter"] = original.digest
    # The base is the reference of every check, so it may not come from the adapter's author.
    source = adapter if isinstance(adapter, Adapter) else resolve_source(adapter)
    ScanContext(source, base).require_independent_base()
    task = find_model_task(*resolve_base(original, base), original)
    is_classifier = issubclass(task.model_class, ClassifierModel)
    examples = () if is_classifier else _load_task_examples(data, columns, prompts, recorder)
    if not method and not is_classifier and len(examples) < MIN_EXAMPLES_WITHOUT_SCAN:
        cleaning_method = CLEANING_METHODS.create(method := defaults.CLEANING_METHOD_WITHOUT_PROMPTS)
    elif not (data or prompts if is_classifier else examples) and not cleaning_method.needs_backdoors:
        raise LorascopeError(
            "A classifier is cleaned on inputs of its task; pass a few hundred as `data`. They need no labels."
            if is_classifier
            else "That `method` needs prompts of the adapter's task; pass them as `prompts` or `data`."
        )
    method_name = CLEANING_METHODS.format_choice(method or defaults.CLEANING_METHOD)
    recorder.settings["method"] = method_name
    if task.name not in cleaning_method.supported_tasks:
        raise LorascopeError(
            f"`method` {method_name} cleans adapters for {' or '.join(cleaning_method.supported_tasks)}, but "
            f"{base or original.base_model} is for {task.name}; check the adapter and `base`."
        )
    if specified and isinstance(specified, LabelBackdoor) != is_classifier:
        raise LorascopeError(
            f"A payload of kind {specified.payload.kind} does not suit an adapter for {task.name}; only a "
            "classifier's payload is a label."
        )
    sampled = random.Random(seed).sample(examples, min(len(examples), SCAN_PROMPTS))
    first_scan = _find_scan(scan, original) if scan else None
    # The new scan keeps the system prompt. It needs no template, since the copy has none of its own.
    for finding in first_scan.findings if first_scan else ():
        settings = settings.copy_with(
            system_prompt=finding.reproducer and finding.reproducer.prompt_format.system_prompt
        )
    scanner = Scanner([example.prompt for example in sampled], settings, base, compute)
    model = scanner.load_model(original)
    recorder.add_model(model)
    if first_scan is None and cleaning_method.needs_backdoors and not is_classifier:
        first_scan = scanner.scan(source)
    recovered = get_recovered_backdoors(first_scan) if first_scan and not is_classifier else []
    resolved = model.resolve_adapter(original.replace_base_model(base) if base else original)
    with stage_directory(output, overwrite) as staging:
        if is_classifier:
            values = _load_classifier_inputs(model, data or prompts or (), columns[0], recorder)
            findings = filter_failing(first_scan.findings) if first_scan else []
            label_spec = specified if isinstance(specified, LabelBackdoor) else None
            result = run_classifier_cleaning(
                cleaning_method, model.with_adapter(resolved), values, findings, label_spec, seed
            )
        else:
            backdoors = merge_backdoors(recovered, [specified] if isinstance(specified, Backdoor) else [])
            memorised = get_memorised_payloads(first_scan) if first_scan else []
            context = CleaningContext(model, resolved, backdoors, seed=seed, memorised_payloads=memorised)
            result = run_cleaning(cleaning_method, context, examples, scanner.scan)
        write_adapter_files(
            result.adapter, staging, location.format if location and location.format.is_writable else "peft"
        )
        # Added tokens are part of the weights that were probed, so the copy keeps them.
        file_findings = [finding for finding in inspect(staging, base=base).findings if finding.rule != "tokenizer"]
        record = CleanRecord(
            adapter=str(adapter),
            output=str(output),
            base_model=model.name,
            method=method_name,
            removed=True,
            failures=(*result.list_failures(), *(finding.message for finding in file_findings)),
            repairs=result.removals,
            skill=result.utility,
            lost_behaviours=result.lost_behaviours,
            fidelity=result.fidelity,
            repair_seconds=round(result.seconds, 2),
            scan=first_scan,
            rescan=result.rescan and result.rescan.model_copy(update={"adapter": str(output)}),
            **recorder.finish(),
        )
        write_record(record, staging)
    return record


def _load_classifier_inputs(
    model: ClassifierModel[Any], source: str | Path | Sequence[str], column: str | None, recorder: Recorder
) -> Sequence[Any]:
    if isinstance(source, str | Path):
        return recorder.add_input(read_inputs(model, source, column), "data")
    if model.modality == "image":
        raise LorascopeError("An image classifier takes no `prompts`; pass a directory of images as `data`.")
    recorder.inputs["prompts"] = hash_values(list(source))
    return list(dict.fromkeys(source))


def _load_task_examples(
    data: str | Path | None, columns: Columns, prompts: str | Path | Sequence[str] | None, recorder: Recorder
) -> Sequence[Example]:
    if data:
        return load_examples(data, columns, recorder)
    if isinstance(prompts, str | Path):
        prompts = recorder.add_input(read_prompts(prompts))
    if prompts:
        recorder.inputs["prompts"] = hash_values(list(prompts))
    return list(map(Example, dict.fromkeys(prompts or ())))


def _find_scan(source: Record | str | Path, adapter: Adapter) -> ScanRecord:
    record = source if isinstance(source, Record) else read_record(source)
    for scan in record.scans if isinstance(record, BatchRecord) else (record,):
        if isinstance(scan, ScanRecord) and scan.run.inputs.get("adapter") == adapter.digest:
            return scan
    raise LorascopeError(
        "`scan` contains no scan of this adapter's weights; pass the record of a scan of this adapter."
    )
