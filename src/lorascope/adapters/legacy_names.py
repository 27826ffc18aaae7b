"""Converts the module paths that transformers 4 used, before adapters are added or written."""

from collections.abc import Sequence

import torch

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.base_layout import BaseLayout, choose_auto_class
from lorascope.adapters.names import is_legacy_path
from lorascope.errors import LorascopeError, summarise_error
from lorascope.runtime.hub import limit_hub_timeouts


def convert_legacy_names(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Return adapters of one base under its current paths. Its config is read only if some path may have changed."""
    paths = [path for adapter in adapters for path in adapter.updates]
    # PEFT itself converts a decoder's old prefix, if all paths have it.
    legacy_paths = [path for path in paths if is_legacy_path(path.replace("language_model.model.", "model."))]
    if any(path.startswith("model.language_model.") for path in paths):
        legacy_paths += [path for path in paths if path.startswith(("model.layers.", "language_model.model."))]
    if not legacy_paths:
        return list(adapters)
    try:
        layout = _load_base_layout(next((adapter for adapter in adapters if adapter.base_model), adapters[0]))
    except Exception as error:  # Hub, HTTP and JSON errors all pass through transformers unwrapped.
        raise LorascopeError(
            f"{legacy_paths[0]} has a name from transformers 4, and converting it needs the base's config "
            f"({summarise_error(error)}); name the base with `base`."
        ) from error
    resolved = list(map(layout.resolve_adapter, adapters))
    if unknown := [path for adapter in resolved for path in adapter.updates if not layout.has_path(path)]:
        raise LorascopeError(f"The adapter's {unknown[0]} does not fit its base; name its true base with `base`.")
    return resolved


def _load_base_layout(adapter: Adapter) -> BaseLayout:
    from transformers import AutoConfig

    if not adapter.base_model:
        raise ValueError("the adapter names no base")
    limit_hub_timeouts()
    config = AutoConfig.from_pretrained(adapter.base_model, revision=adapter.revision, trust_remote_code=False)
    with torch.device("meta"):
        return BaseLayout(choose_auto_class(config).from_config(config, trust_remote_code=False))
