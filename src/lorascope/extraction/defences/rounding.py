"""Rounds each probability (Tramèr et al., 2016)."""

from pydantic import Field
from torch import Tensor

from lorascope.extraction.defences.base import OutputPerturbation


class Rounding(OutputPerturbation):
    """The top class stays one rounding step above the others, because a tie would hide it."""

    decimals: int = Field(1, ge=1, le=6)

    def perturb(self, probabilities: Tensor) -> Tensor:
        steps = (probabilities * 10**self.decimals).round()
        top = probabilities.argmax(dim=1, keepdim=True)
        top_steps = steps.gather(1, top).clamp(min=1)
        return steps.minimum(top_steps - 1).scatter(1, top, top_steps) / 10**self.decimals
