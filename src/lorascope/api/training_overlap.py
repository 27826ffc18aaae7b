"""Reports test and calibration images that an adapter was trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from lorascope.adapters import Adapter, locate_weights
from lorascope.api.inputs import Source
from lorascope.data import ClassifierInput, hash_input
from lorascope.errors import LorascopeError
from lorascope.records import TrainRecord, read_record

DIGEST_LENGTH = 16
CONSEQUENCES = {
    "test": "its accuracy is overestimated",
    "calibration": "a defence's threshold is too strict for real users",
}


@dataclass(frozen=True)
class TrainingImages:
    """`dataset_digest` identifies the whole training set, for records that have no `image_digests`.

    A text classifier's record has none, because a short private text can be guessed from its digest.
    """

    image_digests: frozenset[str] = frozenset()
    dataset_digest: str | None = None

    def describe_overlap(
        self, role: str, images: Sequence[ClassifierInput], dataset_digest: str | None = None
    ) -> tuple[str, ...]:
        """Return a note that counts the training images among `images`, or nothing if there are none."""
        if self.image_digests:
            overlap_count = sum(hash_input(image)[:DIGEST_LENGTH] in self.image_digests for image in images)
        else:
            overlap_count = len(images) if dataset_digest and dataset_digest == self.dataset_digest else 0
        if not overlap_count:
            return ()
        subject = f"{role} {'texts' if isinstance(images[0], str) else 'images'}"
        return (
            f"The adapter was trained on {overlap_count:,} of the {len(images):,} {subject}, so "
            f"{CONSEQUENCES[role]}. Use held-out {subject}.",
        )


def read_training_images(adapter: Source | Adapter | None) -> TrainingImages:
    """Return the images in the record that `train` wrote beside `adapter`, and none if there is no such record."""
    if adapter is None or isinstance(adapter, Adapter):
        return TrainingImages()
    with suppress(LorascopeError):
        record = read_record(locate_weights(adapter).directory)
        if isinstance(record, TrainRecord):
            return TrainingImages(frozenset(record.image_digests), record.run.inputs.get("data"))
    return TrainingImages()
