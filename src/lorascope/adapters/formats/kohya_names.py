"""Converts between kohya's module names, which have underscores in place of dots, and diffusers' module paths."""

import re
from collections import defaultdict
from collections.abc import Collection

from lorascope.errors import LorascopeError

_COMPONENTS = {
    "lora_unet": "unet",
    "lora_te": "text_encoder",
    "lora_te1": "text_encoder",
    "lora_te2": "text_encoder_2",
}
# The names of submodules in diffusers' U-Net and in CLIP. Each comes before any other that it starts with.
_SUBMODULE = re.compile(
    r"(?:(?:down|up|transformer)_blocks|mid_block|attentions|resnets|(?:down|up)samplers|attn[12]|to_(?:[qkv]|out)"
    r"|proj_(?:in|out)|ff|net|proj|conv_(?:in|out|shortcut)|conv[12]?|time_emb_proj|(?:time|add)_embedding|linear_[12]"
    r"|text_model|text_projection|encoder|layers|self_attn|(?:[qkv]|out)_proj|mlp|fc[12]|[0-9]+)(?=_|$)"
)


def convert_to_paths(names: Collection[str]) -> dict[str, str]:
    """Return the module path of each name.

    If any name of a component is not diffusers' own, as in SDXL's `input_blocks` and Flux's `double_blocks`, that
    component keeps kohya's names, with dots around its first index: `lora_unet_input_blocks.4.1_proj_in`.
    """
    groups = defaultdict(list)
    for name in names:
        groups[_get_prefix(name)].append(name)
    paths = {}
    for prefix, group in groups.items():
        parts = {name: _SUBMODULE.findall(name, len(prefix)) for name in group}
        is_known = prefix in _COMPONENTS and all("_".join([prefix, *parts[name]]) == name for name in group)
        for name in group:
            kept = re.sub(r"_([0-9]+)_", r".\1.", name, count=1)
            paths[name] = ".".join([_COMPONENTS[prefix], *parts[name]]) if is_known else kept
    return paths


def convert_to_names(paths: Collection[str]) -> dict[str, str]:
    """Return kohya's name of each module path."""
    kept_prefixes = {_get_prefix(path) for path in paths if is_kohya_name(path)}
    prefixes = {component: prefix for prefix, component in _COMPONENTS.items()}
    if not kept_prefixes and not any(path.startswith("text_encoder_2.") for path in paths):
        prefixes["text_encoder"] = "lora_te"  # A pipeline with one text encoder does not number it.
    names = {}
    for path in paths:
        component, _, module = path.partition(".")
        if is_kohya_name(path):
            names[path] = path.replace(".", "_")
        elif component in map(_COMPONENTS.get, kept_prefixes):
            raise LorascopeError(
                f"The adapters name the {component} modules in two layouts, diffusers' and the original model's; "
                "load each in diffusers, save it with save_lora_weights, and merge those files."
            )
        elif component in prefixes:
            names[path] = f"{prefixes[component]}_{module.replace('.', '_')}"
        else:
            raise LorascopeError(
                f"The format 'kohya' has no name for the module {path}; merge only adapters of one model and one "
                "layout, and write diffusers adapters with `format` diffusers."
            )
    return names


def is_kohya_name(path: str) -> bool:
    """Return True if `convert_to_paths` kept kohya's name in `path`."""
    return path.startswith("lora_")


def _get_prefix(name: str) -> str:
    return "_".join(name.split("_")[:2])
