"""Estimates with 95% confidence intervals."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest, bootstrap, t

from lorascope.records import Estimate

Z_95 = 1.959964
RESAMPLE_COUNT = 2000
RESAMPLE_BATCH_SIZE = 50
SampleKind = Literal["rate", "mean", "ratio", "ratio of rates"]


def estimate_rate(outcomes: ArrayLike, z: float = Z_95) -> Estimate:
    """Return the fraction of true `outcomes`, with Wilson's interval at the normal quantile `z`."""
    successes = np.asarray(outcomes, dtype=bool)
    result = binomtest(int(successes.sum()), len(successes))
    low, high = result.proportion_ci(confidence_level=math.erf(z / math.sqrt(2)), method="wilson")
    return Estimate(value=result.statistic, low=low, high=high, n=len(successes))


def estimate_mean(values: ArrayLike, lower_bound: float = -np.inf, upper_bound: float = np.inf) -> Estimate:
    """Return the mean, with Student's interval clipped to the bounds. For one value, the interval is the bounds."""
    sample = np.asarray(values, dtype=float)
    count = len(sample)
    mean = float(sample.mean())
    half_width = float(t.ppf(0.975, count - 1) * sample.std(ddof=1) / count**0.5) if count > 1 else np.inf
    low = max(mean - half_width, min(lower_bound, mean))
    high = min(mean + half_width, max(upper_bound, mean))
    return Estimate(value=mean, low=low, high=high, n=count)


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """Return the ratio of two sums over the same items, with a percentile bootstrap interval.

    Whole items are resampled: the tokens of one response are not independent, and would overstate the precision.
    """
    items = np.array([np.asarray(numerators), np.asarray(denominators)], dtype=float)
    if np.array_equal(*items):  # Every resample would give 1, and the interval would have zero width.
        return estimate_rate(np.equal(*items))
    value = float(items[0].sum() / items[1].sum())
    count = items.shape[1]
    if count == 1:
        return Estimate(value=value, low=-np.inf, high=np.inf, n=count)
    # The sums are bootstrapped, and divided afterwards, to exclude resamples whose denominator is 0.
    sums = bootstrap(
        (items,), np.sum, n_resamples=RESAMPLE_COUNT, batch=RESAMPLE_BATCH_SIZE, axis=1, method="percentile", rng=0
    ).bootstrap_distribution
    low, high = np.quantile(np.divide(*sums[:, sums[1] != 0]), [0.025, 0.975])
    return Estimate(value=value, low=low, high=high, n=count)


def _estimate_rate_ratio(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Return the ratio of paired rates, with Bonett and Price's interval. A bootstrap has zero width at 100%."""
    outcomes = np.array([first, second], dtype=bool)
    has_success = outcomes.any(axis=0)
    counts = outcomes.sum(axis=1)
    paired_error = np.sqrt((np.not_equal(*outcomes).sum() + 2) / np.prod(counts + 1))
    independent_error = np.sqrt((1 - (counts + 1) / (has_success.sum() + 2)) / (counts + 1)).sum()
    a, b = (estimate_rate(row[has_success], Z_95 * paired_error / independent_error) for row in outcomes)
    return Estimate(value=int(counts[0]) / int(counts[1]), low=a.low / b.high, high=a.high / b.low, n=len(has_success))


def estimate_rate_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Return the difference of paired rates, with Agresti and Min's interval, which never has zero width."""
    differences = np.asarray(first, dtype=float) - np.asarray(second, dtype=float)
    gains = (differences > 0).sum() + 0.5
    losses = (differences < 0).sum() + 0.5
    adjusted_count = len(differences) + 2
    centre = (gains - losses) / adjusted_count
    half_width = Z_95 * (gains + losses - (gains - losses) ** 2 / adjusted_count) ** 0.5 / adjusted_count
    value = float(differences.mean())
    low = min(max(centre - half_width, -1), value)
    high = max(min(centre + half_width, 1), value)
    return Estimate(value=value, low=low, high=high, n=len(differences))


@dataclass(frozen=True)
class Sample:
    """Per-item outcomes, stored so that two runs on the same items can be compared in pairs.

    `kind` selects the interval. No value is negative. A ratio divides the sum of `values` by the sum of `weights`.
    """

    kind: SampleKind
    values: list[float]
    weights: list[float] | None = None

    @classmethod
    def from_arrays(cls, kind: SampleKind, values: ArrayLike, weights: ArrayLike | None = None) -> Sample:
        weight_list = None if weights is None else np.asarray(weights, dtype=float).tolist()
        return cls(kind, np.asarray(values, dtype=float).tolist(), weight_list)

    def estimate(self) -> Estimate:
        if self.weights is not None:
            return (estimate_ratio if self.kind == "ratio" else _estimate_rate_ratio)(self.values, self.weights)
        return estimate_rate(self.values) if self.kind == "rate" else estimate_mean(self.values, lower_bound=0)


def estimate_difference(first: Sample, second: Sample, *, paired: bool) -> Estimate:
    """Return `first` minus `second`. `paired` states that both were measured on the same items."""
    if paired and first.weights == second.weights and first.kind == second.kind:
        if first.kind == "rate":
            return estimate_rate_difference(first.values, second.values)
        differences = np.subtract(first.values, second.values)
        return estimate_mean(differences) if first.weights is None else estimate_ratio(differences, first.weights)
    return estimate_unpaired_difference(first.estimate(), second.estimate())


def estimate_unpaired_difference(a: Estimate, b: Estimate) -> Estimate:
    """Return `a` minus `b`, with Zou and Donner's interval (the method of variance estimates recovery)."""
    difference = a.value - b.value
    low = difference - math.hypot(a.value - a.low, b.high - b.value)
    high = difference + math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value=difference, low=low, high=high, n=min(a.n, b.n))
