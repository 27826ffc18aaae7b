"""The attacker's labelled images or texts of the victim's classes."""

import random
from collections import Counter
from typing import Any, Protocol

import torch
from torch import Tensor

from lorascope.data import ImageSet, LabelledSet


class TaskImages(Protocol):
    """A fixed sequence of labelled inputs in round-robin class order. `size` is None if it is unbounded."""

    name: str
    size: int | None

    def take(self, start: int, count: int) -> LabelledSet[Any]:
        """Return `count` inputs from index `start`, or fewer if the sequence ends."""


class StoredImages[Examples: LabelledSet[Any]]:
    def __init__(self, images: Examples, seed: int = 0) -> None:
        self.name = f"{images.modality}s"
        self.size: int | None = len(images)
        class_counts = Counter[int]()
        rounds = {}
        for index in random.Random(seed).sample(range(len(images)), len(images)):
            class_counts[images.labels[index]] += 1
            rounds[index] = class_counts[images.labels[index]]
        self._images = images.select_indices(sorted(rounds, key=rounds.__getitem__))

    def take(self, start: int, count: int) -> Examples:
        return self._images.select_indices(range(len(self._images))[start : start + count])


def add_label_noise(images: ImageSet, features: Tensor, fraction: float, seed: int) -> ImageSet:
    """Return `images` with a `fraction` relabelled as the most similar class, to simulate a generator's errors."""
    labels = torch.tensor(images.labels)
    centroids = torch.zeros(len(images.classes), features.shape[1]).index_add_(0, labels, features - features.mean(0))
    centroids = torch.nn.functional.normalize(centroids, dim=1)
    nearest_classes = (centroids @ centroids.T).fill_diagonal_(-torch.inf).argmax(dim=1)
    # With the bare seed, these would be the first images in the order of `StoredImages`.
    indices = random.Random(f"{seed} label noise").sample(range(len(images)), round(fraction * len(images)))
    labels[indices] = nearest_classes[labels[indices]]
    return ImageSet(images.pictures, labels.tolist(), images.classes)
