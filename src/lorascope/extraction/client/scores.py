"""Converts an endpoint's scores to probabilities."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from lorascope.defaults import ScoreScale
from lorascope.errors import LorascopeError

ROUNDING_TOLERANCE = 1.001
# In percentage points: a total this close to 100 indicates percentages, and one this far from 100 excludes them.
PERCENT_MATCH_TOLERANCE = 2
PERCENT_MISMATCH_MARGIN = 20


def infer_score_scale(responses: Sequence[np.ndarray], class_count: int) -> ScoreScale:
    """Return the scale that explains the scores of all `responses`. Raise if they are ambiguous."""
    if any(scores.min() < 0 for scores in responses):
        return "logits"
    if all(scores.max() <= ROUNDING_TOLERANCE for scores in responses):
        return "probabilities"
    if not all(_can_be_percentages(scores, class_count) for scores in responses):
        return "logits"
    if any(abs(scores.sum() - 100) <= PERCENT_MATCH_TOLERANCE for scores in responses):
        return "percentages"
    raise LorascopeError(
        f"The endpoint's scores, such as {responses[0][:5].tolist()}, may be percentages or logits; set `scores`."
    )


def _can_be_percentages(scores: np.ndarray, class_count: int) -> bool:
    """Return True if the total can be 100, given that no omitted class scores above a reported one."""
    reported = scores[scores > 0]
    max_total = reported.sum() + reported.min(initial=100) * (class_count - len(reported))
    return bool(reported.sum() - PERCENT_MISMATCH_MARGIN <= 100 <= max_total + PERCENT_MISMATCH_MARGIN)


def convert_scores(indices: Sequence[int], scores: np.ndarray, scale: ScoreScale, class_count: int) -> np.ndarray:
    """Return one probability per class: the sum over its occurrences in `indices`, and 0 if it has none."""
    values = softmax(scores) if scale == "logits" else scores / (100 if scale == "percentages" else 1)
    row = np.bincount(indices, values, class_count)
    if values.min() < 0 or row.max() > ROUNDING_TOLERANCE:
        raise LorascopeError(
            f"Read as {scale}, the endpoint's scores {scores[:5].tolist()} give a class a probability outside [0, 1]; "
            "set `scores`, and check that no label is repeated."
        )
    return row.astype(np.float32)
