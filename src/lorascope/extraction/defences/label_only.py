"""Returns only the top class: StolenLoRA's hard-label setting."""

import torch
from torch import Tensor

from lorascope.extraction.defences.base import OutputPerturbation


class LabelOnly(OutputPerturbation):
    def perturb(self, probabilities: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(probabilities.argmax(dim=1), probabilities.shape[1]).float()
