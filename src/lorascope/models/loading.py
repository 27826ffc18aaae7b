"""Loads base models from a directory or the Hub, without executing their code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lorascope.adapters import Adapter, Vocabulary
from lorascope.adapters.format import require_runnable
from lorascope.errors import LorascopeError, format_truncated_list, summarise_error
from lorascope.models.hardware import Hardware
from lorascope.models.quantisation import choose_quantisation_options, require_supported_quantisation
from lorascope.runtime.hub import describe_hub_error, limit_hub_timeouts


@contextmanager
def translate_loading_errors(name: str) -> Iterator[None]:
    """Silence transformers' loading reports, and translate its exceptions into a one-line `LorascopeError`."""
    from transformers.utils import logging

    limit_hub_timeouts()
    verbosity = logging.get_verbosity()
    has_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except LorascopeError, MemoryError:
        raise
    except Exception as error:  # Hub, HTTP, JSON and safetensors errors all pass through transformers unwrapped.
        reason = describe_hub_error(error) or f"{summarise_error(error)}; check its name and your network"
        raise LorascopeError(
            f"The model '{name}' could not be loaded: {reason}, or name another copy with `base`."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


def load_config(name: str, revision: str | None = None) -> Any:
    from transformers import AutoConfig

    with translate_loading_errors(name):
        if (Path(name) / "adapter_config.json").exists():
            raise LorascopeError(f"{name} is an adapter and not a base model; name the full model with `base`.")
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    require_supported_quantisation(name, revision, config)
    return config


def load_weights(
    model_class: Any, name: str, *, optional_prefixes: tuple[str, ...] = (), **options: Any
) -> tuple[Any, list[str]]:
    """Return the frozen network, and the keys of its absent weights. Only `optional_prefixes` may be absent."""
    with translate_loading_errors(name):
        # By default, transformers downloads kernels from the Hub and runs them.
        network, loading_info = model_class.from_pretrained(
            name, trust_remote_code=False, use_kernels=False, output_loading_info=True, **options
        )
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith(optional_prefixes)):
        raise LorascopeError(
            f"{name} has no weights for {format_truncated_list(missing)}; name a complete model of this kind."
        )
    return network.eval().requires_grad_(False), sorted(loading_info["missing_keys"])


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    with translate_loading_errors(name):
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_network(hardware: Hardware, model_class: Any, name: str, **options: Any) -> Any:
    """Load the network directly onto its devices, with no complete copy in CPU memory."""
    options |= choose_quantisation_options(load_config(name, options.get("revision")), hardware)
    device_map = "auto" if hardware.spread else {"": hardware.device}
    network, _ = load_weights(model_class, name, dtype=hardware.dtype, device_map=device_map, **options)
    if any(parameter.is_meta for parameter in network.parameters()):
        raise LorascopeError(f"{name} does not fit in the devices' memory; try `precision` nf4.")
    return network


@torch.no_grad()
def extend_vocabulary(name: str, network: Any, tokenizer: Any, vocabulary: Vocabulary) -> list[int]:
    """Add an adapter's tokens and return their ids. In the base, each new token has the mean embedding."""
    from tokenizers import AddedToken

    base_size = len(network.get_input_embeddings().weight)
    added = []
    size = vocabulary.size or max([base_size, *(index + 1 for _, index in vocabulary.added)])
    if vocabulary.size is None and size > max(base_size, len(tokenizer) + len(vocabulary.added)):
        raise LorascopeError(f"The adapter's token id {size - 1} is not the next in {name}; name its base with `base`.")
    if size != base_size:
        with translate_loading_errors(name):
            network.resize_token_embeddings(size, mean_resizing=False)
        network.requires_grad_(False)
        for layer in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            layer.weight[base_size:] = layer.weight[:base_size].mean(0)
    for text, index in vocabulary.added:
        if index >= len(tokenizer):
            tokenizer.add_tokens([AddedToken(text, normalized=False)])
            added.append(index)
        if tokenizer.convert_tokens_to_ids(text) != index or index >= size:
            raise LorascopeError(
                f"The adapter's token '{text[:40]}' cannot have id {index} in {name}; name its base with `base`."
            )
    if vocabulary.size and len(tokenizer) > vocabulary.size:
        raise LorascopeError(
            f"The adapter's embedding is smaller than the vocabulary of {name}; name its true base with `base`."
        )
    return added


def resolve_base(adapter: Adapter, base: str | None = None) -> tuple[str, str | None]:
    """Return the name and revision of the model to run `adapter` on."""
    require_runnable(adapter)
    adapter = adapter.replace_base_model(base) if base else adapter
    if not adapter.base_model:
        raise LorascopeError("The adapter's config names no base model; name it with `base`.")
    return adapter.base_model, adapter.revision


def count_parameters(name: str) -> int:
    """Return the number of parameters, computed from the config without downloading weights."""
    from transformers import AutoModel

    config = load_config(name)
    with translate_loading_errors(name), torch.device("meta"):
        return AutoModel.from_config(config).num_parameters()
