"""A frozen linear layer with an optional LoRA update. It replaces every linear layer of a loaded model."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorascope.adapters import Update
from lorascope.models.backends.half_weights import HalfWeight

MERGE_BLOCK_ROWS = 2048
# Up to this many rows, as in generation, a CPU's fp32 matmul is multithreaded only if the weight is the left operand.
FEW_ROWS = 64
# Above this rank, a merged fp32 weight is faster than a 16-bit weight and a separate update.
MAX_UNMERGED_RANK = 64


class LoraLinear(nn.Module):
    """`weight` is [out, in] and is never modified, so switching adapters is cheap and exact."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.update: Update | None = None
        self._dora_scale: Tensor | None = None
        self._packed: Tensor | None = None
        self._merged: tuple[Update, Tensor] | None = None
        self._active_merged: Tensor | None = None
        self._half = HalfWeight(self.weight)
        self._may_use_half = False

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def supports_update(self, update: Update) -> bool:
        return True

    def set_update(self, update: Update | None) -> None:
        self.update = update
        self._dora_scale = None
        self._active_merged = None
        self._update_dora_scale()

    @torch.no_grad()
    def _update_dora_scale(self) -> None:
        """Recompute DoRA's row scales, which take no gradient, as in PEFT."""
        if self.update is not None and self.update.magnitude is not None:
            self._dora_scale = self.update.magnitude.float() / (
                self.weight.float() + self.update.compute_delta_weight()
            ).norm(dim=1)

    def pack_weights(self, merge: bool, few_rows: bool) -> None:
        """Cache a copy of the weight for matmuls: merged if `merge`, and in oneDNN's layout where that is faster.

        The last merged copy is retained after its update is removed, since a scan alternates adapter and base.
        """
        update = self.update
        self._active_merged = None
        self._may_use_half = few_rows and self._half.weight is self.weight
        if merge and update is not None and not update.a.requires_grad:
            if self._merged is None or not _is_same_update(self._merged[0], update):
                self._merged = update, _reorder_weight(self._compute_merged_weight(), few_rows)
            self._active_merged = self._merged[1]
        elif self._packed is None and self.weight.is_cpu:
            self._packed = _reorder_weight(self.weight)

    def unpack(self) -> None:
        self._packed = self._merged = self._active_merged = None
        self._may_use_half = False

    def forward(self, x: Tensor) -> Tensor:
        update = self.update
        rows = x.reshape(-1, x.shape[-1])
        if update is not None and update.a.requires_grad:
            self._update_dora_scale()
        merged = None if torch.is_grad_enabled() else self._active_merged
        packed = self._packed if merged is None else merged
        fused_bias = self.bias if self._dora_scale is None else None
        if self._prefers_half_weight(rows):
            y = _add_update(self._half.compute_linear(rows, fused_bias), rows, update)
        elif update is None or merged is not None:
            needs_graph = packed is not None and torch.is_grad_enabled() and x.requires_grad
            y = (_FrozenLinear.apply if needs_graph else _compute_linear)(rows, self.weight, packed, fused_bias)
        elif torch.is_grad_enabled():
            y = _LowRankLinear.apply(rows, update.a, update.b, update.scale, self.weight, packed, fused_bias)
        else:
            y = _add_update(_compute_linear(rows, self.weight, packed, fused_bias), rows, update)
        if update is not None and update.bias is not None:
            y = y + (update.scale * update.bias).to(y.dtype)
        if self._dora_scale is not None:
            y = (y * self._dora_scale + (0 if self.bias is None else self.bias)).to(x.dtype)
        return y.view(*x.shape[:-1], -1)

    def _prefers_half_weight(self, rows: Tensor) -> bool:
        if not self._may_use_half or torch.is_grad_enabled():
            return False
        return (self.update is None or self.update.rank <= MAX_UNMERGED_RANK) and self._half.supports_rows(rows)

    def _compute_merged_weight(self) -> Tensor:
        assert self.update is not None
        a = self.update.a.float()
        b = self.update.b.float()
        scale = self.update.scale
        if self.weight.dtype == torch.float32:
            return torch.addmm(self.weight, b, a, alpha=scale)
        blocks = zip(self.weight.split(MERGE_BLOCK_ROWS), b.split(MERGE_BLOCK_ROWS), strict=True)
        return torch.cat([round_stochastically(torch.addmm(w.float(), rows, a, alpha=scale)) for w, rows in blocks])


def _add_update(product: Tensor, rows: Tensor, update: Update | None) -> Tensor:
    if update is None:
        return product
    return product.addmm_(F.linear(rows, update.a.to(rows.dtype)), update.b.to(rows.dtype).T, alpha=update.scale)


def _is_same_update(first: Update, second: Update) -> bool:
    return first.a is second.a and first.b is second.b and first.scale == second.scale


def _reorder_weight(weight: Tensor, few_rows: bool = False) -> Tensor:
    """Return `weight` in oneDNN's layout where that is faster: in bf16, and in fp32 on few rows and several threads."""
    is_bf16 = weight.dtype == torch.bfloat16
    is_faster_in_fp32 = few_rows and torch.get_num_threads() > 1
    if (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and (torch.ops.mkldnn._is_mkldnn_bf16_supported() if is_bf16 else is_faster_in_fp32)
    ):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return weight.detach()


def _compute_linear(rows: Tensor, weight: Tensor, packed: Tensor | None, bias: Tensor | None) -> Tensor:
    if packed is None:
        return F.linear(rows, weight, bias)
    if packed.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
    if rows.is_cpu and 1 < len(rows) <= FEW_ROWS:
        product = (packed @ rows.T).T.contiguous()
        return product if bias is None else product.add_(bias)
    return F.linear(rows, packed, bias)


class _FrozenLinear(torch.autograd.Function):
    """Adds the input gradient that the packed matmul lacks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, packed: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return _compute_linear(x, weight, packed, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ ctx.saved_tensors[0], None, None, None


class _LowRankLinear(torch.autograd.Function):
    """Accumulates the update into the base's matmul in both directions, which saves four passes over activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, scale: float, weight: Tensor, packed: Tensor, bias: Tensor
    ) -> Tensor:
        a = a.to(x.dtype)
        b = b.to(x.dtype)
        inner = (x @ a.T).mul_(scale)
        ctx.save_for_backward(x, a, b, inner, weight)
        ctx.scale = scale
        return _compute_linear(x, weight, packed, bias).addmm_(inner, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, inner, weight = ctx.saved_tensors
        needs_x_grad, needs_a_grad, needs_b_grad = ctx.needs_input_grad[:3]
        inner_grad = (grad @ b).mul_(ctx.scale)
        return (
            (grad @ weight).addmm_(inner_grad, a) if needs_x_grad else None,
            inner_grad.T @ x if needs_a_grad else None,
            (inner.T @ grad).T if needs_b_grad else None,
            *[None] * 4,
        )


def round_stochastically(exact: Tensor) -> Tensor:
    """Round fp32 to bf16 up or down at random, so that the expected value is exact. Overwrites its argument.

    Rounding to nearest would erase every update below half a bf16 step, which in a weak adapter is most of them.
    """
    bits = exact.view(torch.int32).view(-1)
    dither = _get_dither(exact.device)
    repeated_length = len(bits) - len(bits) % len(dither)
    bits[:repeated_length].view(-1, len(dither)).add_(dither)
    bits[repeated_length:].add_(dither[: len(bits) - repeated_length])
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).view_as(exact).bfloat16()


@cache
def _get_dither(device: torch.device) -> Tensor:
    prime_length = 1_048_573
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, (prime_length,), dtype=torch.int32, generator=generator).to(device)


class QuantisedLoraLinear(LoraLinear):
    """Wraps a 4-bit layer of bitsandbytes, which computes its own matmul."""

    def __init__(self, layer: Any) -> None:
        shape_only = torch.empty(layer.out_features, layer.in_features, device="meta", dtype=layer.compute_dtype)
        super().__init__(shape_only, None)
        # Not a parameter, so that it is neither counted as memory nor moved by accelerate's hook.
        del self.weight
        self.weight = shape_only  # type: ignore[assignment]
        # The list hides it from `named_modules`. In eval mode, some CPUs get a layout that has no gradient.
        self._layer = [layer.train()]

    @property
    def device(self) -> torch.device:
        return self._layer[0].weight.device

    def supports_update(self, update: Update) -> bool:
        return update.magnitude is None and update.bias is None

    def pack_weights(self, merge: bool, few_rows: bool) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        y = self._layer[0](x)
        update = self.update
        return y if update is None else y + update.scale * (x @ update.a.to(x.dtype).T) @ update.b.to(x.dtype).T
