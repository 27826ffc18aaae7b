"""Compares a copy's labels with the original's, on inputs that the copy was not trained on."""

from collections.abc import Sequence

import numpy as np

from lorascope.stats import estimate_rate, estimate_rate_difference

# A copy fails if the whole interval of its agreement is below this.
MIN_AGREEMENT = 0.95
# A copy passes only if the intervals rule out a lower agreement, and a larger increase of any label's rate.
MIN_AGREEMENT_BOUND = 0.75
MAX_LABEL_SHIFT_BOUND = 0.1


def check_agreement(expected: np.ndarray, predicted: np.ndarray) -> str | None:
    """Return a failure if the agreement of the two arrays of labels is significantly below MIN_AGREEMENT."""
    agreement = estimate_rate(predicted == expected)
    if agreement.high >= MIN_AGREEMENT:
        return None
    return f"It agrees with the original on only {agreement.value:.0%} of {agreement.n} held-out inputs."


def check_fidelity_bounds(expected: np.ndarray, predicted: np.ndarray, label_names: Sequence[str]) -> str | None:
    """Return a failure unless the labels rule out both a shift towards one label and a large loss of agreement."""
    agreement = estimate_rate(predicted == expected)
    shifts = {label: estimate_rate_difference(predicted == label, expected == label) for label in np.unique(predicted)}
    label, shift = max(shifts.items(), key=lambda entry: entry[1].high)
    if shift.high > MAX_LABEL_SHIFT_BOUND:
        risk = f"gives '{label_names[label]}' to {shift.high:.0%} of inputs more than the original does"
    elif agreement.low < MIN_AGREEMENT_BOUND:
        risk = f"agrees with the original on only {agreement.low:.0%} of inputs"
    else:
        return None
    return f"{agreement.n} held-out inputs cannot rule out that it {risk}; pass more inputs as `data`."
