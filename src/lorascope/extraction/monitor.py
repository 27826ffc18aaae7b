"""Flags an API key whose queries stop resembling the calibration images."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from scipy.stats import beta
from torch import Tensor

from lorascope.data import ImageSource, hash_input
from lorascope.extraction.clients import get_clients
from lorascope.extraction.defences.base import require_calibration
from lorascope.extraction.victim import Victim, is_owner_query, recover_logits, tag_owner_queries

# Each test pairs a quantile of the calibration scores with the factor by which an attack raises the odds of a query
# below it. Low quantiles detect a few extreme outliers among typical queries, and high ones detect many mild outliers.
TESTS = tuple(product((0.025, 0.05, 0.1, 0.2), (4, 16)))
# A benign key may have this multiple of the calibrated outlier rate, which allows for a mild distribution shift.
SHIFT_TOLERANCE = 2
CALIBRATION_CONFIDENCE = 0.99
# A key whose queries are independent and within the benign rates sends a million, on average, before a false alert.
ALERT_SCORE = math.log(1e6)
RECENT_QUERY_COUNT = 256
MAX_REFERENCES = 2048
NOISE_VARIANCE = 0.1


class OutlierTests:
    """Scores a query by the fraction of its variance that the calibration images explain in a Gaussian process.

    The kernel is the squared cosine similarity of the features. The thresholds are quantiles of leave-one-out scores.
    """

    def __init__(self, calibration_features: Tensor) -> None:
        self._references = F.normalize(calibration_features.double())
        count = len(self._references)
        kernel = (self._references @ self._references.T).square()
        self._precision = torch.linalg.inv(kernel + NOISE_VARIANCE * torch.eye(count))
        scores = np.sort((1 + NOISE_VARIANCE - 1 / self._precision.diagonal()).numpy())
        quantiles, odds_ratios = np.array(TESTS).T
        ranks = (quantiles * (count + 1)).astype(int).clip(min=1)
        self._thresholds = scores[ranks - 1]
        # The rate below an order statistic is Beta-distributed. With few images, its error exceeds the tolerance.
        upper_bounds = beta.ppf(CALIBRATION_CONFIDENCE, ranks, count + 1 - ranks)
        benign_rates = np.maximum(SHIFT_TOLERANCE * quantiles, upper_bounds)
        attack_rates = expit(logit(benign_rates) + np.log(odds_ratios))
        self._outlier_ratios = np.log(attack_rates / benign_rates)
        self._inlier_ratios = np.log((1 - attack_rates) / (1 - benign_rates))

    def compute_log_ratios(self, features: Tensor) -> np.ndarray:
        """Return the log-likelihood ratio of an attack, shaped [queries, TESTS]."""
        kernel = (F.normalize(features.double()) @ self._references.T).square()
        scores = (kernel @ self._precision * kernel).sum(dim=1, keepdim=True).numpy()
        return np.where(scores < self._thresholds, self._outlier_ratios, self._inlier_ratios)


@dataclass
class QueryStream:
    """One CUSUM (Page, 1954) per test. `flagged_after` is the query count at which `score` reached ALERT_SCORE."""

    cumulative_sums: np.ndarray = field(default_factory=lambda: np.zeros(len(TESTS)))
    query_count: int = 0
    flagged_after: int | None = None
    recent_digests: deque[str] = field(default_factory=lambda: deque(maxlen=RECENT_QUERY_COUNT))

    @property
    def score(self) -> float:
        """The logarithm of the tests' mean likelihood ratio, which needs no correction for their number."""
        return max(float(np.logaddexp.reduce(self.cumulative_sums)) - math.log(len(TESTS)), 0.0)

    def add_query(self, digest: str, log_ratios: np.ndarray) -> None:
        """Update the score. A recent image is no new evidence, so a health check or a retry does not change it."""
        self.query_count += 1
        if digest in self.recent_digests:
            return
        self.recent_digests.append(digest)
        self.cumulative_sums = np.maximum(self.cumulative_sums + log_ratios, 0)
        if self.flagged_after is None and self.score >= ALERT_SCORE:
            self.flagged_after = self.query_count


class StreamMonitor:
    """`victim` returns the same responses as the one passed in, and adds each query to its client's `streams` entry."""

    def __init__(self, victim: Victim) -> None:
        self.streams: defaultdict[str, QueryStream] = defaultdict(QueryStream)
        embed = victim.embed or (lambda images: recover_logits(victim.predict(images)))
        calibration = require_calibration(victim)
        with tag_owner_queries():
            tests = OutlierTests(embed(calibration[:: math.ceil(len(calibration) / MAX_REFERENCES)]))

        def predict(images: Sequence[ImageSource]) -> Tensor:
            probabilities = victim.predict(images)
            if not is_owner_query.get():
                log_ratios = tests.compute_log_ratios(embed(images))
                for client, image, row in zip(get_clients(images), images, log_ratios, strict=True):
                    self.streams[client].add_query(hash_input(image), row)
            return probabilities

        self.victim = replace(victim, predict=predict)
