"""The jobs of an extraction study that train victims and run attacks."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorascope.adapters import read_adapter, write_adapter_files
from lorascope.data import ImageSource, open_picture
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.attacks.stolenlora_dsl import PSEUDO_LABELS
from lorascope.extraction.audit import Audit
from lorascope.extraction.defences.base import Defence
from lorascope.extraction.defences.chain import chain_defences, get_stages
from lorascope.extraction.defences.dual_lora import SECOND_DIRECTORY, DualLora, read_second_adapter, train_dual
from lorascope.extraction.victim import Victim, build_victim
from lorascope.registries import ATTACKS, DEFENCES
from lorascope.runtime.seeding import create_rng, derive_seed
from lorascope.settings import CLONE_CONFIG, ImageTrainingConfig, Settings
from lorascope.stats import Sample
from lorascope.study.attacker_images import AttackerImages
from lorascope.study.experiment import Experiment, Job, look_up, save_samples
from lorascope.study.extraction_inputs import ExtractionInputs
from lorascope.study.extraction_schema import Cell, Setup
from lorascope.training.images import train_on_images

QUERIES_DIRECTORY = "queries"


class ClonePlanner:
    """Plans the jobs that write victims and clones. `pass_flops` is the cost of one image's forward pass."""

    def __init__(self, experiment: Experiment, setup: Setup, inputs: ExtractionInputs) -> None:
        self._experiment = experiment
        self._setup = setup
        self._inputs = inputs
        self._attacker_images = AttackerImages(experiment, setup, inputs)
        patch_count = ((setup.resolution or 224) / 16) ** 2
        self.pass_flops = 2 * setup.count_base_parameters() * patch_count

    def create_attack(self, cell: Cell) -> Attack:
        options = self._setup.attacks.get(cell.attack, {}) | (cell.model_extra or {})
        return look_up(ATTACKS, cell.attack, "attack").parse(options, f"the settings of {cell.attack}")

    def plan_victim(self, cell: Cell) -> Job:
        plan = self._setup.victims[cell.victim]
        config = CLONE_CONFIG.copy_with(**plan.recipe)
        config = config.copy_with(seed=derive_seed(config.seed, "victim"))

        def train_victim(directory: Path) -> None:
            model = self._inputs.get_model(self._setup.base, "victim")
            images = self._inputs.get_images(cell.victim, "train")
            if cell.dual is None:
                adapter, losses = train_on_images(model, images, config)
            else:
                (adapter, second), losses = train_dual(model, images, config, cell.dual)
                write_adapter_files(second, directory / SECOND_DIRECTORY)
            write_adapter_files(adapter, directory)
            last_epoch_losses = losses[-len(losses) // config.epochs :]
            save_samples(directory, {"victim-loss": Sample.from_arrays("mean", last_epoch_losses)})

        digest, count = self._inputs.get_digest(plan.train)
        class_count = len(self._inputs.get_classes(plan.train)) if digest else 1
        image_count = count * min((plan.classes or class_count) / class_count, 1) * (1 if cell.dual is None else 2)
        base = self._experiment.identify_model(self._setup.base)
        inputs = [base, self._setup.resolution, digest, plan.classes, config.model_dump(), cell.dual]
        flops = 2 * self.pass_flops * image_count * config.epochs
        return self._experiment.create_job(f"train the {cell.victim} victim", inputs, flops, train_victim)

    def plan_clone(self, cell: Cell, victim: Job) -> Job:
        setup = self._setup
        plan = setup.victims[cell.victim]
        attack = self.create_attack(cell)
        requires_images = attack.list_sources() == ("images",)
        defence, defence_label = _create_defence(cell)
        backbone = look_up(setup.backbones, cell.backbone, "backbone")
        config = self._build_clone_config(cell)
        budget = setup.budget if cell.budget is None else cell.budget

        def run_attack(directory: Path) -> None:
            kit = self.create_kit(cell)
            if requires_images or cell.pictures == "private":
                kit = replace(kit, images=self._attacker_images.load_source(cell))
            test = self._inputs.get_images(cell.victim, "test")
            audit = Audit(self.load_victim(cell, victim), test, defence, derive_seed(cell.seed, "defence"))
            outcome = audit.run_attack(attack, kit, budget)
            write_adapter_files(outcome.clone, directory)
            counts = {"queries": len(outcome.queries), PSEUDO_LABELS: outcome.counts[PSEUDO_LABELS]}
            save_samples(directory, outcome.samples | {name: Sample("mean", [count]) for name, count in counts.items()})
            rng = create_rng(cell.seed, "analysed queries")
            _save_queries(rng.sample(outcome.queries, min(setup.analysed_pictures, len(outcome.queries))), directory)

        digests = [self._inputs.get_digest(path)[0] for path in filter(None, [plan.test, plan.images, setup.pool])]
        image_source = self._attacker_images.identify_source(cell) if requires_images else []
        models = [self._experiment.identify_model(model) for model in (backbone, *attack.list_models())]
        inputs = [victim, cell.attack, attack.model_dump(), defence_label, models, config.model_dump(), budget]
        inputs += [cell.pictures, digests, image_source, setup.analysed_pictures]
        inputs += _read_plugin_code(attack, *get_stages(defence))
        flops = self.pass_flops * budget * (1 + 2 * config.epochs * attack.training_passes)
        title = f"run {cell.attack} on {cell.victim}, {cell.backbone} backbone, {budget} queries"
        return self._experiment.create_job(title, inputs, flops, run_attack)

    def load_victim(self, cell: Cell, job: Job) -> Victim:
        """Return the victim that `job` trained, with its training set as the calibration set."""
        model = self._inputs.get_model(self._setup.base, "victim").with_adapter(read_adapter(job.directory))
        train = self._inputs.get_images(cell.victim, "train")
        victim = build_victim(model, read_second_adapter(job.directory))
        return replace(victim, classes=train.classes, calibration=train.pictures)

    def create_kit(self, cell: Cell) -> Kit:
        """Return the attacker's backbone, training settings and pool, without images of the classes."""
        backbone = self._inputs.get_model(self._setup.backbones[cell.backbone], "attacker")
        return Kit(backbone, self._build_clone_config(cell), pool=self._inputs.get_pool())

    def _build_clone_config(self, cell: Cell) -> ImageTrainingConfig:
        recipe = self._setup.clone | self._setup.backbone_recipes.get(cell.backbone, {})
        return CLONE_CONFIG.copy_with(**recipe | {"seed": derive_seed(cell.seed, "attacker")})


def _create_defence(cell: Cell) -> tuple[Defence | None, str | None]:
    """Return a cell's defence and its label. A dual pair is always served by dual-lora, before any other defence."""
    choices = [cell.defence] if cell.defence else []
    names_dual_lora = any(isinstance(DEFENCES.create(choice), DualLora) for choice in choices)
    if cell.dual is None and names_dual_lora:
        raise LorascopeError("The defence dual-lora needs a pair of adapters; set the cell's 'dual'.")
    return chain_defences(choices if cell.dual is None or names_dual_lora else ["dual-lora", *choices])


def _save_queries(queries: Sequence[ImageSource], directory: Path) -> None:
    for index, query in enumerate(queries):
        (directory / QUERIES_DIRECTORY).mkdir(exist_ok=True)
        image = open_picture(query)
        image.thumbnail((256, 256))
        image.save(directory / QUERIES_DIRECTORY / f"{index:05d}.jpg", quality=95)


def _read_plugin_code(*extensions: Settings) -> list[str]:
    """Return the source of each third-party attack or defence, so that an edit to it invalidates its jobs."""
    sources = []
    for extension in extensions:
        if not extension.__module__.startswith("lorascope."):
            with suppress(OSError, TypeError):  # A class defined interactively has no source.
                sources.append(inspect.getsource(type(extension)))
    return sources
