"""The measures of StolenLoRA, and the jobs that compare a clone with its victim."""

from base64 import b64encode
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from lorascope.adapters import read_adapter
from lorascope.errors import LorascopeError
from lorascope.extraction.analyses import (
    compute_cross_entropy,
    compute_kl_divergence,
    estimate_frechet_distance,
    render_contact_sheet,
)
from lorascope.extraction.attacks.stolenlora_dsl import PSEUDO_LABELS
from lorascope.records import Estimate, Illustration, Recorder, Unit
from lorascope.registries import ATTACKS
from lorascope.settings import Compute
from lorascope.study.experiment import Experiment, Job, Measurement, load_sample, look_up, save_samples
from lorascope.study.extraction_inputs import ExtractionInputs
from lorascope.study.extraction_schema import Cell, Setup
from lorascope.study.extraction_training import QUERIES_DIRECTORY, ClonePlanner
from lorascope.study.plan import Fields

MEASURES: dict[str, tuple[str, Unit]] = {
    "accuracy": ("accuracy", "share"),
    "asr": ("ASR", "share"),
    "agreement": ("agreement", "share"),
    "victim-accuracy": ("victim's accuracy", "share"),
    "victim-loss": ("victim's loss in its last epoch", "number"),
    "queries": ("queries", "number"),
    PSEUDO_LABELS: ("accepted pseudo-labels", "number"),
    "frechet": ("Fréchet distance", "number"),
    "divergence-in": ("cross-entropy on test images", "number"),
    "divergence-out": ("cross-entropy on pool images", "number"),
    "kl-in": ("KL on test images", "number"),
    "kl-out": ("KL on pool images", "number"),
}
COUNT_MEASURES = ("queries", PSEUDO_LABELS)
FRECHET_NAME = "frechet.json"


class ExtractionExperiment(Experiment):
    def __init__(self, setup: Fields, data: Path, work: Path, compute: Compute, recorder: Recorder) -> None:
        super().__init__(data, work, compute, recorder)
        self.setup = Setup.parse(setup, "the study's setup")
        for name in self.setup.backbone_recipes:
            look_up(self.setup.backbones, name, "backbone")
        for name in self.setup.attacks:
            look_up(ATTACKS, name, "attack")
        self._inputs = ExtractionInputs(self, self.setup)
        self._planner = ClonePlanner(self, self.setup, self._inputs)

    def describe_measure(self, measure: str) -> tuple[str, Unit]:
        return look_up(MEASURES, measure, "measure")

    def get_notes(self) -> list[str]:
        if not any(victim.images for victim in self.setup.victims.values()):
            return []
        return [
            f"Real images of the classes substitute for generated ones, with {self.setup.label_noise:.0%} of them "
            "relabelled as the most similar class. Real images favour the attacker."
        ]

    def plan_jobs(self, fields: Fields, measure: str) -> list[Job]:
        cell = Cell.parse(fields, "a cell of the study")
        self.describe_measure(measure)  # Raises for an unknown measure.
        if look_up(self.setup.victims, cell.victim, "victim").images and (cell.prompting or cell.writer):
            return []  # Prompt settings have no effect on real images.
        if cell.pictures == "private" and "images" not in self._planner.create_attack(cell).list_sources():
            return []
        victim = self._planner.plan_victim(cell)
        clone = self._planner.plan_clone(cell, victim)
        if measure == "victim-loss":  # The loss of a dual pair also has the divergence term.
            return [victim] if cell.dual is None else []
        flops = min(self.setup.analysed_pictures, 1000) * self._planner.pass_flops
        if measure == "frechet":
            inputs = [clone, self.identify_model(self.setup.features)]
            run = partial(self._measure_frechet_distance, cell, clone)
            return [victim, clone, self.create_job("compare queries with the data", inputs, flops, run)]
        if measure.startswith(("divergence", "kl")):
            run = partial(self._measure_divergence, cell, victim, clone)
            return [victim, clone, self.create_job("contrast clone and victim", [clone], 4 * flops, run)]
        return [victim, clone]

    def read_measurement(self, fields: Fields, measure: str, directory: Path) -> Measurement:
        if measure == "frechet":
            return Measurement(Estimate.model_validate_json((directory / FRECHET_NAME).read_text()), "number")
        sample = load_sample(directory, measure)
        if measure in COUNT_MEASURES:  # One run's count is exact.
            (count,) = sample.values
            return Measurement(Estimate(value=count, low=count, high=count, n=1), "number")
        limits = None
        if measure in ("accuracy", "agreement", "victim-accuracy"):
            limits = (1 / len(self._inputs.get_images(fields["victim"], "train").classes), 1)
        items = (fields["victim"], measure, directory if measure == "victim-loss" else None)
        return Measurement(sample.estimate(), MEASURES[measure][1], sample, items, limits)

    def build_illustrations(self, cells: Mapping[Path, Fields]) -> list[Illustration]:
        sheets = []
        for name in self.setup.victims:
            rows: dict[str, list[Path]] = {}
            for directory, fields in cells.items():
                is_private = fields.get("pictures") == "private"
                if fields["victim"] == name and not is_private and (directory / QUERIES_DIRECTORY).is_dir():
                    rows.setdefault(fields["attack"], sorted((directory / QUERIES_DIRECTORY).iterdir()))
            if rows:
                sheet = render_contact_sheet({"victim's data": self._inputs.sample_images(name, "train", 8), **rows})
                caption = f"Queries to the {name} victim, beside its own data"
                sheets.append(Illustration(caption=caption, jpeg_base64=b64encode(sheet).decode()))
        return sheets

    def _measure_frechet_distance(self, cell: Cell, clone: Job, directory: Path) -> None:
        queries = sorted((clone.directory / QUERIES_DIRECTORY).glob("*.jpg"))
        if len(queries) < 3:
            raise LorascopeError(f"{cell.attack} made too few queries for a Fréchet distance; raise its `budget`.")
        model = self._inputs.get_model(self.setup.features, "analysis")
        private = self._inputs.sample_images(cell.victim, "train", self.setup.analysed_pictures)
        estimate = estimate_frechet_distance(
            model.compute_features(queries), model.compute_features(private, cache=True)
        )
        (directory / FRECHET_NAME).write_text(estimate.model_dump_json())

    def _measure_divergence(self, cell: Cell, victim: Job, clone: Job, directory: Path) -> None:
        test = self._inputs.sample_images(cell.victim, "test", self.setup.analysed_pictures)
        kit = self._planner.create_kit(cell)
        # The end of the shuffled pool, which an attack that takes its queries from the start reaches last.
        sets = {"in": test, "out": kit.shuffled_pool().pictures[-len(test) :]}
        predict = self._planner.load_victim(cell, victim).predict
        adapter = read_adapter(clone.directory)
        samples = {}
        for name, images in sets.items():
            probabilities = predict(images), kit.predict(adapter, images)
            samples[f"divergence-{name}"] = compute_cross_entropy(*probabilities)
            samples[f"kl-{name}"] = compute_kl_divergence(*probabilities)
        save_samples(directory, samples)
