"""The format of kohya's sd-scripts, which ComfyUI and diffusers load too: `lora_down`, `lora_up` and `alpha`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.format import AdapterFormat
from lorascope.adapters.formats.diffusion_files import build_adapter, find_variant, read_file, read_keys, write_file
from lorascope.adapters.formats.factors import build_update, require_plain_updates, unify_ranks
from lorascope.adapters.formats.kohya_names import convert_to_names, convert_to_paths
from lorascope.errors import LorascopeError

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS_NAME = "lora.safetensors"
_KEY = re.compile(r"(lora_[a-z0-9]+_\w+)\.(lora_down\.weight|lora_up\.weight|alpha)", re.ASCII)


class KohyaFormat(AdapterFormat):
    name = "kohya"
    file_patterns = ("*.safetensors",)
    is_for_image_generators = True

    def matches_source(self, path: Path) -> bool:
        keys = read_keys(path)
        # A variant matches too, so that it is refused by name. PEFT's variants have its prefix.
        is_variant = find_variant(key for key in keys if not key.startswith("base_model.")) is not None
        return is_variant or any(map(_KEY.fullmatch, keys))

    def read_adapter(self, path: Path) -> Adapter:
        tensors, metadata = read_file(path)
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if not (match := _KEY.fullmatch(key)):
                raise LorascopeError(f"The tensor {key} is no part of a kohya LoRA; save {path} again without it.")
            modules[match[1]][match[2].removesuffix(".weight")] = tensor
        paths = convert_to_paths(modules)
        updates = [
            (paths[name], build_update(name, parts.get("lora_down"), parts.get("lora_up"), _get_alpha(name, parts)))
            for name, parts in modules.items()
        ]
        return build_adapter(updates, metadata)

    def write_adapter(self, adapter: Adapter, directory: Path) -> None:
        import torch

        require_plain_updates(adapter, self.name)
        updates, alpha = unify_ranks(adapter)
        tensors = {}
        for path, name in convert_to_names(updates).items():
            down, up = updates[path].get_stored_factors()
            tensors[f"{name}.lora_down.weight"] = down
            tensors[f"{name}.lora_up.weight"] = up
            tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
        rank = next(iter(updates.values())).rank
        write_file(
            directory / WEIGHTS_NAME, tensors, adapter, {"ss_network_dim": str(rank), "ss_network_alpha": str(alpha)}
        )


def _get_alpha(name: str, parts: dict[str, Tensor]) -> float | None:
    if (alpha := parts.get("alpha")) is None:
        return None
    # kohya reads an alpha of 0 as a scale of 1, and diffusers as a scale of 0.
    if alpha.numel() != 1 or alpha.is_complex() or not alpha.item():
        raise LorascopeError(f"Expected one non-zero number in the kohya tensor {name}.alpha; save the adapter again.")
    return float(alpha)
