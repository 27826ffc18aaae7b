"""The stream monitor's outlier tests and its CUSUM."""

import numpy as np
import pytest
import torch

from lorascope.extraction.monitor import TESTS, OutlierTests, QueryStream


def sample_features(count, seed, noise=0.5):
    """Return features around ten fixed class centres."""
    centres = torch.randn(10, 32, generator=torch.Generator().manual_seed(0))
    errors = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return centres[torch.arange(count) % 10] + noise * errors


def find_alert(calibration, queries):
    stream = QueryStream()
    for index, log_ratios in enumerate(OutlierTests(calibration).compute_log_ratios(queries)):
        stream.add_query(str(index), log_ratios)
    return stream.flagged_after


@pytest.mark.parametrize("calibration_count", [20, 40, 300])
def test_benign_stream_is_not_flagged(calibration_count):
    queries = sample_features(500, 1)
    assert not any(find_alert(sample_features(calibration_count, seed), queries) for seed in range(2, 22))


def test_extreme_outliers_are_flagged_among_benign_queries():
    queries = sample_features(200, 1)
    queries[::4] = sample_features(50, 2, noise=10)
    assert find_alert(sample_features(300, 3), queries) is not None


def test_stream_of_mild_outliers_is_flagged():
    calibration = sample_features(300, 3)
    candidates = sample_features(1000, 1)
    is_outlier = OutlierTests(calibration).compute_log_ratios(candidates) > 0
    # These are below the highest quantile only, like a generator's images.
    queries = candidates[is_outlier[:, -1] & ~is_outlier[:, -3]]
    assert find_alert(calibration, queries[:25]) is not None


def test_stream_score_ignores_repeats_and_earlier_benign_queries():
    repeating = QueryStream()
    delayed = QueryStream()
    for index in range(1100):
        repeating.add_query("health check", np.ones(len(TESTS)))
        delayed.add_query(str(index), np.full(len(TESTS), 1 if index >= 1000 else -1))
    assert (repeating.flagged_after, delayed.flagged_after) == (None, 1014)
