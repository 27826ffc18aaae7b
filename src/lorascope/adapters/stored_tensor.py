"""Tensors that stay in their file, and the few operations on them that need neither torch nor their full size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from lorascope.errors import LorascopeError

if TYPE_CHECKING:
    from torch import Tensor

# Small enough to stay in the processor's cache between two operations.
BLOCK_BYTES = 256 << 10
# A float is NaN or infinite if all of these bits are set.
EXPONENT_MASKS = {"float16": 0x1F << 10, "bfloat16": 0xFF << 7, "float32": 0xFF << 23, "float64": 0x7FF << 52}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A contiguous tensor at `offset` in an open file.

    It substitutes for a torch tensor: a torch function, an index or any attribute not defined here loads it as one.
    """

    stream: BinaryIO
    offset: int
    shape: tuple[int, ...]
    dtype_name: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.numel() * self.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.load_tensor())

    def read_bytes(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """Return at most `count` of the tensor's bytes from index `start`, and by default all."""
        values = np.empty(min(count or self.nbytes, self.nbytes - start), np.uint8)
        self.stream.seek(self.offset + start)
        if self.stream.readinto(values) != len(values):  # type: ignore[attr-defined]
            raise LorascopeError(f"{self.stream.name} was truncated while it was being read; run the command again.")
        return values

    def load_tensor(self) -> Tensor:
        import torch

        return torch.from_numpy(self.read_bytes()).view(getattr(torch, self.dtype_name)).view(self.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.load_tensor(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.load_tensor()[index]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, arguments: Any = (), options: Any = None) -> Any:
        from torch.utils._pytree import tree_map_only

        arguments, options = tree_map_only(cls, cls.load_tensor, (arguments, options or {}))
        return function(*arguments, **options)


def get_dtype_name(tensor: Tensor | StoredTensor) -> str:
    return tensor.dtype_name if isinstance(tensor, StoredTensor) else str(tensor.dtype).removeprefix("torch.")


def iterate_blocks(tensor: Tensor | StoredTensor) -> Iterator[np.ndarray]:
    """Yield the bytes of `tensor` in row-major order, `BLOCK_BYTES` at a time."""
    starts = range(0, tensor.nbytes, BLOCK_BYTES)
    if isinstance(tensor, StoredTensor):
        return (tensor.read_bytes(start, BLOCK_BYTES) for start in starts)
    import torch

    values = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return (values[start : start + BLOCK_BYTES] for start in starts)


def is_finite(tensor: Tensor | StoredTensor) -> bool:
    """Return True if `tensor`, whose type is in `EXPONENT_MASKS`, has no NaN and no infinity."""
    mask = EXPONENT_MASKS[get_dtype_name(tensor)]
    return all((block.view(f"u{tensor.itemsize}") & mask).max() != mask for block in iterate_blocks(tensor))


def convert_floats(values: Any, dtype_name: str) -> Any:
    """Return a torch tensor as a torch tensor of `dtype_name`, and a stored tensor or an array as a numpy array."""
    if isinstance(values, StoredTensor):
        data = values.read_bytes()
        if values.dtype_name == "bfloat16":  # numpy lacks this type, which is the upper half of float32.
            values = np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32).reshape(values.shape)
        else:
            values = data.view(values.dtype_name).reshape(values.shape)
    if isinstance(values, np.ndarray):
        return values.astype(dtype_name, copy=False)
    import torch

    return values.to(getattr(torch, dtype_name))
