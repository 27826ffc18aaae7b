"""One module's low-rank update."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lorascope.adapters.stored_tensor import convert_floats

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Update:
    """`scale * b @ a`, with `a` of shape [rank, in] and `b` of shape [out, rank] whatever the layer's own layout.

    `bias` is added times `scale`. `magnitude` marks DoRA, whose rows are renormalised against the base weight.

    A convolution has a `kernel_size`, and its factors are matrices too: `a` is [rank, in * prod(kernel_size)]. Build
    one with `Update.from_convolution`, and get the stored shapes back from `get_stored_factors`.

    With `parameter`, the update's path names a parameter and not a module, as in PEFT's `target_parameters`. If that
    parameter stacks the experts of a mixture, `a` is [experts, rank, in] and `b` is [experts, out, rank].
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
    bias: Tensor | None = None
    magnitude: Tensor | None = None
    embedding: bool = False
    kernel_size: tuple[int, ...] = ()
    parameter: bool = False

    @classmethod
    def from_convolution(cls, a: Tensor, b: Tensor, scale: float = 1.0) -> Update:
        """Return the update with `a` of shape [rank, in, *kernel_size] and `b` of shape [out, rank, 1, ...]."""
        if a.dim() == b.dim() == 2:
            return cls(a, b, scale)
        return cls(a.flatten(1), b.flatten(1), scale, kernel_size=tuple(a.shape[2:]))

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, int]:
        """(out, in) of the update, or of one expert's."""
        return self.b.shape[-2], self.a.shape[-1]

    @property
    def expert_count(self) -> int | None:
        return len(self.a) if self.a.dim() == 3 else None

    @property
    def is_zero(self) -> bool:
        """True if the update cannot change any output, as in a module that training never reached."""
        has_product = bool(self.scale and self.a.any() and self.b.any())
        return not (has_product or self.magnitude is not None or (self.bias is not None and self.bias.any()))

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for two updates that can be added."""
        return self.shape, self.expert_count, self.kernel_size, self.embedding, self.parameter

    def get_stored_factors(self) -> tuple[Tensor, Tensor]:
        """Return `a` and `b` as PEFT stores them: as kernels for a convolution, and as matrices for experts."""
        if self.expert_count:
            return self.a.flatten(0, 1), self.b.permute(1, 2, 0).flatten(1)
        a = self.a.reshape(self.rank, -1, *self.kernel_size)
        return a, self.b.reshape(*self.b.shape, *[1] * len(self.kernel_size))

    def compute_delta_weight(self) -> Tensor:
        return self.scale * self.b.float() @ self.a.float()

    def norm(self) -> float:
        """Return the Frobenius norm, from two rank-by-rank products."""
        # fp32 holds the product of two half-precision numbers exactly, and is twice as fast, unless it overflows.
        for dtype_name in ("float32", "float64")[max(self.a.itemsize, self.b.itemsize) > 2 :]:
            a = convert_floats(self.a, dtype_name)
            b = convert_floats(self.b, dtype_name)
            with np.errstate(all="ignore"):
                square = (convert_floats(a @ a.mT, "float64") * convert_floats(b.mT @ b, "float64")).sum().item()
            if math.isfinite(square):
                break
        return abs(self.scale) * math.sqrt(max(square, 0))

    def rescale(self, scale: float) -> Update:
        """Return the same update with another `scale`. `b` becomes fp32, since half precision would round it."""
        if scale == self.scale:
            return self
        factor = self.scale / scale
        bias = None if self.bias is None else self.bias.float() * factor
        return replace(self, b=self.b.float() * factor, bias=bias, scale=scale)

    def pad_to_rank(self, rank: int) -> Update:
        """Return the same update, with zeros appended to its factors."""
        import torch.nn.functional as F

        if rank == self.rank:
            return self
        return replace(self, a=F.pad(self.a, (0, 0, 0, rank - self.rank)), b=F.pad(self.b, (0, rank - self.rank)))

    def __add__(self, other: Update) -> Update:
        """Return the exact sum, by concatenating factors. Adding them element-wise would create cross terms."""
        import torch

        parts = [part.rescale(self.scale or 1.0) for part in (self, other)]
        biases = [part.bias.float() for part in parts if part.bias is not None]
        return replace(
            parts[0],
            a=torch.cat([part.a for part in parts], dim=-2),
            b=torch.cat([part.b for part in parts], dim=-1),
            bias=torch.stack(biases).sum(0) if biases else None,
        )

    def compress(self, rank: int) -> tuple[Update, float]:
        """Return the nearest update of at most `rank`, and the Frobenius norm of the residual."""
        import torch

        if rank >= self.rank:
            return self, 0.0
        left, left_core = torch.linalg.qr(self.b.float())
        right, right_core = torch.linalg.qr(self.a.float().mT)
        u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
        root = values[..., :rank].sqrt()
        a = (root[..., None] * vh[..., :rank, :]) @ right.mT
        b = left @ (u[..., :rank] * root[..., None, :])
        return replace(self, a=a, b=b), abs(self.scale) * float(values[..., rank:].norm())
