"""The format of diffusers' `save_lora_weights`: PEFT's tensor names, under each component of a pipeline."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import WEIGHT_NAMES
from lorascope.adapters.format import AdapterFormat
from lorascope.adapters.formats.diffusion_files import build_adapter, read_file, read_keys, write_file
from lorascope.adapters.formats.factors import build_update, require_plain_updates, unify_ranks
from lorascope.adapters.formats.peft_config import BASE_PRESERVING_INITS, AdapterConfig
from lorascope.adapters.formats.tensor_files import read_tensors
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS_NAME = "pytorch_lora_weights.safetensors"
PICKLE_NAME = "pytorch_lora_weights.bin"
METADATA_KEY = "lora_adapter_metadata"
# GPT-2's layers are under `transformer.h`.
_COMPONENT = r"(unet|transformer(?:_2)?(?!\.h\.)|text_encoder(?:_[23])?)"
_KEY = re.compile(_COMPONENT + r"\.([\w.]+?)\.(?:lora_([AB])|lora(?:_linear_layer)?\.(down|up))\.weight", re.ASCII)
# Before it used PEFT, diffusers stored an attention layer's factors in its processor.
_PROCESSOR_MODULE = re.compile(r"\.(?:processor\.)?to_(q|k|v|out)_lora(?=\.(?:down|up)\.weight$)")


class DiffusersFormat(AdapterFormat):
    name = "diffusers"
    file_patterns = ("*.safetensors", PICKLE_NAME)
    is_for_image_generators = True

    def matches_source(self, path: Path) -> bool:
        if path.name in (PICKLE_NAME, *WEIGHT_NAMES):
            return path.name == PICKLE_NAME
        return any(_KEY.fullmatch(_rename_legacy_key(key)) for key in read_keys(path))

    def read_adapter(self, path: Path) -> Adapter:
        tensors, metadata = (read_tensors(path), {}) if path.name == PICKLE_NAME else read_file(path)
        components: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        for key, tensor in tensors.items():
            if not (match := _KEY.fullmatch(_rename_legacy_key(key))):
                kind = "an alpha, which only some diffusers pipelines apply" if key.endswith(".alpha") else "no factor"
                raise LorascopeError(
                    f"The tensor {key} of the diffusers LoRA {path} is {kind}; load the adapter in diffusers and "
                    "save it again with save_lora_weights."
                )
            factor = "a" if (match[3] or match[4]) in ("A", "down") else "b"
            if components[match[1]][match[2]].setdefault(factor, tensor) is not tensor:
                raise LorascopeError(f"The tensor {key} is stored under two names; save the adapter again.")
        if not components:
            raise LorascopeError(f"{path} holds no LoRA tensors; give the adapter's own weights file.")
        updates = []
        for component, modules in components.items():
            config = _parse_config(metadata[METADATA_KEY], component, path) if metadata.get(METADATA_KEY) else None
            updates += [(f"{component}.{name}", _build_update(name, pair, config)) for name, pair in modules.items()]
        return build_adapter(updates, metadata)

    def write_adapter(self, adapter: Adapter, directory: Path) -> None:
        require_plain_updates(adapter, self.name)
        # With a scale of 1 the file needs no metadata, which loaders other than diffusers ignore.
        updates, _ = unify_ranks(adapter, alpha=max(update.rank for update in adapter.updates.values()))
        tensors = {}
        for path, update in updates.items():
            if not re.match(_COMPONENT + r"\.", path):
                raise LorascopeError(
                    f"The format 'diffusers' has no name for the module {path}; merge only adapters of one model and "
                    "one layout, and write kohya adapters with `format` kohya."
                )
            a, b = update.get_stored_factors()
            tensors[f"{path}.lora_A.weight"] = a
            tensors[f"{path}.lora_B.weight"] = b
        write_file(directory / WEIGHTS_NAME, tensors, adapter, {})


def _rename_legacy_key(key: str) -> str:
    if key.startswith("text_encoder"):
        return _PROCESSOR_MODULE.sub(r".\1_proj.lora", key)
    return _PROCESSOR_MODULE.sub(lambda match: ".to_out.0.lora" if match[1] == "out" else f".to_{match[1]}.lora", key)


def _parse_config(text: str, component: str, path: Path) -> AdapterConfig:
    """Return the PEFT config that the metadata `text` holds for `component`."""
    prefix = f"{component}."
    try:
        values = {key.removeprefix(prefix): value for key, value in json.loads(text).items() if key.startswith(prefix)}
    except (AttributeError, RecursionError, ValueError) as error:
        raise LorascopeError(f"The {METADATA_KEY} of {path} is not a JSON object; save the adapter again.") from error
    config = AdapterConfig.parse(values, f"the {METADATA_KEY} of {path}")
    init = config.init_lora_weights
    if config.use_dora or (isinstance(init, str) and init.lower() not in BASE_PRESERVING_INITS):
        variant = "DoRA" if config.use_dora else init
        raise LorascopeError(f"{path} uses {variant}, which lorascope does not support; give a plain diffusers LoRA.")
    return config


def _build_update(module: str, pair: dict[str, Tensor], config: AdapterConfig | None) -> Update:
    update = build_update(module, pair.get("a"), pair.get("b"))
    if config is None:
        return update
    if update.rank != config.get_rank(module):
        raise LorascopeError(
            f"{module} has rank {update.rank}, but the {METADATA_KEY} says {config.get_rank(module)}; save the "
            "adapter again."
        )
    return replace(update, scale=config.get_scale(module))
