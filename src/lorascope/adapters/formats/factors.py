"""Validation and scaling for the formats that store nothing but pairs of LoRA factors."""

from collections import Counter
from dataclasses import fields
from typing import TYPE_CHECKING

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.formats.tensor_files import FLOAT_TYPES
from lorascope.adapters.stored_tensor import get_dtype_name
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError
from lorascope.runtime.hub import join_revision

if TYPE_CHECKING:
    from torch import Tensor

# The metadata key of the base, as `name[@revision]`, in the files that lorascope writes.
BASE_KEY = "lorascope.base_model"
MAX_ALPHA = 1 << 24
_PLAIN_ADAPTER_FIELDS = ("updates", "base_model", "revision", "task", "conv1d")


def build_update(name: str, a: Tensor | None, b: Tensor | None, alpha: float | None = None) -> Update:
    """Return the linear or convolution update of the module `name`, scaled by `alpha` / rank, or by 1."""
    import torch

    if a is None or b is None:
        raise LorascopeError(f"{name} lacks one of its two LoRA factors; download or save the adapter again.")
    is_pair = a.dim() == b.dim() >= 2 and a.shape[0] == b.shape[1] and b.shape[2:].numel() == 1
    if not (is_pair and a.numel() and b.numel()):
        raise LorascopeError(
            f"{name} has factors of shape {tuple(a.shape)} and {tuple(b.shape)}, which are no LoRA pair; download or "
            "save the adapter again."
        )
    if get_dtype_name(a) not in FLOAT_TYPES or get_dtype_name(b) not in FLOAT_TYPES:
        raise LorascopeError(f"{name} is stored as {a.dtype} and {b.dtype}; save the adapter in fp32, fp16 or bf16.")
    scale = 1.0 if alpha is None else alpha / len(a)
    if not all(tensor.isfinite().all() for tensor in (a, b, torch.tensor(scale))):
        raise LorascopeError(f"{name} holds NaN or infinite values, so training diverged; use another checkpoint.")
    return Update.from_convolution(a, b, scale)


def require_plain_updates(adapter: Adapter, format_name: str) -> None:
    """Raise LorascopeError if `adapter` has no update, or anything that pairs of factors cannot express."""
    if not adapter.updates:
        raise LorascopeError(f"No LoRA module is left to write as '{format_name}'; drop less.")
    features = [
        field.name.replace("_", " ")
        for field in fields(adapter)
        if field.name not in _PLAIN_ADAPTER_FIELDS and getattr(adapter, field.name)
    ]
    for update in adapter.updates.values():
        features += ["DoRA magnitudes"] * (update.magnitude is not None)
        features += ["LoRA biases"] * (update.bias is not None)
        features += ["target_parameters"] * update.parameter
    if features:
        raise LorascopeError(
            f"The format '{format_name}' cannot hold this adapter's {features[0]}; write it with `format` peft."
        )


def choose_rank_and_alpha(adapter: Adapter) -> tuple[int, int]:
    """Return the largest rank, and the integer alpha that comes nearest to the commonest scale at that rank."""
    rank = max(update.rank for update in adapter.updates.values())
    common_scale = Counter(abs(update.scale) for update in adapter.updates.values()).most_common(1)[0][0]
    return rank, max(round(min(common_scale * rank, MAX_ALPHA)), 1)


def unify_ranks(adapter: Adapter, alpha: int | None = None) -> tuple[dict[str, Update], int]:
    """Return the same updates with one rank and one scale, and their alpha. The default keeps the commonest scale."""
    rank, default_alpha = choose_rank_and_alpha(adapter)
    alpha = alpha or default_alpha
    return {path: update.rescale(alpha / rank).pad_to_rank(rank) for path, update in adapter.updates.items()}, alpha


def format_base_name(adapter: Adapter) -> str | None:
    """Return the base of `adapter` as `name[@revision]`."""
    return adapter.base_model and join_revision(adapter.base_model, adapter.revision)
