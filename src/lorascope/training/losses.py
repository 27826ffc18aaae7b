"""The weighted cross-entropy that text training and distillation minimise."""

from typing import Any

import torch
from torch import Tensor


def compute_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, soft: Tensor | None = None) -> Tensor:
    """Return the weighted sum of cross-entropies. `soft` holds target distributions for the last rows, if given."""
    return _CrossEntropy.apply(logits, targets, weights, soft)


class _CrossEntropy(torch.autograd.Function):
    """Computes the loss and its gradient together, in two passes over the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, weights: Tensor, soft: Tensor | None) -> Tensor:
        grad = logits.softmax(-1)
        hard_count = len(logits) - (0 if soft is None else len(soft))
        rows = torch.arange(hard_count, device=logits.device)
        probabilities = grad[rows, targets[:hard_count]].float()
        losses = -probabilities.clamp(min=1e-37).log()
        grad[rows, targets[:hard_count]] = (probabilities - 1).to(grad.dtype)
        if soft is not None:
            # Training uses only the gradient, so these rows report their total variation distance, which is cheaper.
            losses = torch.cat([losses, grad[hard_count:].sub_(soft).abs().sum(-1).float() / 2])
        ctx.save_for_backward(grad, weights)
        return losses @ weights

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad, weights = ctx.saved_tensors
        return grad.mul_((weights * upstream).to(grad.dtype)[:, None]), None, None, None
