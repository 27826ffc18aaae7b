"""What the kohya and diffusers formats share: one safetensors file, with modules under a pipeline's components."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_types import detect_file_type
from lorascope.adapters.format import IMAGE_GENERATION_TASK
from lorascope.adapters.formats.factors import BASE_KEY, format_base_name
from lorascope.adapters.names import get_model_order_key
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError, summarise_error
from lorascope.runtime.hub import split_revision

if TYPE_CHECKING:
    from torch import Tensor

# The tensors that mark each variant.
_VARIANTS = {
    "LyCORIS LoHa": r"\.hada_",
    "LyCORIS LoKr": r"\.lokr_",
    "LyCORIS LoCon with a Tucker core": r"\.lora_mid\.",
    "LyCORIS GLoRA": r"\.[ab][12]\.weight$",
    "LyCORIS (IA)^3": r"\.on_input$",
    "LyCORIS full or norm differences": r"\.(diff|diff_b|[wb]_norm)$",
    "OFT or BOFT": r"\.b?oft_",
    "DoRA": r"\.(dora_scale|lora_magnitude_vector)",
    "LoRA biases": r"\.lora_(B|up)\.bias$",
    "Control-LoRA": r"^lora_controlnet$",
    "ControlNet-LLLite": r"^lllite_",
    "LyCORIS module names": r"^lycoris_",
    "ComfyUI module names (diffusion_model)": r"^diffusion_model\..*\.lora_",
    "bundled textual inversion embeddings": r"^bundle_emb\.",
}


def read_keys(path: Path) -> list[str]:
    """Return the keys of a safetensors file, and none for any other file."""
    try:
        if detect_file_type(path) == "safetensors":
            with safe_open(path, "numpy") as file:
                return file.keys()
    except SafetensorError:
        pass
    return []


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file. A variant of LoRA is refused by name."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            keys = file.keys()
            if variant := find_variant(keys):
                raise LorascopeError(
                    f"{path} uses {variant}, which lorascope does not support; give a plain kohya or diffusers LoRA."
                )
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except SafetensorError as error:
        raise LorascopeError(f"{path} cannot be read ({summarise_error(error)}); download it again.") from error


def find_variant(keys: Iterable[str]) -> str | None:
    """Return the name of the variant of LoRA that `keys` show, or None."""
    text = "\n".join(key[:1024] for key in keys)
    return next((name for name, pattern in _VARIANTS.items() if re.search(pattern, text, re.MULTILINE)), None)


def build_adapter(updates: Iterable[tuple[str, Update]], metadata: Mapping[str, str]) -> Adapter:
    """Return the adapter with `updates`, each under its component and its module path."""
    modules: dict[str, Update] = {}
    for stored_path, update in updates:
        # transformers 5 dropped `text_model` from one CLIP class. diffusers accepts the longer path for both.
        path = re.sub(r"^(text_encoder(?:_\d)?)\.(?=encoder\.layers\.)", r"\1.text_model.", stored_path)
        if modules.setdefault(path, update) is not update:
            raise LorascopeError(f"The module {path} is stored under two names; save the adapter again.")
    name, revision = split_revision(metadata.get(BASE_KEY, ""))
    ordered = {path: modules[path] for path in sorted(modules, key=get_model_order_key)}
    return Adapter(ordered, base_model=name or None, revision=revision, task=IMAGE_GENERATION_TASK)


def write_file(path: Path, tensors: Mapping[str, Tensor], adapter: Adapter, metadata: Mapping[str, str]) -> None:
    """Write `tensors` with `metadata` and the base of `adapter`."""
    import torch
    from safetensors.torch import save

    base = format_base_name(adapter)
    contiguous = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    # `save_file` would let only the owner read the file.
    path.write_bytes(save(contiguous, {"format": "pt", **metadata, **({BASE_KEY: base} if base else {})}))
