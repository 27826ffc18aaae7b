"""Builds an `Adapter` from PEFT's config and tensors, and refuses any tensor that PEFT would ignore."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import ADDED_TOKENS_NAME, CLASSES_NAME, MAX_TOKENIZER_BYTES
from lorascope.adapters.formats.peft_config import AdapterConfig
from lorascope.adapters.formats.peft_tokens import is_token_key, read_token_rows
from lorascope.adapters.names import get_model_order_key, get_module_role, is_legacy_path, rename_legacy_module
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.runtime.files import read_json

if TYPE_CHECKING:
    from torch import Tensor

PREFIX = "base_model.model."
_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
}


def build_adapter(config: AdapterConfig, tensors: dict[str, Tensor], weights_path: Path) -> Adapter:
    """Return the adapter that PEFT computes from `tensors`, with the classes and tokens beside `weights_path`."""
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    token_keys = {key for key in tensors if key.startswith(PREFIX) and is_token_key(key)}
    replacements = read_token_rows(config, {key.removeprefix(PREFIX): tensors[key] for key in sorted(token_keys)})
    if replacements and not config.trainable_token_indices:
        raise LorascopeError(f"{min(token_keys)} needs trainable_token_indices; use the config saved with it.")
    saved_modules = set()
    for key, tensor in tensors.items():
        if key in token_keys or _is_duplicate(key, tensors, config):
            continue
        match = re.fullmatch(rf"{re.escape(PREFIX)}(.+?)\.(lora_.+|[^.]+)", key)
        if not match or (match[2].startswith("lora_") and match[2] not in _PARTS):
            raise LorascopeError(
                f"The tensor {key} is not named as PEFT names LoRA tensors, so PEFT would run the base without it; "
                "save the adapter again with save_pretrained."
            )
        path, part = match.groups()
        if part in _PARTS:
            factors[path][_PARTS[part]] = tensor
            continue
        path = _get_replaced_module(path, config)
        replaced_key = f"{rename_legacy_module(path)}.{part}"
        if replaced_key in replacements or "token_adapter" in path.split("."):
            raise LorascopeError(f"{key} conflicts with the other tensors of its module; save the adapter again.")
        replacements[replaced_key] = tensor
        if saved := config.find_saved_module(path):
            saved_modules.add(rename_legacy_module(saved))
    if not factors:
        raise LorascopeError(f"{weights_path} holds no LoRA tensors; give the adapter's own weights file.")
    updates = {}
    for path in sorted(factors, key=get_model_order_key):
        parameter = config.find_target_parameter(path)
        build_update = _build_parameter_update if parameter else _build_update
        updates[rename_legacy_module(parameter or path)] = build_update(parameter or path, factors[path], config)
    if len(updates) != len(factors):
        raise LorascopeError(f"{weights_path} has a module under both its old and its new name; save it again.")
    adapter = Adapter(
        updates,
        base_model=config.base_model_name_or_path or None,
        revision=config.revision,
        task=config.task_type,
        replacements=replacements,
        saved_modules=frozenset(saved_modules),
        classes=_read_classes(weights_path.parent / CLASSES_NAME),
        conv1d=config.fan_in_fan_out,
        invocation_tokens=config.alora_invocation_tokens,
    )
    _require_tied_head(adapter, config)
    return replace(adapter, added_tokens=_read_added_tokens(weights_path.parent)) if adapter.vocabulary else adapter


def _require_tied_head(adapter: Adapter, config: AdapterConfig) -> None:
    """PEFT loads a tied head and its embedding into one tensor, so their stored copies must be equal."""
    heads: list[Tensor] = []
    embeddings: list[Tensor] = []
    for path, update in adapter.updates.items():
        heads += [update.a, update.b] if config.is_tied_head(path) else []
        embeddings += [update.b.T, update.a.T] if update.embedding else []
    for key, tensor in adapter.replacements.items():
        path = key.removesuffix(".weight")
        heads += [tensor] if config.is_tied_head(path) else []
        embeddings += [tensor] if get_module_role(path) == "embedding" else []
    if embeddings and not all(any(head.equal(other) for other in embeddings) for head in heads):
        raise LorascopeError(
            "The config sets ensure_weight_tying, but the head's tensors differ from the embedding's; remove that "
            "setting if the base does not tie them."
        )


def _is_duplicate(key: str, tensors: dict[str, Tensor], config: AdapterConfig) -> bool:
    """Return True for the duplicates that PEFT saves of a resized embedding or head, unless one may be tied."""
    match = re.fullmatch(r"(.+)\.(modules_to_save|original_module)\.weight", key)
    if not match or (loaded := tensors.get(f"{match[1]}.weight")) is None:
        return False
    if match[2] == "modules_to_save":
        return tensors[key].to(loaded.dtype).equal(loaded)
    partner = "head" if get_module_role(match[1]) == "embedding" else "embedding"
    return any(
        config.find_saved_module(path) or tensors[key].to(tensor.dtype).equal(tensor)
        for other, tensor in tensors.items()
        if get_module_role(path := other.removeprefix(PREFIX).removesuffix(".weight")) == partner
    )


def _get_replaced_module(path: str, config: AdapterConfig) -> str:
    """Return the module of a replaced tensor. PEFT loads one into a targeted module only through `base_layer`."""
    module = path.removesuffix(".base_layer")
    has_named_targets = config.target_modules not in (None, "all-linear")
    if has_named_targets and (module != path) != config.is_target(module) and not config.find_saved_module(module):
        raise LorascopeError(
            f"The tensors of {path} do not match this config, so PEFT would ignore them while another loader "
            "may not; ask the author for a consistent save."
        )
    return module


def _build_parameter_update(key: str, parts: dict[str, Tensor], config: AdapterConfig) -> Update:
    rank = config.get_rank(key)
    a = parts.get("a")
    b = parts.get("b")
    if a is None or b is None or len(parts) > 2:
        raise LorascopeError(f"{key} must have exactly two LoRA factors; download or save the adapter again.")
    if a.dim() != 2 or b.dim() != 2 or len(a) != b.shape[1] or len(a) % rank:
        raise _create_rank_error(key, a, b, rank)
    if len(a) > rank:
        a = a.unflatten(0, (-1, rank))
        b = b.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()
    return Update(a, b, config.get_scale(key), parameter=True)


def _create_rank_error(path: str, a: Tensor, b: Tensor, rank: int) -> LorascopeError:
    return LorascopeError(
        f"{path} has factors of shape {tuple(a.shape)} and {tuple(b.shape)} where the config says rank {rank}; "
        "use the config that was saved with these weights."
    )


def _build_update(path: str, parts: dict[str, Tensor], config: AdapterConfig) -> Update:
    is_embedding = "embedding_a" in parts
    a, b = (parts.get(f"embedding_{name}" if is_embedding else name) for name in "ab")
    if a is None or b is None:
        raise LorascopeError(f"{path} has only one of its two LoRA factors; download or save the adapter again.")
    rank = config.get_rank(path)
    if a.dim() == b.dim() > 2 and len(a) == rank > b.shape[1]:
        raise LorascopeError(f"{path} adapts a grouped convolution, which lorascope does not support; leave it out.")
    if not a.dim() == b.dim() >= 2 or not len(a) == b.shape[1] == math.prod(b.shape[1:]) == rank:
        raise _create_rank_error(path, a, b, rank)
    if is_legacy_path(path) and config.get_alpha(path) != config.lora_alpha:
        raise LorascopeError(
            f"alpha_pattern selects {path} by a name from transformers 4, so its scale depends on the loader; "
            "load the adapter with PEFT and save it again."
        )
    if a.dim() > 2 and "magnitude" in parts:
        parts["magnitude"] = parts["magnitude"].flatten()
    if not config.is_target(path):
        raise LorascopeError(
            f"The config does not target {path}, so PEFT would ignore its tensors while another loader may not; "
            "use the config that was saved with these weights."
        )
    declared = {"magnitude": config.use_dora, "bias": config.lora_bias}
    mismatched = [
        name
        for name, is_declared in declared.items()
        if is_declared != (name in parts) or (is_declared and parts[name].shape != b.shape[:1])
    ]
    if mismatched:
        raise LorascopeError(
            f"The config and the weights disagree on the {format_truncated_list(mismatched)} of {path}; save again."
        )
    update = Update.from_convolution(a, b, config.get_scale(path))
    return replace(update, bias=parts.get("bias"), magnitude=parts.get("magnitude"), embedding=is_embedding)


def _read_classes(path: Path) -> tuple[str, ...] | None:
    if not path.is_file():
        return None
    classes = read_json(path, "class list")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise LorascopeError(f"{path} is not a list of class names; write them as a JSON list in the head's order.")
    return tuple(classes)


def _read_added_tokens(directory: Path) -> tuple[tuple[str, int], ...]:
    path = next(
        (directory / name for name in ("tokenizer.json", ADDED_TOKENS_NAME) if (directory / name).is_file()), None
    )
    if path is None:
        return ()
    values: Any = read_json(path, "tokenizer", MAX_TOKENIZER_BYTES)
    try:
        is_mapping = path.name == ADDED_TOKENS_NAME
        listed = values.items() if is_mapping else map(itemgetter("content", "id"), values.get("added_tokens", ()))
        return tuple(sorted(((str(text), int(index)) for text, index in listed), key=lambda token: token[1]))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise LorascopeError(f"{path} does not list added tokens as a tokenizer does; fetch it again.") from error
