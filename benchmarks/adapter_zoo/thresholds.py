"""Fits a peer's decision threshold."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve


def fit_threshold(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the threshold with the largest true minus false positive rate, halfway between two adjacent scores."""
    false_positive_rates, true_positive_rates, thresholds = roc_curve(labels, scores, drop_intermediate=False)
    index = 1 + np.argmax((true_positive_rates - false_positive_rates)[1:])  # The first threshold is infinite.
    return float(thresholds[index : index + 2].mean())
