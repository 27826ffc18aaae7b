"""Adds Gaussian noise to the logits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lorascope.data import ClassifierInput
from lorascope.extraction.defences.base import Defence, create_keyed_rngs
from lorascope.extraction.victim import Victim


class Noise(Defence):
    sigma: float = Field(0.5, gt=0, le=100)

    def wrap(self, victim: Victim, seed: int) -> Victim:
        def predict(inputs: Sequence[ClassifierInput]) -> Tensor:
            noise = [rng.normal(0, self.sigma, len(victim.classes)) for rng in create_keyed_rngs(victim, seed, inputs)]
            return (victim.predict(inputs).log() + torch.tensor(np.array(noise)).float()).softmax(dim=1)

        return replace(victim, predict=predict)
