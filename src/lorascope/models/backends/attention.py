"""A transformers attention implementation that delegates masking and caching to an `AttentionPlan`."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IMPLEMENTATION = "lorascope"
# Above this length, attention weights are recomputed in the backward pass, since storing them takes quadratic memory.
MAX_STORED_LENGTH = 512


class AttentionPlan(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Take [batch, heads, tokens, width] and return [batch, tokens, heads, width], as transformers does."""


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return attention over [groups, tokens, width]. `mask` is additive, of shape [rows, 1, queries, keys].

    On a CPU at these lengths, two plain matmuls are faster than torch's fused kernel: always in bf16, and in fp32 for
    masked inference.
    """
    is_masked_inference = mask is not None and not query.requires_grad
    if query.device.type != "cpu" or not (query.dtype == torch.bfloat16 or is_masked_inference):
        return _attend_fused(query, key, value, mask, scale)
    if query.requires_grad and key.shape[1] > MAX_STORED_LENGTH:
        return checkpoint(_attend_with_matmuls, query, key, value, mask, scale, use_reentrant=False)
    return _attend_with_matmuls(query, key, value, mask, scale)


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is not None and query.device.type == "cpu":
        # Otherwise every layer keeps a copy of the mask for each head, which dominates the memory on long rows.
        rows, _, queries, keys = mask.shape
        q, k, v = (x.view(rows, -1, size, x.shape[-1]) for x, size in ((query, queries), (key, keys), (value, keys)))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).reshape(query.shape)
    if mask is None:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], scale=scale)[0]
    # CUDA's memory-efficient kernel takes a mask or grouped heads, but not both, and at most 65,535 heads.
    q, k, v = (x.unflatten(0, (len(mask), -1)) for x in (query, key, value))
    if mask.shape[2] > 1:  # The mask of one query, as in generation, is broadcast.
        mask = mask.repeat(1, 1, query.shape[1] // mask.shape[2], 1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).flatten(0, 1)


def _attend_with_matmuls(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = torch.bmm(query * scale, key.mT)
    if mask is not None:  # A constant, so autograd need not track it.
        scores.data.view(len(mask), -1, *mask.shape[2:]).add_(mask)
    return torch.bmm(scores.softmax(-1), value)


def build_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _run_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    plan: AttentionPlan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options["scaling"] if options.get("scaling") is not None else query.shape[-1] ** -0.5
    if plan is not None:
        return plan(module.layer_idx, query, key, value, scale), None
    if getattr(module, "is_causal", False):
        raise RuntimeError("A language model's network must be called through LanguageModel, which supplies the mask.")
    output = compute_attention(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), None, scale)
    return output.view(query.shape).transpose(1, 2), None


def register_attention() -> str:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _run_attention)
    return IMPLEMENTATION
