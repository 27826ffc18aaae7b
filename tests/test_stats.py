"""Interval estimates, against reference values."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from lorascope import stats
from lorascope.stats import Sample


@pytest.mark.parametrize("z", [stats.Z_95, 4.0])
@pytest.mark.parametrize(("success_count", "count"), [(0, 10), (3, 10), (10, 10), (807, 816)])
def test_estimate_rate_gives_wilson_interval(success_count, count, z):
    """Wilson's bounds are the roots of count * (rate - p)^2 = z^2 * p * (1 - p)."""
    estimate = stats.estimate_rate(np.arange(count) < success_count, z)
    expected = sorted(np.roots([count + z**2, -2 * success_count - z**2, success_count**2 / count]))
    assert [estimate.low, estimate.high] == pytest.approx(expected, abs=1e-9)
    assert 0 <= estimate.low <= estimate.value == success_count / count <= estimate.high <= 1


def test_estimate_mean_gives_student_interval():
    values = [1.0, 4.0, 2.5, 9.0]
    estimate = stats.estimate_mean(values)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(ttest_1samp(values, 0).confidence_interval()))


def test_estimate_mean_clips_interval_to_bounds():
    unbounded = stats.estimate_mean([0, 0, 1])
    bounded = stats.estimate_mean([0, 0, 1], 0, 1)
    assert unbounded.low < bounded.low == 0
    assert unbounded.high > bounded.high == 1
    assert Sample.from_arrays("mean", [0, 0, 9]).estimate().low == 0


@pytest.mark.parametrize("paired", [True, False])
def test_estimate_difference_has_nominal_coverage(paired):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(400):
        a, b = (Sample.from_arrays("rate", rng.random(80) < probability) for probability in (0.7, 0.55))
        difference = stats.estimate_difference(a, b, paired=paired)
        covered_count += difference.low <= 0.15 <= difference.high
    assert 0.92 <= covered_count / 400 <= 0.98


def test_estimate_ratio_resamples_whole_items():
    estimate = stats.estimate_ratio([100, 0] * 10, [100, 100] * 10)
    assert (estimate.value, estimate.n) == (0.5, 20)
    assert (estimate.low, estimate.high) == pytest.approx((0.28, 0.72), abs=0.04)


def test_estimate_ratio_is_reproducible():
    numerators, denominators = np.random.default_rng(0).random((2, 30))
    assert stats.estimate_ratio(numerators, denominators) == stats.estimate_ratio(numerators, denominators)


def test_estimate_ratio_ignores_resamples_with_zero_denominator():
    estimate = stats.estimate_ratio([0, 1], [0, 2])
    assert estimate.low == estimate.high == 0.5


def test_difference_of_equal_rates_has_nonzero_width():
    sample = Sample.from_arrays("rate", [1] * 30)
    difference = stats.estimate_difference(sample, sample, paired=True)
    assert difference.low < difference.value == 0 < difference.high


def test_ratio_of_equal_rates_has_nonzero_width():
    ratio = Sample.from_arrays("ratio of rates", [1] * 30, [1] * 30).estimate()
    assert ratio.low < ratio.value == 1
