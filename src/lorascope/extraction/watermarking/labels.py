"""Keyed sampling of the served class, which a clone that is trained on top classes alone memorises."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor

# If another class is less probable than this, a query is stored only when one is served.
MIN_STORED_PROBABILITY = 0.01
WEIGHT_LEVELS = 64


def compute_label_distribution(probabilities: Tensor, inverse_temperature: float) -> Tensor:
    """Return the distribution of served classes that has the highest entropy for its expected loss of accuracy."""
    return (inverse_temperature * probabilities.double()).softmax(dim=-1)


def calibrate_inverse_temperature(probabilities: Tensor, accuracy_loss: float) -> float:
    """Return the lowest inverse temperature that loses `accuracy_loss`, if `probabilities` are the true posterior.

    The mean includes one more query with the largest possible loss (conformal risk control, Angelopoulos et al., 2022),
    so a small calibration set gives a conservative result.
    """
    count, class_count = probabilities.shape
    margins = probabilities.amax(dim=1, keepdim=True) - probabilities

    def compute_excess_loss(inverse_temperature: float) -> float:
        total = float((compute_label_distribution(probabilities, inverse_temperature) * margins).sum())
        return (total + math.log(class_count) / inverse_temperature) / (count + 1) - accuracy_loss

    upper_bound = 2 * math.log(class_count) / accuracy_loss
    return brentq(compute_excess_loss, upper_bound / (4 * (count + 1)), upper_bound)


def sample_label(distribution: Tensor, rng: np.random.Generator) -> tuple[int, Tensor | None]:
    """Return the class to serve, and its distribution given that it is stored, or None if it is not to be stored."""
    label = int(rng.choice(len(distribution), p=distribution.numpy()))
    top = int(distribution.argmax())
    if 1 - distribution[top] >= MIN_STORED_PROBABILITY:
        return label, distribution
    if label == top:
        return label, None
    return label, F.normalize(distribution.index_fill(0, torch.tensor(top), 0), p=1, dim=0, eps=0)


def compute_sampled_p_value(probabilities: Tensor, labels: Tensor, distributions: Tensor) -> float:
    """Return the exact p-value for the null hypothesis that the suspect's `probabilities` are independent of `labels`.

    The statistic is the log-likelihood ratio of an equal mixture of `probabilities` and `distributions` against the
    latter, from which `labels` were sampled. It is rounded, so that its null distribution is a discrete convolution.
    """
    distributions = F.normalize(distributions.double(), p=1)
    ratios = (probabilities.clamp(min=0) / distributions.clamp(min=1e-9)).log1p() * (distributions > 0)
    weights = (WEIGHT_LEVELS * ratios / ratios.max().clamp(min=1e-12)).round().long()
    null_distribution = np.ones(1)
    for row, distribution in zip(weights.numpy(), distributions.numpy(), strict=True):
        null_distribution = np.convolve(null_distribution, np.bincount(row, distribution))
    return min(float(null_distribution[int(weights.gather(1, labels[:, None]).sum()) :].sum()), 1.0)
