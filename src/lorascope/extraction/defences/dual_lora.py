"""Dual LoRA (StolenLoRA, section 5): two adapters trained to diverge, one of which responds to each query."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters import Adapter, read_adapter
from lorascope.data import ClassifierInput, LabelledSet
from lorascope.errors import LorascopeError
from lorascope.extraction.defences.base import Defence, create_keyed_rngs
from lorascope.extraction.victim import Victim
from lorascope.models.classifier import ClassifierModel
from lorascope.settings import ImageTrainingConfig, TrainingConfig
from lorascope.training.classifiers import fit_classifiers, require_every_class

SECOND_DIRECTORY = "second"
# Equation 8 is unbounded below, so each input's KL divergence is clamped to this many nats.
MAX_DIVERGENCE = 5.0


def read_second_adapter(directory: Path) -> Adapter | None:
    """Return the second adapter of the pair in `directory`, or None for a single adapter."""
    return read_adapter(directory / SECOND_DIRECTORY) if (directory / SECOND_DIRECTORY).is_dir() else None


def compute_dual_loss(first: Tensor, second: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Return equation 8 for two adapters' logits, summed over the inputs."""
    divergence = (first.softmax(dim=1) * (first.log_softmax(dim=1) - second.log_softmax(dim=1))).sum(dim=1)
    task_loss = F.cross_entropy(first, labels, reduction="sum") + F.cross_entropy(second, labels, reduction="sum")
    return task_loss - weight * divergence.clamp(max=MAX_DIVERGENCE).sum()


def train_dual(
    model: ClassifierModel[Any], examples: LabelledSet[Any], config: TrainingConfig, weight: float
) -> tuple[list[Adapter], list[float]]:
    """Return the pair and its losses. Heads train at full resolution: a closed-form fit would undo the divergence."""
    require_every_class(examples)
    labels = torch.tensor(examples.labels, device=model.device)
    pair = [model.create_classifier(examples.classes, config.copy_with(seed=config.seed ^ index)) for index in (0, 1)]

    def compute_loss(logits: Sequence[Tensor], indices: list[int]) -> Tensor:
        return compute_dual_loss(logits[0], logits[1], labels[indices], weight)

    if isinstance(config, ImageTrainingConfig):
        config = config.copy_with(train_scale=1)
    return fit_classifiers(model, pair, examples.inputs, compute_loss, config, (examples.compute_digest(), weight))


class DualLora(Defence):
    """With `keyed=false`, as in the paper, each query samples an adapter, so repeated queries reveal both."""

    keyed: bool = True

    def wrap(self, victim: Victim, seed: int) -> Victim:
        if victim.predict_second is None:
            raise LorascopeError("dual-lora needs a pair of adapters, got one; pass `dual` to the train command.")
        oracles = (victim.predict, victim.predict_second)
        generator = torch.Generator().manual_seed(seed)

        def predict(inputs: Sequence[ClassifierInput]) -> Tensor:
            if self.keyed:
                choices = torch.tensor([rng.integers(2) for rng in create_keyed_rngs(victim, seed, inputs)])
            else:
                choices = torch.randint(2, (len(inputs),), generator=generator)
            probabilities = torch.zeros(len(inputs), len(victim.classes))
            for choice in choices.unique().tolist():
                rows = (choices == choice).nonzero()[:, 0]
                probabilities[rows] = oracles[choice]([inputs[row] for row in rows.tolist()])
            return probabilities

        return replace(victim, predict=predict, predict_second=None)
