"""fp32 matmuls that read their weight from 16 bits, for the few rows at which memory bandwidth limits a CPU."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# Above this many rows, arithmetic dominates and the fp32 weight is as fast.
MAX_ROWS = 128


class HalfWeight:
    """A copy of `weight` in FBGEMM's fp16 layout, made on first use. Activations and sums remain fp32.

    It exists only where fp16 loses nothing beyond fp32's rounding, as for a checkpoint that is stored in 16 bits.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def supports_rows(self, rows: Tensor) -> bool:
        return rows.is_cpu and rows.dtype == torch.float32 and 0 < len(rows) <= MAX_ROWS and self._packed is not None

    def compute_linear(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.ops.quantized.linear_dynamic_fp16(rows, self._packed)
        return product if bias is None else product.add_(bias)

    @cached_property
    def _packed(self) -> Any:
        if not has_half_kernel():
            return None
        weight = self.weight.detach().contiguous()
        error = weight.half().float().sub_(weight).abs_().max()
        is_exact = error <= torch.finfo(torch.float32).eps * max(weight.max(), -weight.min())
        return torch.ops.quantized.linear_prepack_fp16(weight, None) if is_exact else None


def has_half_kernel() -> bool:
    return (
        hasattr(torch.ops.quantized, "linear_prepack_fp16")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
