"""The zero-query baseline: a linear probe on the attacker's own labelled inputs."""

from typing import Any

import torch

from lorascope.adapters import Adapter
from lorascope.data import LabelledSet
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim
from lorascope.training.ridge import fit_classifier

GENERATED_PER_CLASS = 10


def take_labelled_inputs(kit: Kit, class_count: int, min_count: int = 0) -> LabelledSet[Any]:
    """Return all stored inputs, or from a generator GENERATED_PER_CLASS per class and at least `min_count`."""
    source = kit.require_images()
    return source.take(0, source.size or max(GENERATED_PER_CLASS * class_count, min_count))


class NoQuery(Attack):
    sources = ("images",)

    def check_inputs(self, kit: Kit, class_count: int, budget: int) -> None:
        kit.require_images(1)

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        inputs = take_labelled_inputs(kit, len(victim.classes))
        features = kit.frozen_features(inputs.inputs)
        head = fit_classifier(features, torch.tensor(inputs.labels), len(victim.classes))
        return kit.build_clone(victim.classes, *head, features)
