"""Reverse sigmoid (Lee et al., 2019): a non-injective perturbation of the probabilities."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lorascope.extraction.defences.base import OutputPerturbation


class ReverseSigmoid(OutputPerturbation):
    beta: float = Field(0.2, gt=0, le=1)
    gamma: float = Field(0.2, gt=0)

    def perturb(self, probabilities: Tensor) -> Tensor:
        perturbation = self.beta * ((self.gamma * probabilities.logit(eps=1e-7)).sigmoid() - 0.5)
        return F.normalize((probabilities - perturbation).clamp(0, 1), p=1)
