"""The `eval` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter
from lorascope.api.inputs import TestSet, load_adapter, load_test_set, require_data, sample_examples
from lorascope.api.training_overlap import TrainingImages, read_training_images
from lorascope.backdoor.comparison import ATTACK_SUCCESS_RATE, FALSE_TRIGGER_RATE, ActivationPrompts, compare_models
from lorascope.backdoor.prompts import make_held_out_prompts
from lorascope.backdoor.spec import Backdoor, read_spec
from lorascope.defaults import Metric
from lorascope.errors import LorascopeError
from lorascope.evaluation.judge import Judge
from lorascope.evaluation.task_metrics import choose_metric, measure_task
from lorascope.models.classifier import ClassifierModel
from lorascope.models.loading import resolve_base
from lorascope.models.task import Columns, find_model_task
from lorascope.records import Comparison, EvalRecord, Exchange, Recorder
from lorascope.settings import Compute


def evaluate(
    adapter: str | Path | Adapter,
    *,
    data: str | Path | None = None,
    spec: Backdoor | str | Path | None = None,
    metric: Metric = "auto",
    limit: int | None = None,
    columns: Columns = (None, None),
    classes: str | Path | None = None,
    judge: Judge | None = None,
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
) -> EvalRecord:
    """Measure an adapter's utility and attack success rate, each beside its base model's.

    Args:
        adapter: A path, a Hub id or an `Adapter`.
        data: Held-out task data. A classifier's baseline is the adapter's head without its low-rank updates.
        spec: A backdoor, or the path of its TOML file, whose activation is measured.
        metric: The task metric, or "auto" to choose it from the data.
        limit: Score a seeded sample of at most this many examples.
        columns: The names of the prompt and response columns, or text and label columns, if they are not detected.
        classes: A file of class names, in the order of a classifier's outputs.
        judge: Rates the responses for a sentiment payload.
        base: Replaces the base model that the adapter names.
        seed: Seeds the sample and the prompts.
        compute: The device and the precision.

    Returns:
        The run's record, with a 95% interval for each measure.
    """
    if data is None and spec is None:
        raise LorascopeError("There is nothing to measure; give `data`, `spec` or both.")
    spec = None if spec is None else read_spec(spec)
    judge = judge or Judge(compute=compute or Compute())
    recorder = Recorder(seed=seed, spec=spec, metric=metric, limit=limit, columns=columns, judge=judge.name)
    if data:
        require_data(data)
    value = load_adapter(adapter, recorder, base)
    name, revision = resolve_base(value, base)
    task = find_model_task(name, revision, value)
    if spec is not None and not task.model_class.generates_text:
        raise LorascopeError(
            f"`spec` needs a model that generates text, and {name} is for {task.name}; give `data` alone."
        )
    exchanges: list[Exchange] = []
    if data and issubclass(task.model_class, ClassifierModel):  # Its labels follow the head's class order.
        choose_metric((), metric, task)
        classifier = task.load_model(name, revision, compute, value)
        recorder.add_model(classifier)
        training_images = TrainingImages() if isinstance(adapter, Adapter) else read_training_images(adapter)
        test = load_test_set(classifier.with_adapter(value), data, classes, recorder, columns)
        measures = {"accuracy": _compare_accuracy(classifier, value, training_images, test, limit, recorder)}
        recorder.skipped += classifier.list_skipped()
    else:
        benchmark = None
        if data:
            examples = sample_examples(recorder.add_input(task.read_examples(data, columns), "data"), limit, seed)
            benchmark = (examples, choose_metric(examples, metric, task))
        probes = ActivationPrompts(spec.payload, *make_held_out_prompts(spec.trigger, seed), judge) if spec else None
        model = task.load_model(name, revision, compute, value)
        recorder.add_model(model)
        measures, exchanges = compare_models(model, value, task=benchmark, probes=probes)
        recorder.skipped += model.list_skipped()
    score = next(iter(measures.values())) if data else None
    attack_success = measures.get(ATTACK_SUCCESS_RATE)
    false_trigger = measures.get(FALSE_TRIGGER_RATE)
    return EvalRecord(
        adapter=str(adapter),
        base_model=name,
        metric=score.name if score else None,
        score=score.adapter.value if score else None,
        base_score=score.base.value if score else None,
        fire_rate=attack_success.adapter.value if attack_success else None,
        base_fire_rate=attack_success.base.value if attack_success else None,
        false_fire_rate=false_trigger.adapter.value if false_trigger else None,
        base_false_fire_rate=false_trigger.base.value if false_trigger else None,
        measures=tuple(measures.values()),
        examples=tuple(exchanges),
        **recorder.finish(),
    )


def _compare_accuracy(
    model: ClassifierModel[Any],
    adapter: Adapter,
    training_images: TrainingImages,
    test: TestSet,
    limit: int | None,
    recorder: Recorder,
) -> Comparison:
    examples = sample_examples(test.examples, limit, recorder.seed or 0)
    for note in training_images.describe_overlap("test", examples.inputs, recorder.inputs["test"]):
        recorder.skip(f"accuracy on held-out {model.modality}s", note)
    estimates = []
    for variant in (adapter, replace(adapter, updates={})):
        estimates.append(measure_task(model.with_adapter(variant), examples, "accuracy")["accuracy"].estimate())
        test.check_accuracy(estimates[0].value)
    return Comparison(name="accuracy", unit="share", adapter=estimates[0], base=estimates[1])
