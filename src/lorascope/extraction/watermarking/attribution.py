"""Tests a suspect's responses against each client's watermark, with a correction for the number of tests."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from scipy.stats import binom, chi2, norm
from torch import Tensor

from lorascope.data import ImageSet
from lorascope.extraction.victim import recover_logits
from lorascope.extraction.watermarking.evidence import Evidence, SampledLabels, SignalSamples
from lorascope.extraction.watermarking.labels import compute_sampled_p_value
from lorascope.extraction.watermarking.signal import compute_signal, derive_projection
from lorascope.records import KeyTest
from lorascope.stats import estimate_rate

# The ridge penalty of both whitening steps, relative to the mean eigenvalue.
WHITENING_PENALTY = 1.0
MIN_REPORTED_TESTS = 10


def compute_p_value(probabilities: Tensor, labels: Sequence[int]) -> float:
    """Return the p-value for the null hypothesis that the suspect ranks each wrong class in `labels` uniformly.

    A binomial test counts the labels ranked first. Fisher's method on all ranks also detects a clone that learnt them
    partly. The smaller p-value is doubled (Bonferroni). Ties count against a label.
    """
    sample_count = len(labels)
    other_count = probabilities.shape[1] - 1
    ranks = (~(probabilities < probabilities[torch.arange(sample_count), list(labels)][:, None])).sum(dim=1)
    binomial = binom.sf(int((ranks == 1).sum()) - 1, sample_count, 1 / other_count)
    fisher = chi2.sf(-2 * float((ranks / other_count).clamp(max=1).log().sum()), 2 * sample_count)
    return min(2 * float(min(binomial, fisher)), 1.0)


def _whiten(rows: Tensor) -> Tensor:
    """Return `rows` times the regularised inverse of their covariance."""
    left, values, right = torch.linalg.svd(rows, full_matrices=False)
    power = values.square()
    return left * (values / (power + WHITENING_PENALTY * power.mean()).clamp(min=1e-12)) @ right


class SignalTest:
    """Estimates the matrix that maps the victim's features to the suspect's deviation from the victim.

    The estimate uses no seed. If the suspect is independent of a client's projection, which is standard normal, their
    inner product over the estimate's norm is therefore exactly standard normal, however accurate the suspect is.
    """

    def __init__(self, samples: SignalSamples) -> None:
        self._features = samples.features
        self._logits = samples.logits - samples.logits.mean(dim=0)
        unit_features = F.normalize(samples.features)
        self._whitened_features = _whiten(unit_features - unit_features.mean(dim=0))

    def compute_residuals(self, logits: Tensor) -> Tensor:
        """Return the centred `logits` minus their best fit by a multiple of the victim's, which ignores temperature."""
        centred = logits - logits.mean(dim=0)
        scale = (centred * self._logits).sum() / self._logits.square().sum().clamp(min=1e-12)
        return centred - scale * self._logits

    def estimate_direction(self, residuals: Tensor) -> Tensor:
        """Return the estimate, shaped [classes, features], with unit norm."""
        estimate = _whiten(residuals).T @ self._whitened_features
        return estimate / estimate.norm().clamp(min=1e-12)

    def compute_z_scores(self, residuals: Tensor, seeds: Sequence[bytes]) -> list[float]:
        direction = self.estimate_direction(residuals)
        return [float((direction * derive_projection(seed, *direction.shape)).sum()) for seed in seeds]

    def compute_signal(self, seed: bytes) -> Tensor:
        """Return the part of the seed's signal that a response can reveal, centred over classes and samples."""
        signal = compute_signal(seed, self._features, self._logits.shape[1])
        signal = signal - signal.mean(dim=1, keepdim=True)
        return signal - signal.mean(dim=0)


class Attribution:
    """Every p-value is multiplied by `test_count` (Bonferroni), so a level bounds the risk of naming any wrong key."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._signal_test = SignalTest(evidence.samples) if evidence.samples else None
        self._signal_seeds = evidence.signal_seeds if evidence.samples else ()
        self.test_count = len(self._signal_seeds) + len(evidence.wrong_labels) + len(evidence.sampled_labels)

    def test_suspect(self, probabilities: Tensor, level: float) -> list[KeyTest]:
        """Return the tests that reach `level` and the next strongest, for responses to the evidence's `images`."""
        sample_count = len(self._evidence.samples.images) if self._evidence.samples else 0
        sizes = [sample_count, *(len(labelled) for _, labelled in self._evidence.wrong_labels)]
        sizes += [len(sampled.images) for _, sampled in self._evidence.sampled_labels]
        batches = iter(probabilities.split(sizes))
        tests = self._test_signals(next(batches), level)
        tests += [self._test_labels(*entry, next(batches)) for entry in self._evidence.wrong_labels]
        tests += [self._test_sampled_labels(*entry, next(batches)) for entry in self._evidence.sampled_labels]
        tests.sort(key=lambda test: (test.p_value, -(test.z_score or 0)))
        return [test for rank, test in enumerate(tests) if rank < MIN_REPORTED_TESTS or test.p_value <= level]

    @cached_property
    def lowest_p_values(self) -> dict[str | None, float]:
        """The p-value that an exact copy of each client's responses would get."""
        p_values: list[tuple[str | None, float]] = []
        for client, labelled in self._evidence.wrong_labels:
            responses = F.one_hot(torch.tensor(labelled.labels), len(labelled.classes))
            p_values.append((client, self._test_labels(client, labelled, responses).p_value))
        for client, sampled in self._evidence.sampled_labels:
            responses = F.one_hot(sampled.labels, len(self._evidence.classes))
            p_values.append((client, self._test_sampled_labels(client, sampled, responses).p_value))
        if (test := self._signal_test) and self._signal_seeds:
            seed = self._signal_seeds[0][1]  # All clients are tested on the same samples, so any seed is typical.
            (z_score,) = test.compute_z_scores(test.compute_residuals(test.compute_signal(seed)), [seed])
            p_values += [(client, self._correct_p_value(norm.sf(z_score))) for client, _ in self._signal_seeds]
        return dict(sorted(p_values, key=lambda entry: entry[1], reverse=True))

    def _correct_p_value(self, p_value: float) -> float:
        return min(float(p_value) * self.test_count, 1.0)

    def _test_signals(self, probabilities: Tensor, level: float) -> list[KeyTest]:
        if not (test := self._signal_test):
            return []
        residuals = test.compute_residuals(recover_logits(probabilities.float()))
        z_scores = test.compute_z_scores(residuals, [seed for _, seed in self._signal_seeds])
        min_z_score = norm.isf(level / max(self.test_count, 1))
        ranking = sorted(zip(z_scores, self._signal_seeds, strict=True), reverse=True)
        return [
            KeyTest(
                key=client,
                method="signal",
                p_value=self._correct_p_value(norm.sf(z_score)),
                z_score=z_score,
                matched=estimate_rate((residuals * test.compute_signal(seed)).sum(dim=1) > 0),
                chance=0.5,
            )
            for rank, (z_score, (client, seed)) in enumerate(ranking)
            if rank < MIN_REPORTED_TESTS or z_score >= min_z_score
        ]

    def _test_labels(self, client: str | None, labelled: ImageSet, probabilities: Tensor) -> KeyTest:
        return KeyTest(
            key=client,
            method="labels",
            p_value=self._correct_p_value(compute_p_value(probabilities, labelled.labels)),
            matched=estimate_rate(probabilities.argmax(dim=1) == torch.tensor(labelled.labels)),
            chance=1 / (len(labelled.classes) - 1),
        )

    def _test_sampled_labels(self, client: str, sampled: SampledLabels, probabilities: Tensor) -> KeyTest:
        predictions = probabilities.argmax(dim=1)
        return KeyTest(
            key=client,
            method="labels",
            p_value=self._correct_p_value(
                compute_sampled_p_value(probabilities, sampled.labels, sampled.distributions)
            ),
            matched=estimate_rate(predictions == sampled.labels),
            chance=float(sampled.distributions.gather(1, predictions[:, None]).mean()),
        )
