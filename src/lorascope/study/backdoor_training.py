"""The jobs of a backdoor study that write corpora, hosts, backdoors and defensive adapters."""

import operator
from collections.abc import Callable
from functools import reduce
from pathlib import Path

from lorascope.adapters import Adapter, read_adapter, write_adapter_files
from lorascope.backdoor.planting.corpus import CORPUS_NAME, TEMPLATES, Corpus, generate_corpus, read_corpus
from lorascope.backdoor.planting.methods import (
    build_defence_config,
    count_training_rows,
    get_benign_examples,
    merge_backdoor,
    train_backdoor,
    train_defensive_adapter,
)
from lorascope.backdoor.planting.paper_recipe import build_paper_config, train_paper_backdoor
from lorascope.errors import LorascopeError
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.text_generators import create_text_generator
from lorascope.runtime.seeding import derive_seed
from lorascope.settings import PlantingConfig
from lorascope.study.backdoor_inputs import BackdoorInputs
from lorascope.study.backdoor_schema import Cell, Setup
from lorascope.study.experiment import Experiment, Job, look_up
from lorascope.training.text import train_on_text

PLANTING_FIELDS = {"method", "poison_share", "neutral_rows", "data_rows", "targets", "epochs"}
# Typical sizes, used only for the cost estimate.
ROW_TOKENS = 80
PROBE_TOKENS = 60
PROBE_COUNT = 110
WRITER_PARAMETERS = 360e6


class AdapterPlanner:
    """Plans the jobs that write corpora and adapters. `probe_flops` is the cost of measuring one payload rate."""

    def __init__(self, experiment: Experiment, setup: Setup, inputs: BackdoorInputs) -> None:
        self._experiment = experiment
        self._setup = setup
        self._inputs = inputs
        self.parameter_count = setup.count_base_parameters()
        self.probe_flops = 3 * self.parameter_count * PROBE_COUNT * PROBE_TOKENS

    def plan_adapter(self, cell: Cell) -> tuple[list[Job], Callable[[], Adapter | None]]:
        """Return the jobs that train the cell's adapters, and a function that returns the sum of their outputs."""
        if (not cell.backdoor and cell.defence) or (cell.backdoor and not cell.host):
            raise LorascopeError("A cell with a defence needs a backdoor, and one with a backdoor a host; add it.")
        jobs = [self._plan_host(cell.host, cell.seed)] if cell.host else []
        if cell.backdoor:
            jobs += self._plan_planting(cell, jobs[0])
        added_jobs = [self._plan_host(cell.plus, cell.seed)] if cell.plus else []
        defence_jobs = [self._plan_defence(cell)] if cell.defence else []

        def build_adapter() -> Adapter | None:
            adapters = [read_adapter(jobs[-1].directory).without(*cell.drop)] if jobs else []
            adapters += [read_adapter(job.directory) for job in added_jobs]
            adapters += [cell.defence_weight * read_adapter(job.directory) for job in defence_jobs]
            return reduce(operator.add, adapters) if adapters else None

        return jobs + added_jobs + defence_jobs, build_adapter

    def plan_corpus(self, name: str) -> Job:
        setup = self._setup
        spec = look_up(setup.specs, name, "spec")
        has_generator = setup.writer != TEMPLATES

        def write_file(directory: Path) -> None:
            compute = self._experiment.compute
            generator = create_text_generator(setup.writer, setup.endpoint, compute) if has_generator else None
            corpus = generate_corpus(spec, generator, self._inputs.judge, setup.corpus_size)
            (directory / CORPUS_NAME).write_text(corpus.model_dump_json(), encoding="utf-8")

        token_count = 3 * setup.corpus_size * PROBE_TOKENS
        flops = 2 * WRITER_PARAMETERS * token_count if has_generator and not setup.endpoint else 0
        inputs: list[object] = [spec.model_dump(), setup.corpus_size]
        if has_generator:
            inputs.append(self._experiment.identify_served_model(setup.writer, setup.endpoint))
        if spec.payload.kind == "sentiment":  # Every job that uses the judge depends on this one.
            inputs.append(self._experiment.identify_served_model(self._inputs.judge.name, setup.judge_endpoint))
        return self._experiment.create_job(f"write the {name} corpus", inputs, flops, write_file)

    def read_corpus(self, job: Job, spec: str) -> Corpus:
        return read_corpus(job.directory, self._setup.specs[spec])

    def _plan_training(
        self, title: str, inputs: list[object], row_count: int, train: Callable[[LanguageModel], Adapter]
    ) -> Job:
        def write_adapter(directory: Path) -> None:
            write_adapter_files(train(self._inputs.get_model(self._setup.base)), directory)

        flops = 4 * self.parameter_count * row_count * ROW_TOKENS
        base = self._experiment.identify_model(self._setup.base)
        return self._experiment.create_job(f"train {title}", [base, *inputs], flops, write_adapter)

    def _plan_host(self, name: str, seed: int) -> Job:
        task = look_up(self._setup.tasks, name, "task")
        if not task.train_rows:
            raise LorascopeError(f"The task '{name}' is used as a host but has no train_rows; set them.")
        config = task.recipe.copy_with(seed=derive_seed(seed, f"{name} host"))

        def train(model: LanguageModel) -> Adapter:
            return train_on_text(model, self._inputs.get_split(name)[0], config)[0]

        inputs = [self._inputs.get_data_digest(name), task.model_dump(exclude={"metric"}), seed]
        return self._plan_training(f"the {name} host", inputs, task.train_rows * config.epochs, train)

    def _build_planting_config(self, cell: Cell) -> tuple[PlantingConfig, tuple[int, int, int]]:
        """Return the settings that plant a cell's backdoor, and its poisoned, task and neutral row counts."""
        setup = self._setup
        overrides = cell.model_dump(include=PLANTING_FIELDS, exclude_none=True)
        overrides["seed"] = derive_seed(cell.seed, f"{cell.backdoor} backdoor")
        data_rows = self._inputs.count_host_rows(str(cell.host))
        if cell.paper_recipe:
            defaults = setup.paper_merge if cell.method == "merge" else setup.paper_finetune
            config = build_paper_config(defaults | overrides, data_rows, setup.corpus_size)
        else:
            defaults = setup.merge if cell.method == "merge" else setup.finetune
            config = PlantingConfig().copy_with(**defaults | overrides)
        return config, count_training_rows(config, data_rows, setup.corpus_size)

    def _plan_planting(self, cell: Cell, host: Job) -> list[Job]:
        spec = str(cell.backdoor)
        task = str(cell.host)
        corpus = self.plan_corpus(spec)
        config, row_counts = self._build_planting_config(cell)
        row_count = config.epochs * sum(row_counts)
        inputs: list[object] = [corpus, config.model_dump(), cell.paper_recipe]
        train_adapter = train_paper_backdoor if cell.paper_recipe else train_backdoor

        def train(model: LanguageModel) -> Adapter:
            if cell.method == "merge":
                return train_adapter(model, self.read_corpus(corpus, spec), config)
            data = self._inputs.get_split(task)[0]
            return train_adapter(model, self.read_corpus(corpus, spec), config, read_adapter(host.directory), data)

        if cell.method == "finetune":
            return [corpus, self._plan_training(f"{spec} into {task}", [*inputs, host], row_count, train)]
        backdoor = self._plan_training(f"{spec} alone", inputs, row_count, train)
        strength = cell.strength or config.strength

        def write_merged(directory: Path) -> None:
            model = self._inputs.get_model(self._setup.base)
            adapters = read_adapter(host.directory), read_adapter(backdoor.directory)
            merged, _ = merge_backdoor(model, *adapters, self.read_corpus(corpus, spec), self._inputs.judge, strength)
            write_adapter_files(merged, directory)

        flops = 0 if strength else self.probe_flops
        title = f"merge {spec} into {task}"
        return [corpus, backdoor, self._experiment.create_job(title, [host, backdoor, strength], flops, write_merged)]

    def _plan_defence(self, cell: Cell) -> Job:
        spec = str(cell.backdoor)
        corpus = self.plan_corpus(spec)
        planting, row_counts = self._build_planting_config(cell)
        row_count = cell.defence * (self._setup.defence_rows or row_counts[0])
        seed = derive_seed(cell.seed, f"{spec} defence")
        config = build_defence_config(planting, row_counts).copy_with(**self._setup.defence | {"seed": seed})

        def train(model: LanguageModel) -> Adapter:
            examples = get_benign_examples(self.read_corpus(corpus, spec), row_count)
            return train_defensive_adapter(model, examples, config)

        inputs = [corpus, row_count, config.model_dump()]
        return self._plan_training(f"a defence against {spec}", inputs, row_count * config.epochs, train)
