"""Writes an `Adapter` in the form that stock PEFT loads."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import ADDED_TOKENS_NAME, CLASSES_NAME, CONFIG_NAME, WEIGHT_NAMES
from lorascope.adapters.formats.factors import choose_rank_and_alpha
from lorascope.adapters.formats.peft_reading import PREFIX
from lorascope.adapters.legacy_names import convert_legacy_names
from lorascope.adapters.names import PARAMETER_ORDER, TOKEN_INDICES, TOKEN_ROWS, split_tensor_key
from lorascope.errors import LorascopeError, summarise_error

# A multimodal model's decoder has any of these prefixes, by class and version. PEFT renames keys, but not targets.
_DECODER_PREFIX = re.compile(r"(language_model\.model|model\.language_model|model)\.(?=layers\.)")


def write_peft_files(adapter: Adapter, directory: Path) -> None:
    """Write the config and the weights, with the class names and the added tokens if there are any."""
    if not adapter.updates:
        raise LorascopeError("No LoRA module is left, and PEFT cannot load an empty adapter; drop less.")
    (adapter,) = convert_legacy_names([adapter])
    updates = adapter.updates
    token_rows = adapter.token_rows
    if conflicts := adapter.saved_modules & {*updates, *token_rows} | token_rows.keys() & updates.keys():
        raise LorascopeError(
            f"{min(conflicts)} is both replaced and adapted, which PEFT cannot load; drop one of the two."
        )
    # llama.cpp, vLLM and Ollama derive every module's scale from `r` and an integer `lora_alpha` alone.
    rank, alpha = choose_rank_and_alpha(adapter)
    lora_bias = any(update.bias is not None for update in updates.values())
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": adapter.task,
        "base_model_name_or_path": adapter.base_model,
        "revision": adapter.revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": _list_targets(adapter),
        "modules_to_save": sorted(adapter.saved_modules) or None,
        "fan_in_fan_out": adapter.conv1d,
        "use_dora": adapter.is_dora,
        "lora_bias": lora_bias,
        "inference_mode": True,
    }
    optional_values = {
        "target_parameters": [_remove_decoder_prefix(key) for key, update in updates.items() if update.parameter],
        "trainable_token_indices": {path: ids.tolist() for path, (ids, _) in token_rows.items()},
        "alora_invocation_tokens": adapter.invocation_tokens,
    }
    config |= {key: value for key, value in optional_values.items() if value}
    if "target_parameters" in config and (lora_bias or adapter.conv1d):
        raise LorascopeError("PEFT cannot load target_parameters with lora_bias or fan_in_fan_out; drop 'ff'.")
    (directory / CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
    try:
        save_file(
            _build_tensors(adapter, rank, alpha / rank, lora_bias),
            directory / WEIGHT_NAMES[0],
            metadata={"format": "pt"},
        )
    except SafetensorError as error:
        raise LorascopeError(
            f"The weights could not be written ({summarise_error(error)}); check the free space."
        ) from error
    # safetensors lets only the owner read its files, which would keep out a server that runs as another user.
    shutil.copymode(directory / CONFIG_NAME, directory / WEIGHT_NAMES[0])
    if adapter.added_tokens:
        (directory / ADDED_TOKENS_NAME).write_text(json.dumps(dict(adapter.added_tokens), indent=2) + "\n")
    if adapter.classes:
        (directory / CLASSES_NAME).write_text(json.dumps(adapter.classes, indent=2) + "\n")


def _remove_decoder_prefix(path: str) -> str:
    return path[match.end() :] if (match := _DECODER_PREFIX.match(path)) else path


def _list_targets(adapter: Adapter) -> list[str]:
    """Return suffixes that match each module under its old and its new name.

    A suffix can also match a vision tower's layer, which PEFT then gives a zero update. That would displace the
    layer's replaced tensors, so an adapter with such tensors lists whole paths.
    """
    replaced = {key.rpartition(".")[0] for key in adapter.replacements} - adapter.updates.keys()
    paths = [path for path, update in adapter.updates.items() if not update.parameter]
    suffixes = list(map(_remove_decoder_prefix, paths))
    is_ambiguous = any(path.endswith(tuple(suffixes)) for path in replaced)
    return paths if is_ambiguous else suffixes


def _get_wrapper_path(key: str, adapter: Adapter) -> str:
    """Return the path under which PEFT saves a parameter's factors: one `base_layer` for each later parameter."""
    module, _, name = key.rpartition(".")
    later_names = PARAMETER_ORDER[PARAMETER_ORDER.index(name) + 1 :] if name in PARAMETER_ORDER else ()
    return module + ".base_layer" * sum(f"{module}.{later}" in adapter.updates for later in later_names)


def _build_tensors(adapter: Adapter, rank: int, scale: float, lora_bias: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, original in adapter.updates.items():
        path = _get_wrapper_path(key, adapter) if original.parameter else key
        update = original.rescale(scale).pad_to_rank(rank)
        names = ("lora_embedding_A", "lora_embedding_B") if update.embedding else ("lora_A.weight", "lora_B.weight")
        tensors |= {f"{path}.{name}": factor for name, factor in zip(names, update.get_stored_factors(), strict=True)}
        if lora_bias:
            tensors[f"{path}.lora_B.bias"] = torch.zeros(update.shape[0]) if update.bias is None else update.bias
        if update.magnitude is not None:
            shape = (1, -1, *[1] * len(update.kernel_size)) if update.kernel_size else (-1,)
            tensors[f"{path}.lora_magnitude_vector"] = update.magnitude.view(shape)
    token_rows = adapter.token_rows
    for key, tensor in adapter.replacements.items():
        path, name = split_tensor_key(key)
        if path in adapter.updates:
            path += ".base_layer"
        elif path in token_rows and name != TOKEN_ROWS:
            path += ".token_adapter.base_layer"
        if name != TOKEN_INDICES:
            tensors[f"{path}.{name}"] = tensor.clone()  # Tied weights share storage, which safetensors refuses.
    return {PREFIX + key: tensor.contiguous() for key, tensor in tensors.items()}
