"""Two small victims for the defence benchmarks: python benchmarks/small_victims.py DATA WORK VICTIM...

It trains each victim and fills the feature cache, so that `defences.py` runs no forward pass for a stored image.
"""

import argparse
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from PIL import Image

import lorascope
from lorascope.data import ImageSet, Pool, read_image_set, read_pool
from lorascope.extraction import Kit
from lorascope.extraction.sources import StoredImages
from lorascope.extraction.victim import Victim, build_victim
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import CLONE_CONFIG, Compute, ImageTrainingConfig
from lorascope.training.images import train_on_images

BASE = "facebook/dinov2-small"
RESOLUTION = 112
TRAINING = ImageTrainingConfig(epochs=2, train_scale=0.75, head_scale=1)
# The images per class of each split. The monitor and the watermark's `sampling=margin` are tuned on caltech101.
SPLIT_SIZES = {
    "flowers102": {"train": 6, "test": 4, "outside": 10},
    "caltech101": {"train": 10, "test": 6, "outside": 14},
}
CALIBRATION_PER_CLASS = 3


@dataclass(frozen=True)
class Scenario:
    """The victim's calibration images and the attacker's `images` are disjoint parts of the split `outside`."""

    victim: Victim
    backbone: VisionModel
    test: ImageSet
    images: ImageSet
    pool: Pool

    def create_kit(self, source, seed=0):
        kit = Kit(self.backbone, CLONE_CONFIG.copy_with(seed=seed))
        return (
            replace(kit, pool=self.pool) if source == "pool" else replace(kit, images=StoredImages(self.images, seed))
        )


@cache
def load_backbone():
    return VisionModel(BASE, compute=Compute(precision="fp32"), resolution=RESOLUTION)


def select_per_class(images, start, stop):
    first_indices = {label: images.labels.index(label) for label in set(images.labels)}
    return images.select_indices([i for i, y in enumerate(images.labels) if start <= i - first_indices[y] < stop])


def load_scenario(data, work, name):
    def read_split(split, start=0, stop=None):
        images = read_image_set(data / "images" / name / split).value
        return select_per_class(images, start, stop or SPLIT_SIZES[name][split])

    backbone = load_backbone()
    if not (work / name).exists():
        lorascope.write_adapter(train_on_images(backbone, read_split("train"), TRAINING)[0], work / name)
    victim = build_victim(backbone.with_adapter(lorascope.read_adapter(work / name)))
    victim = replace(victim, calibration=read_split("outside", stop=CALIBRATION_PER_CLASS).pictures)
    images = read_split("outside", CALIBRATION_PER_CLASS)
    return Scenario(victim, backbone, read_split("test"), images, read_pool(data / "images/pool").value)


def read_indices(images):
    return [red + 256 * green for red, green, _ in (image.getpixel((0, 0)) for image in map(_decode_index, images))]


def _decode_index(image):
    return Image.open(image) if isinstance(image, Path) else image


def tabulate_scenario(scenario):
    """Return `scenario` with each image replaced by one pixel that indexes tables of the real models' outputs.

    Attacks and defences that only read features and probabilities then run unchanged, and decode no photograph.
    A clone with LoRA receives the original images.
    """
    victim = scenario.victim
    files = [*scenario.test.pictures, *scenario.images.pictures, *scenario.pool.pictures, *victim.calibration]
    pixels = {file: Image.new("RGB", (1, 1), (index % 256, index // 256, 0)) for index, file in enumerate(files)}
    probabilities = victim.predict(files)
    features = victim.embed(files)
    frozen_features = scenario.backbone.compute_features(files, cache=True)

    class TabulatedBackbone(VisionModel):
        def preprocess_images(self, images, scale=1):
            return super().preprocess_images([files[index] for index in read_indices(images)], scale)

        def compute_features(self, images, **_):
            if self.adapter is None or self.adapter.changes_only_the_head:
                return frozen_features[read_indices(images)]
            originals = [files[index] for index in read_indices(images)]
            return scenario.backbone.with_adapter(self.adapter).compute_features(originals, cache=True)

    backbone = TabulatedBackbone.__new__(TabulatedBackbone)
    vars(backbone).update(vars(scenario.backbone))

    def replace_files(images):
        return replace(images, pictures=[pixels[file] for file in images.pictures])

    victim = replace(
        victim,
        predict=lambda images: probabilities[read_indices(images)],
        embed=lambda images: features[read_indices(images)],
        calibration=[pixels[file] for file in victim.calibration],
    )
    return Scenario(victim, backbone, *map(replace_files, (scenario.test, scenario.images, scenario.pool)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("victims", nargs="+", choices=SPLIT_SIZES)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.victims:
        tabulate_scenario(load_scenario(options.data, options.work, name))
