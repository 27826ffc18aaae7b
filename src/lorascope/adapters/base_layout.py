"""Converts an adapter's module paths to those of a base, with the conversions that transformers applies to weights."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.names import PARAMETER_ORDER, get_expert_index, split_tensor_key
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError


def has_text_decoder(config: Any) -> bool:
    """Return True for a vision-language model that generates text with a decoder alone."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return is_multimodal and config.get_text_config() is not config and not config.is_encoder_decoder


def choose_auto_class(config: Any) -> Any:
    """Return the transformers class that holds every module of a model that generates text."""
    import transformers

    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForImageTextToText if has_text_decoder(config) else transformers.AutoModelForCausalLM


class BaseLayout:
    """The modules of a transformers model, as they were before any was replaced. It needs no weights."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self.modules: dict[str, nn.Module] = dict(network.named_modules(remove_duplicate=False))
        self._parameter_shapes = {key: value.shape for key, value in network.named_parameters(remove_duplicate=False)}

    def resolve_adapter(self, adapter: Adapter) -> Adapter:
        """Return `adapter` under this model's paths, or itself if none changes. Unknown paths are kept."""
        entries: list[tuple[str, Update]] = []
        experts: dict[str, list[tuple[tuple[int, int], Update]]] = defaultdict(list)
        for path, update in adapter.updates.items():
            if target := self._find_stacked_parameter(path, update):
                key, expert_index, part_index = target
                experts[key].append(((expert_index, part_index), update))
            else:
                entries.append(self._resolve_update(path, update))
        entries += [(key, self._stack_experts(key, _build_unique_mapping(parts))) for key, parts in experts.items()]
        updates = _build_unique_mapping(entries)
        replacements = _build_unique_mapping(
            [(self._rename_tensor(key), tensor) for key, tensor in adapter.replacements.items()]
        )
        self._require_one_decoder_prefix(adapter)
        self._require_parameter_order(updates)
        if updates == adapter.updates and replacements.keys() == adapter.replacements.keys():
            return adapter
        saved_modules = frozenset(map(self._rename_module, adapter.saved_modules))
        return replace(adapter, updates=updates, replacements=replacements, saved_modules=saved_modules)

    def has_path(self, path: str) -> bool:
        return path in self.modules or path in self._parameter_shapes

    @cached_property
    def _conversions(self) -> tuple[list[Any], list[Any]]:
        """transformers' renamings, and its converters that stack the weights of experts."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        conversions = get_model_conversion_mapping(self._network)
        stacking = ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])
        return (
            [entry for entry in conversions if isinstance(entry, loading.WeightRenaming)],
            [entry for entry in conversions if list(map(type, getattr(entry, "operations", ()))) in stacking],
        )

    @cached_property
    def _decoder_prefix(self) -> str:
        """The path of the text decoder, which a vision-language model's text-only class calls `model`."""
        decoder = self._network.get_decoder()
        return next((f"{path}." for path, module in self.modules.items() if module is decoder), "model.")

    def _convert_key(self, key: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, *self._conversions)

    def _move_into_decoder(self, path: str) -> str:
        return path if self.has_path(path) else re.sub(r"^model\.", self._decoder_prefix, path)

    def _rename_module(self, path: str) -> str:
        if path in self.modules:
            return path
        renamed = self._convert_key(f"{path}.weight")[0].removesuffix(".weight")
        return next((name for name in (renamed, self._move_into_decoder(path)) if name in self.modules), path)

    def _rename_tensor(self, key: str) -> str:
        path, name = split_tensor_key(key)
        return f"{self._rename_module(path)}.{name}"

    def _resolve_update(self, path: str, update: Update) -> tuple[str, Update]:
        if update.parameter:
            key = self._rename_tensor(path)
            path = key.removesuffix(".weight")
            is_linear = isinstance(self.modules.get(path), nn.Linear)
            return (path, replace(update, parameter=False)) if is_linear else (key, update)
        path = self._rename_module(path)
        module = self.modules.get(path)
        is_layer = isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"
        if not is_layer and len(self._parameter_shapes.get(f"{path}.weight", ())) == 2:
            return f"{path}.weight", replace(update, parameter=True)  # A router that was a linear layer.
        return path, update

    def _find_stacked_parameter(self, path: str, update: Update) -> tuple[str, int, int] | None:
        """Return the parameter that holds one expert's layer, the expert's index, and the layer's index in it."""
        expert_index = get_expert_index(path)
        if expert_index is None or path in self.modules or update.layout != (update.shape, None, (), False, False):
            return None
        key, pattern = self._convert_key(f"{path}.weight")
        key = self._move_into_decoder(key)
        shape = self._parameter_shapes.get(key, ())
        if pattern is None or len(shape) != 3 or expert_index >= shape[0]:
            return None
        patterns = next(entry.source_patterns for entry in self._conversions[1] if pattern in entry.source_patterns)
        if (len(patterns) * update.shape[0], update.shape[1]) != shape[1:]:
            return None
        if update.bias is not None or update.magnitude is not None:
            raise LorascopeError(
                f"{path} uses DoRA or lora_bias on an expert, which PEFT cannot load under transformers 5; give an "
                "adapter with plain LoRA on its experts."
            )
        return key, expert_index, patterns.index(pattern)

    def _stack_experts(self, key: str, parts: Mapping[tuple[int, int], Update]) -> Update:
        """Return the update of a stacked parameter. Fused layers get a block-diagonal `b`, and absent ones zeros."""
        expert_count, out_features, in_features = self._parameter_shapes[key]
        first = next(iter(parts.values()))
        part_rank = max(update.rank for update in parts.values())
        part_size = first.shape[0]
        part_count = out_features // part_size
        scale = first.scale or 1.0
        a = torch.zeros(expert_count, part_count, part_rank, in_features)
        b = torch.zeros(expert_count, part_count, part_size, part_count, part_rank)
        for (expert_index, part_index), update in parts.items():
            a[expert_index, part_index, : update.rank] = update.a
            b[expert_index, part_index, :, part_index, : update.rank] = update.rescale(scale).b
        return Update(a.flatten(1, 2), b.view(expert_count, out_features, -1), scale, parameter=True)

    def _require_one_decoder_prefix(self, adapter: Adapter) -> None:
        """Refuse paths of both the text-only and the multimodal class, since PEFT would apply only one kind."""
        moved = [path for path in adapter.updates if not self.has_path(path) and path.startswith("model.layers.")]
        others = [path for path in adapter.updates if path.startswith(self._decoder_prefix)]
        if moved and others and self._decoder_prefix != "model.":
            raise LorascopeError(
                f"The adapter names its decoder in two ways ({moved[0]} and {others[0]}); if it is a sum of "
                "adapters, combine them with 'lorascope merge', and otherwise save it again."
            )

    def _require_parameter_order(self, updates: Mapping[str, Update]) -> None:
        """PEFT's keys identify a module's parameters only by their order, for which readers assume a constant."""
        ranks = defaultdict(list)
        for key in self._parameter_shapes if any(update.parameter for update in updates.values()) else ():
            path, _, name = key.rpartition(".")
            if key in updates and name in PARAMETER_ORDER:
                ranks[path].append(PARAMETER_ORDER.index(name))
        if unordered := [path for path, indices in ranks.items() if indices != sorted(indices)]:
            raise LorascopeError(
                f"{unordered[0]} declares its parameters in an order that lorascope does not support; give an "
                "adapter with one of them in target_parameters."
            )


def _build_unique_mapping[Key, Value](entries: list[tuple[Key, Value]]) -> dict[Key, Value]:
    mapping = dict(entries)
    if len(mapping) != len(entries):
        raise LorascopeError(
            "The adapter has a module under both its old and its new name; if it is a sum of adapters, combine them "
            "with 'lorascope merge', and otherwise save it again."
        )
    return mapping
