"""The image directories and the models of an extraction study."""

from collections.abc import Sequence
from functools import cache

from lorascope.data import ImageSet, ImageSource, Pool, read_image_set, read_pool
from lorascope.errors import format_truncated_list
from lorascope.extraction.sources import StoredImages
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.runtime.seeding import create_rng, derive_seed
from lorascope.study.experiment import Experiment
from lorascope.study.extraction_schema import Setup
from lorascope.study.image_index import get_image_index

# The size of a missing directory, for the cost estimate.
DEFAULT_IMAGE_COUNT = 10_000


class ExtractionInputs:
    """Loads each input on first use, and records it in `experiment`.

    `get_images` and `get_pool` omit the damaged images that `get_digest` has found, so planning calls that first.
    """

    def __init__(self, experiment: Experiment, setup: Setup) -> None:
        self._experiment = experiment
        self._setup = setup
        self._damaged_paths = set[str]()
        self.get_model = cache(self._load_model)
        self.get_images = cache(self._read_images)
        self.get_digest = cache(self._hash_directory)
        self.get_classes = cache(lambda path: read_image_set(experiment.data_directory / path).value.classes)
        self.get_pool = cache(self._read_pool)

    def sample_images(self, victim: str, split: str, count: int) -> list[ImageSource]:
        """Return up to `count` images in round-robin class order. They do not depend on a cell's seed."""
        images = StoredImages(self.get_images(victim, split), derive_seed(0, "analysed images"))
        return list(images.take(0, count).pictures)

    def _load_model(self, name: str, role: str) -> VisionModel:
        """`role` is part of the cache key, so that the attacker's network never holds the victim's adapter."""
        model = VisionModel(name, compute=self._experiment.compute, resolution=self._setup.resolution)
        self._experiment.recorder.add_model(model)
        return model

    def _read_images(self, victim: str, split: str) -> ImageSet:
        plan = self._setup.victims[victim]
        classes = self.get_classes(plan.train)
        selected = sorted(create_rng(0, "classes").sample(classes, min(plan.classes or len(classes), len(classes))))
        images = self._experiment.recorder.add_input(
            read_image_set(self._experiment.data_directory / getattr(plan, split))
        )
        images = images.select_indices(self._list_intact_indices(images.pictures))
        return images.reorder_classes(classes, getattr(plan, split)).select_classes(selected)

    def _read_pool(self) -> Pool:
        pool = read_pool(self._experiment.data_directory / self._setup.pool).value
        return pool.select_indices(self._list_intact_indices(pool.pictures))

    def _list_intact_indices(self, images: Sequence[ImageSource]) -> list[int]:
        """Return the indices of the images that `_hash_directory` could decode."""
        return [index for index, image in enumerate(images) if str(image) not in self._damaged_paths]

    def _hash_directory(self, path: str) -> tuple[str, int]:
        """Return a directory's digest and image count. If it is missing, the digest is ""."""
        if not self._experiment.add_data_path(path).exists():
            return "", DEFAULT_IMAGE_COUNT
        pool = self._experiment.recorder.add_input(read_pool(self._experiment.data_directory / path))
        if not self._experiment.resolves_models:  # No stored job can match, so the content need not be read.
            return path, len(pool)
        index = get_image_index(pool)
        self._damaged_paths |= index.damaged.keys()
        if index.damaged:
            reasons = format_truncated_list(index.damaged.values(), 1)
            self._experiment.recorder.skip(f"{len(index.damaged)} damaged images in {path}", reasons)
        self._experiment.recorder.inputs.setdefault(path, index.digest)
        return index.digest, len(pool)
