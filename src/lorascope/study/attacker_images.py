"""The attacker's images of a victim's classes, in an extraction study."""

from collections.abc import Callable
from dataclasses import dataclass

from lorascope.data import ImageSet
from lorascope.extraction.sources import StoredImages, TaskImages, add_label_noise
from lorascope.extraction.synthesis.synthesiser import Synthesiser
from lorascope.models.text_generators import create_text_generator
from lorascope.runtime.seeding import derive_seed
from lorascope.settings import SynthesisConfig
from lorascope.study.experiment import Experiment, release_memory
from lorascope.study.extraction_inputs import ExtractionInputs
from lorascope.study.extraction_schema import Cell, Setup


@dataclass
class _GeneratedImages:
    """Never holds the text generator and the image pipeline together: an 8B writer and SDXL exceed 24 GB."""

    create_synthesiser: Callable[[], Synthesiser]
    name: str = Synthesiser.name
    size: int | None = None

    def take(self, start: int, count: int) -> ImageSet:
        release_memory()
        self.create_synthesiser().write_prompts(start + count)
        release_memory()
        return self.create_synthesiser().take(start, count)


class AttackerImages:
    """Selects a cell's source of images: the victim's training set, real substitutes, or a generator."""

    def __init__(self, experiment: Experiment, setup: Setup, inputs: ExtractionInputs) -> None:
        self._experiment = experiment
        self._setup = setup
        self._inputs = inputs

    def identify_source(self, cell: Cell) -> list[object]:
        """Return the settings and models that determine the attacker's images of the classes."""
        if self._setup.victims[cell.victim].images:
            return [self._setup.label_noise, self._experiment.identify_model(self._setup.features)]
        config = self._build_synthesis_config(cell)
        text_generator = self._experiment.identify_served_model(config.writer, self._setup.endpoint)
        pipeline = self._experiment.identify_model(config.pipeline, "model_index.json")
        return [config.model_dump(), text_generator, pipeline]

    def load_source(self, cell: Cell) -> TaskImages:
        order_seed = derive_seed(cell.seed, "image order")
        if cell.pictures == "private":
            return StoredImages(self._inputs.get_images(cell.victim, "train"), order_seed)
        if self._setup.victims[cell.victim].images:
            images = self._inputs.get_images(cell.victim, "images")
            model = self._inputs.get_model(self._setup.features, "analysis")
            features = model.compute_features(images.pictures, cache=True)
            noise_seed = derive_seed(cell.seed, "label noise")
            return StoredImages(add_label_noise(images, features, self._setup.label_noise, noise_seed), order_seed)
        config = self._build_synthesis_config(cell)
        classes = self._inputs.get_images(cell.victim, "train").classes
        key = self._experiment.compute_key(classes, self.identify_source(cell))
        directory = self._experiment.work_directory / f"pictures-{key[:16]}"
        compute = self._experiment.compute

        def create_synthesiser() -> Synthesiser:
            text_generator = create_text_generator(config.writer, self._setup.endpoint, compute)
            return Synthesiser(classes, directory, config, text_generator, compute)

        return _GeneratedImages(create_synthesiser)

    def _build_synthesis_config(self, cell: Cell) -> SynthesisConfig:
        context = self._setup.victims[cell.victim].context
        return self._setup.synthesis.copy_with(
            prompting=cell.prompting, writer=cell.writer, context=context, seed=derive_seed(cell.seed, "synthesis")
        )
