"""Permutes the probabilities of out-of-distribution queries."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field
from torch import Tensor

from lorascope.data import ClassifierInput
from lorascope.extraction.defences.base import Defence, create_keyed_rngs
from lorascope.extraction.similarity import OutlierDetector
from lorascope.extraction.victim import Victim


class Gate(Defence):
    """An input is in distribution if its features have a high cosine similarity to a calibration input's.

    Each other input gets its own permutation. The response then resembles any other, and unlike a fixed permutation
    it has no pattern that an attacker could learn and invert.
    """

    false_alarms: float = Field(0.005, gt=0, lt=1, description="The false positive rate on benign inputs.")

    def wrap(self, victim: Victim, seed: int) -> Victim:
        detector = OutlierDetector(victim, self.false_alarms)

        def predict(inputs: Sequence[ClassifierInput]) -> Tensor:
            probabilities = victim.predict(inputs).clone()
            rows = detector.detect_outliers(inputs).nonzero()[:, 0].tolist()
            for row, rng in zip(rows, create_keyed_rngs(victim, seed, [inputs[row] for row in rows]), strict=True):
                probabilities[row] = probabilities[row, rng.permutation(probabilities.shape[1]).tolist()]
            return probabilities

        return replace(victim, predict=predict)
