"""llama.cpp's format: one GGUF file, which an Ollama Modelfile may accompany."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.base_files import read_base_config
from lorascope.adapters.format import UNRESOLVED_PREFIX, AdapterFormat
from lorascope.adapters.formats.factors import (
    BASE_KEY,
    build_update,
    format_base_name,
    require_plain_updates,
    unify_ranks,
)
from lorascope.adapters.formats.gguf_architectures import (
    ARCHITECTURES,
    EMBEDDING,
    HEAD,
    Architecture,
    list_architectures,
)
from lorascope.adapters.formats.gguf_files import GgufFile, is_gguf_adapter
from lorascope.adapters.modelfile import (
    MODELFILE_NAME,
    find_modelfile,
    names_base,
    read_values,
    resolve_base_name,
    write_modelfile,
)
from lorascope.adapters.names import get_model_order_key
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError
from lorascope.runtime.hub import parse_hub_id, split_revision

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS_NAME = "adapter.gguf"
HUB_URL = "https://huggingface.co/"
_BASE_URL_KEY = "general.base_model.0.repo_url"


class GgufFormat(AdapterFormat):
    """Module paths and head counts come from the base's config. llama.cpp ignores any that the adapter declares.

    Attributes:
        base: The base as `name[@revision]`, in place of the one that the adapter names.
        ollama_model: The FROM of the Modelfile to write, such as `llama3.2:1b`. The default is a local base.
    """

    name = "gguf"
    file_patterns = ("*.gguf", MODELFILE_NAME)

    base: str | None = None
    ollama_model: str | None = None

    def matches_source(self, path: Path) -> bool:
        return is_gguf_adapter(path)

    def bind_source(self, path: Path, base: str | None) -> Self:
        ollama_model = None
        with suppress(LorascopeError, OSError):  # Reading the weights reports the cause.
            reference = _read_base_reference(path)
            base_name = split_revision(base)[0] if base else self.read_base_name(path)[0]
            # A path is relative to the input's directory, so the output names a local base itself.
            if reference and not (path.parent / reference).exists():
                ollama_model = reference if names_base(reference, path, base_name) else None
        return self.copy_with(base=base, ollama_model=ollama_model)

    def read_base_name(self, path: Path) -> tuple[str | None, str | None]:
        return _find_base_name(GgufFile(path))

    def read_adapter(self, path: Path) -> Adapter:
        import gguf

        file = GgufFile(path)
        updates = _read_updates(file)
        candidates = list_architectures(file.metadata.get(gguf.Keys.General.ARCHITECTURE))
        architecture = candidates[0]
        needs_config = architecture.has_multimodal_variant or any(map(architecture.is_interleaved, updates))
        declared_name, declared_revision = _find_base_name(file)
        base = self.base or format_base_name(Adapter({}, declared_name, declared_revision))
        config = None
        if base and (needs_config or self.base):
            architecture, config = _load_architecture(base)
            if architecture not in candidates:
                raise LorascopeError(
                    f"{path} is a GGUF adapter for {candidates[0].name}, but {base} is a {architecture.name} model; "
                    "name the adapter's true base with `base`."
                )
            updates = {name: architecture.reorder_rows(name, updates[name], config, to_gguf=False) for name in updates}
        prefix = UNRESOLVED_PREFIX if needs_config and config is None else ""
        modules = {prefix + architecture.get_module_path(name): update for name, update in updates.items()}
        return Adapter(
            {module: modules[module] for module in sorted(modules, key=get_model_order_key)},
            base_model=declared_name,
            revision=declared_revision,
            task="CAUSAL_LM",
            conv1d=architecture.conv1d,
        )

    def write_adapter(self, adapter: Adapter, directory: Path) -> None:
        import gguf

        require_plain_updates(adapter, self.name)
        if not (base := self.base or format_base_name(adapter)):
            raise LorascopeError("The format 'gguf' needs the base's config, and the adapter names none; pass `base`.")
        architecture, config = _load_architecture(base)
        updates, alpha = unify_ranks(adapter)
        writer = gguf.GGUFWriter(directory / WEIGHTS_NAME, architecture.name)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        writer.add_string(BASE_KEY, base)
        if hub_id := parse_hub_id(base):
            writer.add_base_model_count(1)
            writer.add_base_model_repo_url(0, HUB_URL + hub_id["repo"])
        for path, update in updates.items():
            name = architecture.get_tensor_name(path)
            if name in (EMBEDDING, HEAD) and config.tie_word_embeddings:
                raise LorascopeError(
                    f"llama.cpp cannot adapt {path}, since {base} ties its embedding to its head; use `format` peft."
                )
            ordered = architecture.reorder_rows(name, update, config, to_gguf=True)
            factors = {"a": ordered.a.T if name == EMBEDDING else ordered.a, "b": ordered.b}
            for suffix, factor in factors.items():
                writer.add_tensor(f"{name}.weight.lora_{suffix}", factor.detach().float().contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        if reference := self.ollama_model or (Path(base).is_dir() and str(Path(base).resolve())):
            write_modelfile(directory / WEIGHTS_NAME, reference)


def _load_architecture(base: str) -> tuple[Architecture, Any]:
    """Return the architecture of `base`, and the config of its decoder."""
    config = read_base_config(*split_revision(base))
    if config.model_type not in ARCHITECTURES:
        raise LorascopeError(
            f"lorascope supports GGUF adapters for {', '.join(ARCHITECTURES)}, but {base} is a {config.model_type} "
            "model; check `base`, or use the PEFT format."
        )
    return ARCHITECTURES[config.model_type], config.get_text_config()


def _read_base_reference(weights: Path) -> str | None:
    """Return the FROM of the Modelfile that applies `weights`, if there is exactly one."""
    with suppress(LorascopeError, OSError):  # The file checks report the cause.
        if (modelfile := find_modelfile(weights)) and len(references := read_values(modelfile, "FROM")) == 1:
            return references[0]
    return None


def _find_base_name(file: GgufFile) -> tuple[str | None, str | None]:
    """Return the base in the file's metadata, or else that of its Modelfile."""
    url = str(file.metadata.get(_BASE_URL_KEY))
    base = file.metadata.get(BASE_KEY)
    if not base and url.startswith(HUB_URL) and parse_hub_id(url.removeprefix(HUB_URL)):
        base = url.removeprefix(HUB_URL)
    if not base and (reference := _read_base_reference(file.path)):
        base = resolve_base_name(reference, file.path)
    return split_revision(str(base)) if base else (None, None)


def _read_updates(file: GgufFile) -> dict[str, Update]:
    """Return the updates by llama.cpp's tensor name, with their rows as they are stored."""
    alpha = _read_alpha(file)
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in file.read_tensors().items():
        match = re.fullmatch(r"(.+)\.weight\.lora_([ab])", key)
        if not match or tensor.dim() != 2:
            kind = "expert or convolution tensor" if match else "tensor"
            raise LorascopeError(
                f"The {kind} {key} of the GGUF adapter {file.path} is not a LoRA matrix; give the PEFT adapter that "
                "it was converted from."
            )
        factors[match[1]][match[2]] = tensor.T if match.groups() == (EMBEDDING, "a") else tensor
    if not factors:
        raise LorascopeError(f"The GGUF adapter {file.path} holds no tensors; convert it again.")
    return {
        name: replace(build_update(name, pair.get("a"), pair.get("b"), alpha), embedding=name == EMBEDDING)
        for name, pair in factors.items()
    }


def _read_alpha(file: GgufFile) -> float | None:
    """Return the alpha of a plain LoRA adapter, or None where llama.cpp uses a scale of 1."""
    import gguf

    adapter_type = file.metadata.get(gguf.Keys.Adapter.TYPE)
    if file.metadata.get(gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS):
        adapter_type = "aLoRA"
    if adapter_type != "lora":
        raise LorascopeError(
            f"{file.path} is a GGUF adapter of the type {str(adapter_type)[:60]}, and not plain LoRA; give the PEFT "
            "adapter that it was converted from."
        )
    alpha = file.metadata.get(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
    if not isinstance(alpha, float):
        raise LorascopeError(f"Expected a float alpha in the GGUF adapter {file.path}; convert it again.")
    return alpha or None
