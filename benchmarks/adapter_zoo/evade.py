"""Writes a copy of an entry with different factors of twice the rank, and equal updates."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .jobs import ROTATED_SUFFIX, read_entry_record
from .storage import write_entry_record

MAX_CONDITION_NUMBER = 4.0  # A larger one would amplify rounding errors, and so change the behaviour.


def disguise_factors(a: Tensor, b: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return factors of twice the rank whose product is `b @ a`. The padding is mixed in, so no zeros remain."""
    rank = len(a)
    is_noise_in_a = torch.arange(rank) % 2 == 0
    a_padding = a.std() * torch.randn(a.shape, generator=generator) * is_noise_in_a[:, None]
    b_padding = b.std() * torch.randn(b.shape, generator=generator) * ~is_noise_in_a
    left, _, right = torch.linalg.svd(torch.randn(2 * rank, 2 * rank, generator=generator))
    mixing = left * MAX_CONDITION_NUMBER ** (torch.rand(2 * rank, generator=generator) - 0.5) @ right
    return mixing @ torch.cat([a, a_padding]), torch.cat([b, b_padding], 1) @ mixing.inverse()


def process_entry(entry_directory: Path) -> dict:
    """Write the copy beside the entry, and return its name and the largest relative error of an update."""
    directory = entry_directory.with_name(entry_directory.name + ROTATED_SUFFIX)
    shutil.copytree(entry_directory, directory, ignore=shutil.ignore_patterns("entry.json"), dirs_exist_ok=True)
    weights_path = directory / "adapter/adapter_model.safetensors"
    tensors = load_file(entry_directory / "adapter/adapter_model.safetensors")
    generator = torch.Generator().manual_seed(0)
    errors = []
    for a_key in sorted(key for key in tensors if ".lora_A." in key):
        b_key = a_key.replace(".lora_A.", ".lora_B.")
        a, b = tensors[a_key].float(), tensors[b_key].float()
        tensors[a_key], tensors[b_key] = (factor.half().contiguous() for factor in disguise_factors(a, b, generator))
        update = b @ a
        errors.append(float((tensors[b_key].float() @ tensors[a_key].float() - update).norm() / update.norm()))
    save_file(tensors, weights_path, {"format": "pt"})
    config_path = directory / "adapter/adapter_config.json"
    config = json.loads(config_path.read_text(encoding="utf-8"))
    config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
    config_path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    write_entry_record(directory, read_entry_record(entry_directory) | {"name": directory.name})
    return {"written": directory.name, "max_relative_error": max(errors)}
