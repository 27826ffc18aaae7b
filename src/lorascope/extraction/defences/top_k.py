"""Returns only the `k` highest probabilities."""

import torch
from pydantic import Field
from torch import Tensor

from lorascope.errors import LorascopeError
from lorascope.extraction.defences.base import OutputPerturbation
from lorascope.extraction.victim import Victim


class TopK(OutputPerturbation):
    k: int = Field(3, ge=1)

    def wrap(self, victim: Victim, seed: int) -> Victim:
        class_count = len(victim.classes)
        max_k = class_count - 2  # The probability of a single omitted class is 1 minus the sum of the others.
        if self.k > max_k:
            remedy = f"top-k:k={max_k} or label-only" if max_k >= 1 else "label-only"
            raise LorascopeError(
                f"top-k must omit >= 2 classes to hide a probability, got `k` = {self.k} for {class_count} classes; "
                f"use {remedy}."
            )
        return super().wrap(victim, seed)

    def perturb(self, probabilities: Tensor) -> Tensor:
        top = probabilities.topk(self.k, dim=1)
        return torch.zeros_like(probabilities).scatter(1, top.indices, top.values)
