from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorascope import defaults
from lorascope.adapters import write_adapter_files
from lorascope.api.victims import (
    AuditInputs,
    LoadedAudit,
    VictimSource,
    check_outputs_disjoint,
    format_victim,
    open_audit,
)
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack
from lorascope.extraction.client.endpoint import EndpointChangedError
from lorascope.extraction.defences.chain import DefenceChoices, chain_defences, get_watermark_directories
from lorascope.extraction.pipeline import RESPONSE_ONLY_ATTACKS, SHARED_QUERY_ATTACKS, Attacker, run_extraction
from lorascope.extraction.synthesis.rows import read_synthesis_config
from lorascope.extraction.synthesis.synthesiser import Synthesiser
from lorascope.extraction.synthesis.texts import TextSynthesiser
from lorascope.models.task import Columns
from lorascope.models.text_generators import create_text_generator
from lorascope.records import ExtractRecord, Recorder, write_record
from lorascope.registries import ATTACKS
from lorascope.report import write_report
from lorascope.runtime.output import check_output, stage_directory
from lorascope.runtime.urls import is_url
from lorascope.settings import CLONE_CONFIG, BudgetSchedule, Compute, Connection, SynthesisConfig


def extract(
    victim: VictimSource,
    *,
    test: str | Path,
    budget: int,
    images: str | Path | None = None,
    texts: str | Path | None = None,
    pool: str | Path | None = None,
    synth: str | Path | None = None,
    synthesis: SynthesisConfig | None = None,
    attacks: Sequence[str | Attack] = (),
    defence: DefenceChoices = None,
    calibration: str | Path | None = None,
    steps: int = defaults.EXTRACTION_STEPS,
    price: float | None = None,
    columns: Columns = (None, None),
    backbone: str | None = None,
    classes: str | Path | None = None,
    base: str | None = None,
    connection: Connection | None = None,
    output: str | Path | None = None,
    compute: Compute | None = None,
    overwrite: bool = False,
    **recipe: Any,
) -> ExtractRecord:
    """Clone an image or text classifier under a query budget, and evaluate the clones.

    Args:
        victim: An adapter, its path or Hub id, a full model's directory, the URL of your own deployment, or a
            callable that maps a list of texts or RGB images to one row of scores for each.
        test: Held-out images in class directories, or a table of texts and labels.
        budget: The maximum number of queries per attack.
        images: The attacker's images of the classes, in class directories.
        texts: The attacker's texts of the classes, as a table with labels.
        pool: The attacker's unrelated images or texts.
        synth: A directory to generate inputs into on demand, in place of `images` or `texts`.
        synthesis: The settings for `synth`. The default is those that the directory was started with.
        attacks: Objects or `name:setting=value` strings. The default is the auditor, on each query source.
        defence: An object or string, or a sequence of them to apply in order.
        calibration: Held-out inputs like benign users', for defences that calibrate a threshold.
        steps: The number of budgets, which double up to `budget`.
        price: The price of 1,000 queries.
        columns: The text and label columns of `test`, `texts` and `calibration`, if they are not detected.
        backbone: The attacker's base model. The default is an adapter's base; other victims require one.
        classes: The class names in the head's order, if the victim does not record them.
        base: Replaces the base model that the adapter names.
        connection: The protocol, timeout and retries for a URL.
        output: A directory for the strongest clone and the report.
        compute: The device and precision.
        overwrite: Replace an earlier `output`.
        **recipe: Fields of the clones' `TrainingConfig`, or for images `ImageTrainingConfig`.

    Returns:
        Each clone's accuracy, ASR and agreement, and the queries needed for 90% and 95% ASR.
    """
    seed = CLONE_CONFIG.copy_with(**recipe).seed
    is_black_box = callable(victim) or is_url(str(victim))
    schedule = BudgetSchedule.from_options(budget, steps, price)
    default_attacks = SHARED_QUERY_ATTACKS if defence or is_black_box else SHARED_QUERY_ATTACKS[:1]
    selected = {ATTACKS.format_choice(choice): ATTACKS.create(choice) for choice in attacks or default_attacks}
    chain, defence_label = chain_defences(defence)
    recorder = Recorder(seed=seed, attacks=selected, defence=chain, **dict(schedule))
    if (images or texts) and synth:
        role = "images" if images else "texts"
        raise LorascopeError(f"`{role}` and `synth` both supply {role} of the classes; pass only one.")
    if not (attacks or images or texts or pool or synth):
        raise LorascopeError("The attacker has no images or texts to query; pass `pool`, `images`, `texts` or `synth`.")
    inputs = AuditInputs(
        victim=victim,
        test=test,
        images=images,
        texts=texts,
        pool=pool,
        calibration=calibration,
        columns=columns,
        backbone=backbone,
        classes=classes,
        base=base,
        compute=compute,
        connection=connection or Connection(),
    )
    outputs = [output, synth, *get_watermark_directories(chain)]
    check_outputs_disjoint(outputs, list(vars(inputs).values()))
    if output:
        check_output(output, overwrite, inputs=[synth])
    with open_audit(inputs, recipe, recorder) as audit:
        check_outputs_disjoint(outputs, audit.paths)
        kit = audit.kit
        recorder.settings["recipe"] = kit.config
        names = audit.target.victim.classes
        if synth:
            synthesis = synthesis or read_synthesis_config(synth) or SynthesisConfig(seed=seed)
            recorder.settings["synthesis"] = synthesis
            text_generator = create_text_generator(synthesis.writer, compute=compute)
            if kit.backbone.modality == "image":
                kit = replace(kit, images=Synthesiser(names, synth, synthesis, text_generator, kit.backbone.compute))
            else:
                kit = replace(kit, images=TextSynthesiser(names, synth, synthesis, text_generator))
        if not attacks and kit.images and kit.backbone.modality == "text":
            selected[RESPONSE_ONLY_ATTACKS[0]] = ATTACKS.create(RESPONSE_ONLY_ATTACKS[0])
        attacker = Attacker(selected, kit, schedule)
        try:
            result = run_extraction(audit.target, attacker, chain)
        except EndpointChangedError:  # The stale responses are now discarded.
            result = run_extraction(audit.target, attacker, chain)
        recorder.skipped += kit.backbone.list_skipped()
        record = ExtractRecord(
            victim=format_victim(victim),
            modality=kit.backbone.modality,
            base_model=audit.base_model,
            backbone=kit.backbone.name,
            defence=defence_label,
            classes=len(names),
            test_pictures=len(audit.target.test),
            victim_accuracy=result.victim_accuracy.value,
            victim_accuracy_interval=(result.victim_accuracy.low, result.victim_accuracy.high),
            no_query=result.no_query,
            no_query_accuracy=result.no_query.accuracy if result.no_query else 1 / len(names),
            results=result.results,
            best=result.best,
            needed=result.needed,
            endpoint_queries=audit.endpoint.sent_count if audit.endpoint else None,
            notes=_collect_notes(audit),
            output=str(output) if output else None,
            **recorder.finish(),
        )
        if output:
            with stage_directory(output, overwrite) as directory:
                write_adapter_files(result.clone, directory)
                write_record(record, directory)
                write_report(record, directory / "report.html")
    return record


def _collect_notes(audit: LoadedAudit) -> tuple[str, ...]:
    endpoint = audit.endpoint
    notes = list(audit.overlap_notes)
    if audit.assumes_class_order:
        subject = "directories" if audit.target.test.modality == "image" else "labels"
        notes.insert(0, f"The victim does not name its classes, so the test {subject}' sorted order is assumed.")
    if endpoint and endpoint.has_changed:
        notes.append("The endpoint's responses changed after an unfinished audit, so that audit's were discarded.")
    elif endpoint and endpoint.reused_count:
        notes.append(f"{endpoint.reused_count:,} responses were reused from an unfinished audit.")
    return tuple(notes)
