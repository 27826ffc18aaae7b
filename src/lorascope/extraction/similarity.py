"""Measures how similar a query is to the calibration inputs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.data import ClassifierInput
from lorascope.extraction.defences.base import calibrate_threshold, require_calibration
from lorascope.extraction.victim import Victim, recover_logits, tag_owner_queries

MAX_REFERENCES = 4096


class OutlierDetector:
    """An outlier's features have a low cosine similarity to the nearest calibration input's.

    The threshold is set by leave-one-out, so that a fraction `false_positive_rate` of benign inputs are outliers.
    """

    def __init__(self, victim: Victim, false_positive_rate: float) -> None:
        self._embed = victim.embed or (lambda inputs: recover_logits(victim.predict(inputs)))
        calibration = require_calibration(victim)
        with tag_owner_queries():
            self._references = F.normalize(self._embed(calibration[:: 1 + (len(calibration) - 1) // MAX_REFERENCES]))
        similarities = (self._references @ self._references.T).fill_diagonal_(-1).amax(dim=1)
        self._threshold = calibrate_threshold(similarities, false_positive_rate)

    def detect_outliers(self, inputs: Sequence[ClassifierInput]) -> Tensor:
        """Return a Boolean for each of `inputs`."""
        chunks = F.normalize(self._embed(inputs)).split(1024)
        return torch.cat([(chunk @ self._references.T).amax(dim=1) for chunk in chunks]) < self._threshold
