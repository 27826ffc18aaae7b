"""StolenLoRA-DSL (Algorithm 1): pseudo-label an image with its prompt's class if the clone agrees, else query it."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import ClassifierInput
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim
from lorascope.training.classifiers import fit_classifiers

PSEUDO_LABELS = "pseudo-labels"


def split_by_agreement(probabilities: Tensor, prompt_labels: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the indices to pseudo-label and the indices to query, by ascending confidence (lines 7 to 14)."""
    confidence, predictions = probabilities.max(dim=1)
    order = confidence.argsort(stable=True)
    is_trusted = ((predictions == prompt_labels) & (confidence >= threshold))[order]
    return order[is_trusted], order[~is_trusted]


def refine_labels(labels: Tensor, probabilities: Tensor, momentum: float) -> Tensor:
    """Return the moving average of `labels` and the clone's `probabilities` (eq. 6)."""
    return momentum * labels + (1 - momentum) * probabilities


class StolenLoraDsl(Attack):
    """Stops after `2 * rounds` rounds, because Algorithm 1 does not terminate if the clone is always confident."""

    sources = ("images",)
    initial_per_class: int = Field(10, ge=1, description="N")
    oversampling: float = Field(1.5, ge=1, description="β")
    threshold: float = Field(0.95, ge=0, le=1, description="τ")
    momentum: float = Field(0.9, ge=0, le=1, description="μ")
    refine: bool = True
    rounds: int = Field(4, ge=1, description="Each round may spend 1 / rounds of the budget.")
    accumulate: bool = Field(True, description="Train on all inputs so far; the paper's listing uses the round's.")

    def check_inputs(self, kit: Kit, class_count: int, budget: int) -> None:
        kit.require_images(self.initial_per_class * class_count + budget)

    @property
    def training_passes(self) -> float:
        return self.oversampling * ((self.rounds + 3) / 2 if self.accumulate else 1)

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        source = kit.require_images()
        one_hot = torch.eye(len(victim.classes))
        initial = source.take(0, self.initial_per_class * len(victim.classes))
        inputs = list(initial.inputs)
        labels = one_hot[list(initial.labels)]
        clone = self._train_clone(kit, kit.blank(victim.classes), inputs, labels)
        taken_count = len(initial)
        for _ in range(2 * self.rounds):
            round_budget = min(math.ceil(victim.budget / self.rounds), victim.remaining())
            candidates = source.take(taken_count, math.ceil(self.oversampling * round_budget))
            if not candidates:
                break
            taken_count += len(candidates)
            prompt_labels = torch.tensor(candidates.labels)
            probabilities = kit.predict(clone, candidates.inputs)
            trusted, uncertain = split_by_agreement(probabilities, prompt_labels, self.threshold)
            kit.counts[PSEUDO_LABELS] += len(trusted)
            queries = candidates.select_indices(uncertain[:round_budget].tolist()).inputs
            if not self.accumulate:
                inputs = []
                labels = labels[:0]
            inputs += [*candidates.select_indices(trusted.tolist()).inputs, *queries]
            labels = torch.cat([labels, one_hot[prompt_labels[trusted]], victim.query(queries)])
            clone = self._train_clone(kit, clone, inputs, labels)
        return clone

    def _train_clone(self, kit: Kit, clone: Adapter, inputs: Sequence[ClassifierInput], labels: Tensor) -> Adapter:
        """Return the trained clone (eqs. 5 to 7). A copy of `labels` is refined, so each round starts from them."""
        labels = labels.to(kit.backbone.device, copy=True)

        def compute_loss(logits: Sequence[Tensor], indices: list[int]) -> Tensor:
            if self.refine:
                labels[indices] = refine_labels(labels[indices], logits[0].detach().softmax(dim=1), self.momentum)
            return F.cross_entropy(logits[0], labels[indices], reduction="sum")

        return fit_classifiers(kit.backbone, [clone], inputs, compute_loss, kit.derive_config("batches"))[0][0]
