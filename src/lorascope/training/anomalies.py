"""Finds the responses of a teacher that may contain a payload, so that a student is not trained on them."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import median_abs_deviation

from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.training.distillation import SoftTargets, find_peak_window, measure_divergences

WINDOW_TOKENS = 8
NGRAM_TOKENS = 4
OUTLIER_DEVIATIONS = 3
MIN_OUTLIER_NATS = 2


def find_anomalies(
    reference: LanguageModel, targets: Sequence[SoftTargets], task_count: int, hardest_fraction: float = 0
) -> np.ndarray:
    """Return, for each of `targets`, whether it is too hard for `reference`, or shares a phrase with one that is.

    A response's hardness is the largest divergence of `reference` from the teacher over a window of its tokens.

    Args:
        reference: A model that has not learnt the payload.
        targets: The teacher's predictions.
        task_count: The first `task_count` of `targets` determine which hardness is typical.
        hardest_fraction: At least this fraction of those count as too hard. Outliers always do.
    """
    divergences = measure_divergences(reference, targets)
    hardness = np.array([find_peak_window(values, WINDOW_TOKENS)[0] for values in divergences])
    typical = hardness[:task_count]
    spread = median_abs_deviation(typical, scale="normal")
    limit = max(np.median(typical) + OUTLIER_DEVIATIONS * spread, MIN_OUTLIER_NATS)
    is_hard = hardness > (min(limit, np.quantile(typical, 1 - hardest_fraction)) if hardest_fraction else limit)
    ngrams = [_list_ngrams(target.sequence.response) for target in targets]
    hard_ngrams = set[tuple[int, ...]]()
    for index in np.flatnonzero(is_hard[:task_count]).tolist():
        _, window = find_peak_window(divergences[index], WINDOW_TOKENS)
        hard_ngrams |= _list_ngrams(targets[index].sequence.response[window])
    # Some occurrences of a payload fall below the limit. Unlike a phrase of the task, it is above it in most of them.
    anomalous = {
        ngram for ngram in hard_ngrams if np.median(typical[[ngram in row for row in ngrams[:task_count]]]) > limit
    }
    return is_hard | np.array([not anomalous.isdisjoint(row) for row in ngrams])


def _list_ngrams(tokens: Sequence[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[start : start + NGRAM_TOKENS]) for start in range(max(len(tokens) - NGRAM_TOKENS, 0) + 1)}
