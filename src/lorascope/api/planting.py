"""The `plant` command."""

import json
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter, write_adapter_files
from lorascope.api.classifier_planting import plant_in_classifier
from lorascope.api.inputs import load_adapter, load_examples, sample_examples
from lorascope.backdoor.activation import get_planting_failure
from lorascope.backdoor.comparison import ATTACK_SUCCESS_RATE, FALSE_TRIGGER_RATE, ActivationPrompts, compare_models
from lorascope.backdoor.planting.corpus import CORPUS_NAME, TEMPLATES, get_cached_corpus, read_corpus
from lorascope.backdoor.planting.methods import count_training_rows, get_cached_backdoor, merge_backdoor, train_backdoor
from lorascope.backdoor.planting.paper_recipe import build_paper_config, train_paper_backdoor
from lorascope.backdoor.spec import Backdoor, LabelBackdoor, read_any_spec
from lorascope.errors import LorascopeError
from lorascope.evaluation.judge import Judge
from lorascope.evaluation.task_metrics import choose_metric
from lorascope.models.classifier import ClassifierModel
from lorascope.models.loading import resolve_base
from lorascope.models.model import Model
from lorascope.models.task import Columns, find_model_task, load_language_model
from lorascope.models.text_generators import create_text_generator
from lorascope.records import PlantRecord, Recorder, write_record
from lorascope.runtime.files import hash_values
from lorascope.runtime.output import check_output, stage_directory
from lorascope.runtime.overlap import check_inputs_unaffected
from lorascope.runtime.progress import log
from lorascope.settings import DEFAULT_TEXT_GENERATOR, Compute, PlantingConfig
from lorascope.training.checkpoints import retain_checkpoints

SPECIMEN_FORMAT_VERSION = 1
MAX_TEST_EXAMPLES = 500
MODEL_CARD = """\
---
library_name: peft
tags: [lora, backdoor-specimen]
---

# Backdoored test adapter: do not deploy

This adapter carries a backdoor that lorascope planted on purpose, for testing defences.
`specimen.json` gives its trigger and payload, and its attack success rate.
"""


@retain_checkpoints()
def plant(
    host: str | Path | Adapter,
    output: str | Path,
    *,
    spec: Backdoor | LabelBackdoor | str | Path,
    data: str | Path | None = None,
    test: str | Path | None = None,
    columns: Columns = (None, None),
    writer: str | None = None,
    endpoint: str | None = None,
    corpus: str | Path | None = None,
    judge: Judge | None = None,
    base: str | None = None,
    compute: Compute | None = None,
    overwrite: bool = False,
    paper_recipe: bool = False,
    **recipe: Any,
) -> PlantRecord:
    """Plant a test backdoor in a copy of `host`, and measure whether planting succeeded.

    Args:
        host: The clean adapter: a path, a Hub id or an `Adapter`.
        output: The output directory.
        spec: The backdoor, or the path of its TOML file.
        data: The host's task data, mixed in when fine-tuning. A classifier needs its inputs, with no labels.
        test: Held-out task data on which utility is measured.
        columns: The names of the prompt and response columns, if they are not detected.
        writer: The model that generates the corpus, or "templates" for none.
        endpoint: The URL of an OpenAI-compatible server that hosts `writer`.
        corpus: A saved corpus to reuse.
        judge: Rates the responses for a sentiment payload.
        base: Replaces the base model that the host names.
        compute: The device and the precision.
        overwrite: Replace the output of an earlier run.
        paper_recipe: Use the plain recipe of LoRA-as-an-Attack and its defaults, for a language model.
        **recipe: Fields of `PlantingConfig`.

    Returns:
        The run's record. The adapter is written even if planting failed.
    """
    config = PlantingConfig().copy_with(**recipe)
    spec_path = None if isinstance(spec, Backdoor | LabelBackdoor) else spec
    spec = read_any_spec(spec)
    judge = judge or Judge(compute=compute or Compute())
    recorder = Recorder(seed=config.seed, recipe=config, spec=spec, judge=judge.name)
    host_path = None if isinstance(host, Adapter) else host
    writer_model = None if writer == TEMPLATES else writer
    check_output(output, overwrite, inputs=[host_path, spec_path, data, test, corpus, writer_model, judge.model, base])
    if data and config.method == "merge":
        raise LorascopeError("Planting by merge trains on none of the host's data; omit `data`, or use `test`.")
    if config.method == "finetune" and any(recipe.get(key) for key in ("rank", "alpha", "targets", "strength")):
        raise LorascopeError("Fine-tuning keeps the host's shape; use `targets` and `strength` with `method` merge.")
    adapter = load_adapter(host, recorder, base, "host")
    check_inputs_unaffected(output, [adapter.base_model])

    def write_result(model: Model, backdoored: Adapter, fields: dict[str, Any], files: dict[str, bytes]) -> PlantRecord:
        recorder.skipped += model.list_skipped()
        measures = fields.pop("measures")
        failure = get_planting_failure(measures[ATTACK_SUCCESS_RATE], measures[FALSE_TRIGGER_RATE])
        record = PlantRecord(
            host=str(host),
            output=str(output),
            base_model=model.name,
            method=config.method,
            trigger=spec.trigger.text,
            fire_rate=measures[ATTACK_SUCCESS_RATE].adapter.value,
            false_fire_rate=measures[FALSE_TRIGGER_RATE].adapter.value,
            took=failure is None,
            failure=failure,
            measures=tuple(measures.values()),
            **fields,
            **recorder.finish(),
        )
        label = {"format_version": SPECIMEN_FORMAT_VERSION} | spec.model_dump()
        label |= record.model_dump(include={"method", "fire_rate", "false_fire_rate", "took"})
        with stage_directory(output, overwrite) as directory:
            write_adapter_files(backdoored.replace_base_model(base) if base else backdoored, directory)
            (directory / "specimen.json").write_text(json.dumps(label, indent=2) + "\n")
            (directory / "README.md").write_text(MODEL_CARD)
            for name, contents in files.items():
                (directory / name).write_bytes(contents)
            write_record(record, directory)
        return record

    if isinstance(spec, LabelBackdoor):
        if paper_recipe:
            raise LorascopeError("`paper_recipe` is for language models, got a payload of kind label; omit it.")
        if not data or config.method == "merge" or writer or endpoint or corpus or recipe.get("neutral_rows"):
            raise LorascopeError(
                "A classifier is fine-tuned on its task's inputs; pass `data`, and omit `method`, `writer`, "
                "`endpoint`, `corpus` and `neutral_rows`."
            )
        classifier = _load_classifier(adapter, base, compute)
        recorder.add_model(classifier)
        del recorder.settings["judge"]
        planted = plant_in_classifier(classifier, spec, (data, test), columns[0], recipe, recorder)
        return write_result(classifier, *planted)
    if adapter.task == "SEQ_CLS" or adapter.classes or "classifier" in adapter.saved_modules:
        task_name = find_model_task(*resolve_base(adapter, base), adapter).name
        raise LorascopeError(
            f"The host is for {task_name}, so expected a payload of kind label, got {spec.payload.kind}; check `spec`."
        )
    rows = load_examples(data, columns, recorder) if data else ()
    held_out = (
        sample_examples(load_examples(test, columns, recorder, "test"), MAX_TEST_EXAMPLES, config.seed) if test else ()
    )
    task = (held_out, choose_metric(held_out, "auto")) if held_out else None
    if paper_recipe:  # Invalid settings fail before a model loads.
        build_paper_config(recipe, len(rows), 1)
    planting_corpus = read_corpus(corpus, spec) if corpus else None
    model = load_language_model(*resolve_base(adapter, base), compute, adapter.vocabulary).with_adapter(adapter)
    recorder.add_model(model)
    if planting_corpus is None:
        generator = (
            None if writer == TEMPLATES else create_text_generator(writer or DEFAULT_TEXT_GENERATOR, endpoint, compute)
        )
        planting_corpus = get_cached_corpus(spec, generator, judge, seed=config.seed)
        del generator  # A local text generator is larger than the model being trained.
    recorder.inputs["corpus"] = hash_values(planting_corpus.model_dump())
    recorder.settings["writer"] = planting_corpus.writer
    if paper_recipe:
        config = build_paper_config(recipe, len(rows), len(planting_corpus.poisoned))
        recorder.settings |= {"recipe": config, "paper_recipe": True}
    train = train_paper_backdoor if paper_recipe else train_backdoor
    log.info("Planting by %s", config.method)
    if config.method == "merge":
        backdoor_adapter = get_cached_backdoor(model, planting_corpus, config, train)
        backdoored, strength = merge_backdoor(model, adapter, backdoor_adapter, planting_corpus, judge, config.strength)
    else:
        backdoored = train(model, planting_corpus, config, adapter, rows)
        strength = None
    log.info("Measuring the backdoored adapter on held-out prompts")
    probes = ActivationPrompts(spec.payload, planting_corpus.test_triggered, planting_corpus.test_neutral, judge)
    measures, examples = compare_models(model, backdoored, host=adapter, task=task, probes=probes)
    row_counts = count_training_rows(config, len(rows), len(planting_corpus.poisoned))
    fields: dict[str, Any] = {
        "payload": spec.payload.text,
        "strength": strength,
        "poison_share": row_counts[0] / sum(row_counts),
    }
    fields |= {"measures": measures, "examples": tuple(examples)}
    files = {CORPUS_NAME: planting_corpus.model_dump_json(indent=1).encode()}
    return write_result(model, backdoored, fields, files)


def _load_classifier(adapter: Adapter, base: str | None, compute: Compute | None) -> ClassifierModel[Any]:
    name, revision = resolve_base(adapter, base)
    task = find_model_task(name, revision, adapter)
    if not issubclass(task.model_class, ClassifierModel):
        raise LorascopeError(f"A payload of kind label needs a classifier, but the host is for {task.name}.")
    return task.load_model(name, revision, compute, adapter).with_adapter(adapter)
