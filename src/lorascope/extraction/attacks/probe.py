"""A linear head on the backbone's frozen features, solved in closed form."""

from typing import ClassVar

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim, recover_logits
from lorascope.training.ridge import fit_classifier, fit_ridge

Head = tuple[Tensor, Tensor]  # The weight and the bias.


def are_hard_labels(responses: Tensor) -> bool:
    return bool(((responses > 0).sum(dim=1) == 1).all())


def fit_head(features: Tensor, responses: Tensor) -> Head:
    """Return a ridge regression on the victim's logits, or on its labels if `responses` are hard labels."""
    if are_hard_labels(responses):
        return fit_classifier(features, responses.argmax(dim=1), responses.shape[1])
    # A trained head's bias is small, so the mean response constrains its weights. A free bias would absorb that.
    weight, bias, _ = fit_ridge(features, recover_logits(responses), free_bias=False)
    return flatten_spectrum(weight, len(features)), bias


def compute_shrinkage(weight: Tensor, query_count: int) -> float:
    """Return about 1 for at most two queries per class, falling to 0 when `query_count` reaches the feature width."""
    class_count, width = weight.shape
    return min(2 * class_count / query_count, 1) * max(1 - (query_count / width) ** 2, 0)


def flatten_spectrum(weight: Tensor, query_count: int) -> Tensor:
    """Return `weight` with less of the dispersion that few queries cause in its singular values and row norms."""
    strength = 0.5 * compute_shrinkage(weight, query_count)
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    flattened = left * values ** (1 - strength) @ right
    flattened = flattened / flattened.norm(dim=1, keepdim=True).clamp(min=1e-12) ** strength
    return flattened * weight.norm() / flattened.norm().clamp(min=1e-12)


class Probe(Attack):
    """Trains no LoRA, which suffices if the victim's adapter changes the backbone's features little."""

    sources = ("images", "pool")
    training_passes: ClassVar[float] = 0

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        if self.select_source(kit) == "images":
            inputs = kit.require_images().take(0, victim.budget).inputs
        else:
            inputs = kit.shuffled_pool().inputs[: victim.budget]
        features = kit.frozen_features(inputs)
        return kit.build_clone(victim.classes, *fit_head(features, victim.query(inputs)), features)
