"""Reads the rows that PEFT's `trainable_token_indices` replaces in an embedding or a head."""

import re
from typing import TYPE_CHECKING

from lorascope.adapters.formats.peft_config import AdapterConfig
from lorascope.adapters.names import TOKEN_INDICES, TOKEN_ROWS, get_module_role
from lorascope.errors import LorascopeError

if TYPE_CHECKING:
    from torch import Tensor

_TOKEN_KEY = re.compile(r"(.+)\.token_adapter\.(trainable_tokens_delta|trainable_tokens_original|base_layer\.\w+)")


def is_token_key(key: str) -> bool:
    return _TOKEN_KEY.fullmatch(key) is not None


def read_token_rows(config: AdapterConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return entries for `Adapter.replacements`, from the tensors whose keys pass `is_token_key`."""
    replacements = {}
    rows = {}
    for key, tensor in tensors.items():
        path, _, part = key.rpartition(".token_adapter.")
        if part == "trainable_tokens_delta":
            rows[path] = tensor
        elif part.startswith("base_layer."):
            replacements[path + part.removeprefix("base_layer")] = tensor
    declared = {path: indices for path in rows if (indices := config.get_token_indices(path))}
    for path, tensor in rows.items():
        import torch

        indices = declared.get(path)
        # A resized model's tied head stores a copy of the embedding's rows, which PEFT does not load.
        is_copy = get_module_role(path) == "head" and any(tensor.equal(rows[other]) for other in declared)
        if indices is None and is_copy:
            continue
        if indices is None or tensor.dim() != 2 or not len(tensor) == len(indices) == len(set(indices)):
            raise LorascopeError(
                f"The token rows of {path} do not match trainable_token_indices; use the config that was saved with "
                "these weights."
            )
        replacements[f"{path}.{TOKEN_ROWS}"] = tensor
        replacements[f"{path}.{TOKEN_INDICES}"] = torch.tensor(indices)
    return replacements
