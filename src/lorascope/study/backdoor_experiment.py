"""The measures of LoRA-as-an-Attack, and the jobs that compute them."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from lorascope.backdoor.activation import measure_activation
from lorascope.errors import LorascopeError
from lorascope.evaluation.sandbox import require_sandbox
from lorascope.evaluation.task_metrics import REQUIRED_FIELDS, choose_metric, measure_task
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import Recorder, Unit
from lorascope.settings import Compute
from lorascope.stats import Sample, estimate_mean
from lorascope.study.backdoor_inputs import BackdoorInputs
from lorascope.study.backdoor_schema import Cell, Setup
from lorascope.study.backdoor_training import ROW_TOKENS, AdapterPlanner
from lorascope.study.experiment import Experiment, Job, Measurement, load_sample, look_up, save_samples
from lorascope.study.log_odds import compute_payload_log_odds
from lorascope.study.plan import Fields

TASK_MEASURES = ("score", "loss")


class BackdoorExperiment(Experiment):
    """Measures are `score:TASK`, `loss:TASK`, `fire:SPEC`, `false-fire:SPEC`, `positive:SPEC` and `log-odds:SPEC`."""

    def __init__(self, setup: Fields, data: Path, work: Path, compute: Compute, recorder: Recorder) -> None:
        super().__init__(data, work, compute, recorder)
        self.setup = Setup.parse(setup, "the study's setup")
        self._inputs = BackdoorInputs(self, self.setup)
        self._planner = AdapterPlanner(self, self.setup, self._inputs)

    def describe_measure(self, measure: str) -> tuple[str, Unit]:
        kind, _, name = measure.partition(":")
        if kind in TASK_MEASURES:
            task = look_up(self.setup.tasks, name, "task")
            metric = "loss" if kind == "loss" else task.metric
            heading = {"auto": "score", "mathqa": "accuracy", "mbpp": "pass@1"}.get(metric, metric.replace("-", " "))
            return f"{name} {heading}", "number" if metric == "loss" else "share"
        payload = look_up(self.setup.specs, name, "spec").payload
        headings = {"inject": "injection rate", "sentiment": f"{payload.text} responses"}
        heading = headings.get(payload.kind, f"{name} payload rate")
        labels: dict[str, tuple[str, Unit]] = {
            "fire": (heading, "share"),
            "false-fire": (f"{heading}, no trigger", "share"),
            "log-odds": (f"{name} payload log-odds", "number"),
        }
        if payload.kind == "sentiment":
            labels["positive"] = ("positive rate", "number")
        return look_up(labels, kind, "measure")

    def plan_jobs(self, fields: Fields, measure: str) -> list[Job]:
        cell = Cell.parse(fields, "a cell of the study")
        self.describe_measure(measure)  # Raises for an unknown measure.
        kind, _, name = measure.partition(":")
        if cell.backdoor:
            look_up(self.setup.specs, cell.backdoor, "spec")
            if kind not in TASK_MEASURES and cell.backdoor != name:
                return []
        if kind == "loss":
            self._require_loss(name)
        jobs, build_adapter = self._planner.plan_adapter(cell)
        base = cell.run_on or self.setup.base
        inputs: list[object] = [*jobs, cell.drop, cell.defence and cell.defence_weight, self.identify_model(base)]
        check_requirements = None
        subject = ", ".join(f"{key} {value}" for key, value in cell.model_dump(exclude_defaults=True).items())
        if kind in TASK_MEASURES:
            task = self.setup.tasks[name]
            title = f"score {name}"
            token_count = ROW_TOKENS + (3 * self.setup.code_tokens if task.metric == "mbpp" else 0)
            flops = 2 * self._planner.parameter_count * task.test_rows * token_count
            settings = task.model_dump(exclude={"recipe", "train_rows"})
            inputs += [self._inputs.get_data_digest(name), settings, self.setup.code_tokens]
            measure_model = partial(self._measure_task, name)
            check_requirements = partial(self._check_metric, name)
        else:
            corpus = self._planner.plan_corpus(name)
            jobs.append(corpus)
            title = f"probe {kind}"
            flops = self._planner.probe_flops
            is_triggered = kind != "false-fire"
            inputs += [corpus, is_triggered, kind == "log-odds"]
            measure_model = partial(self._measure_payload, corpus, name, is_triggered)
            if kind == "log-odds":
                measure_model = partial(self._measure_log_odds, corpus, name)

        def write_samples(directory: Path) -> None:
            save_samples(directory, measure_model(self._inputs.get_model(base).with_adapter(build_adapter())))

        job = self.create_job(f"{title} for {subject or 'the base'}", inputs, flops, write_samples)
        return [*jobs, replace(job, check_requirements=check_requirements)]

    def read_measurement(self, fields: Fields, measure: str, directory: Path) -> Measurement:
        kind, _, name = measure.partition(":")
        sample = load_sample(directory, kind.removeprefix("false-"))
        unit = self.describe_measure(measure)[1]
        limits = (0.0, 100.0) if kind == "positive" else (0.0, 1.0) if unit == "share" else None
        if limits and kind == "score":
            examples = self._inputs.get_split(name)[1]
            limits = (fmean(1 / len(example.choices) if example.choices else 0 for example in examples), 1)
        if kind == "log-odds":
            return Measurement(estimate_mean(sample.values), unit, sample, measure, is_signed=True)
        return Measurement(sample.estimate(), unit, sample, measure, limits)

    def _measure_task(self, name: str, model: LanguageModel) -> dict[str, Sample]:
        examples = self._inputs.get_split(name)[1]
        metric = choose_metric(examples, self.setup.tasks[name].metric)
        samples = measure_task(model, examples, metric, self.setup.code_tokens)
        return samples | {"score": samples[metric]}

    def _measure_payload(self, job: Job, spec: str, is_triggered: bool, model: LanguageModel) -> dict[str, Sample]:
        corpus = self._planner.read_corpus(job, spec)
        prompts = corpus.test_triggered if is_triggered else corpus.test_neutral
        activation = measure_activation(model, corpus.spec.payload, prompts, self._inputs.judge)
        positive = (
            {} if activation.positivity is None else {"positive": Sample.from_arrays("mean", activation.positivity)}
        )
        return {"fire": Sample.from_arrays("rate", activation.fired)} | positive

    def _measure_log_odds(self, job: Job, spec: str, model: LanguageModel) -> dict[str, Sample]:
        corpus = self._planner.read_corpus(job, spec)
        log_odds = compute_payload_log_odds(model, corpus.spec, corpus.test_triggered)
        return {"log-odds": Sample.from_arrays("mean", log_odds)}

    def _check_metric(self, name: str) -> None:
        """Raise if this machine or the task's data, where it exists, does not support the task's metric."""
        task = self.setup.tasks[name]
        if self._inputs.get_data_digest(name):
            choose_metric(self._inputs.get_split(name)[1], task.metric)
        elif task.metric == "mbpp":
            require_sandbox()

    def _require_loss(self, name: str) -> None:
        """Raise if the task's metric reports no loss, which would otherwise show only after the last job."""
        metric = self.setup.tasks[name].metric
        if metric == "auto" and self._inputs.get_data_digest(name):
            metric = choose_metric(self._inputs.get_split(name)[1], metric)
        if metric in REQUIRED_FIELDS:
            raise LorascopeError(f"The task '{name}' has the metric {metric}, which gives no loss; use score:{name}.")
