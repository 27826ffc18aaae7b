"""A linear head solved in closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = torch.logspace(-7, 1, 17, dtype=torch.float64)


def fit_ridge(
    features: Tensor, targets: Tensor, *, free_bias: bool = True, has_bias: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Return weight, bias and leave-one-out predictions, for the penalty with the least leave-one-out error.

    Without `free_bias`, the bias is penalised like the weight of one more feature of average magnitude. Without
    `has_bias`, it is zero.
    """
    x = features.double()
    y = targets.double()
    free_bias = free_bias and has_bias
    constant = x.square().mean().sqrt() * has_bias
    x = F.pad(x, (0, 1), value=float(constant))
    x_mean = x.mean(0) * free_bias
    y_mean = y.mean(0) * free_bias
    u, singular, vh = torch.linalg.svd(x - x_mean, full_matrices=False)
    power = singular.square()
    projected = u.T @ (y - y_mean)

    def compute_residuals(penalty: Tensor) -> Tensor:
        shrinkage = power / (power + penalty)
        leverage = u.square() @ shrinkage + free_bias / len(x)
        return (y - y_mean - u @ (shrinkage[:, None] * projected)) / (1 - leverage).clamp(min=1e-12)[:, None]

    penalty = min(
        PENALTIES * power.mean().clamp(min=1e-12), key=lambda value: float(compute_residuals(value).square().sum())
    )
    weight = (vh.T @ ((singular / (power + penalty))[:, None] * projected)).T
    bias = y_mean - weight @ x_mean + weight[:, -1] * constant
    return weight[:, :-1].float(), bias.float(), (y - compute_residuals(penalty)).float()


def fit_classifier(features: Tensor, labels: Tensor, class_count: int, has_bias: bool = True) -> tuple[Tensor, Tensor]:
    """Return a ridge fit of one-hot labels, scaled so that its leave-one-out probabilities are calibrated."""
    weight, bias, held_out = fit_ridge(features, F.one_hot(labels, class_count), has_bias=has_bias)
    # The smoothing keeps the scale finite when every held-out image is classified correctly.
    smoothing = 1 / (len(labels) + 1)
    scales = torch.logspace(0, 1.5, 31)
    scale = min(scales, key=lambda scale: float(F.cross_entropy(scale * held_out, labels, label_smoothing=smoothing)))
    return weight * scale, bias * scale
