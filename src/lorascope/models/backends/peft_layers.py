"""The stock PEFT backend: PEFT's own layers, for the updates that `LoraLinear` does not compute."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorascope.adapters import Update
from lorascope.errors import LorascopeError, summarise_error
from lorascope.models.backends.lora_linear import LoraLinear

ADAPTER_NAME = "default"
LAYER_NAME = "layer"
# One module's updates by parameter name. The key None stands for an update of the module itself.
type ModuleUpdates = Mapping[str | None, Update]


def find_invocation_offsets(input_ids: Tensor, invocation_tokens: Sequence[int]) -> list[int | None]:
    """Return the number of final tokens in each row that an aLoRA adapter applies to."""
    from peft import LoraConfig
    from peft.tuners.lora.variants import calculate_alora_offsets

    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=list(invocation_tokens))
    return calculate_alora_offsets({ADAPTER_NAME: config}, ADAPTER_NAME, input_ids)  # type: ignore[arg-type, return-value]


def is_rejected_by_peft(network: Any, path: str) -> bool:
    """Return True for a layer that PEFT refuses to adapt, such as one that a Mamba kernel reads directly."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), network, path.rpartition(".")[2])
    except ValueError:
        return True
    return False


class PeftLayers:
    """Wraps modules in PEFT's layers. These read the updates' own tensors, which therefore receive the gradients.

    Attributes:
        alora_offsets: The result of `find_invocation_offsets` for the current forward pass.
    """

    def __init__(self) -> None:
        self.alora_offsets: list[int | None] | None = None
        self._wrappers: dict[object, nn.Module] = {}
        self._updates: dict[str, ModuleUpdates] = {}

    def wrap_module(
        self, path: str, original: nn.Module, current: nn.Module, updates: ModuleUpdates, is_activated: bool
    ) -> nn.Module:
        """Return a module that computes `current` with `updates`, until the next call for `path`.

        Args:
            path: The module's path.
            original: The module as transformers loaded it, by whose class PEFT chooses a layer.
            current: `original`, or the `LoraLinear` that replaced it.
            updates: The module's updates.
            is_activated: Whether they belong to an aLoRA adapter.
        """
        first = next(iter(updates.values()))
        options = {"use_dora": first.magnitude is not None, "lora_bias": first.bias is not None}
        key = path, frozenset(updates), is_activated, *options.values()
        if key not in self._wrappers:
            self._wrappers[key] = self._build_wrapper(path, original, updates, is_activated, options)
            if type(current) is LoraLinear:  # It has the adapter's replaced tensors, and the packed weight.
                self._wrappers[key].base_layer = current
        self._updates[path] = updates
        return self._wrappers[key]

    def _build_wrapper(
        self, path: str, module: nn.Module, updates: ModuleUpdates, is_activated: bool, options: dict[str, Any]
    ) -> nn.Module:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        parent: Any = nn.ModuleDict({LAYER_NAME: module})
        parent.is_loaded_in_4bit = type(module).__name__ == "Linear4bit"
        parent.is_loaded_in_8bit = type(module).__name__ == "Linear8bitLt"
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                config = LoraConfig(
                    r=1,  # `_bind_update` replaces the factors, and PEFT takes the rank from their shapes.
                    target_modules=[LAYER_NAME] if None in updates else [],
                    target_parameters=[f"{LAYER_NAME}.{name}" for name in updates if name],
                    alora_invocation_tokens=[0] if is_activated else None,
                    inference_mode=True,
                    **options,
                )
                inject_adapter_in_model(config, parent, ADAPTER_NAME)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise LorascopeError(
                f"PEFT cannot apply the adapter to {path} ({summarise_error(error)}); check `base`, or leave that "
                "module out."
            ) from error
        layer = parent[LAYER_NAME]
        while isinstance(layer, LoraLayer):
            hook = partial(self._bind_update, path, is_activated)
            layer.register_forward_pre_hook(hook, with_kwargs=True)  # type: ignore[attr-defined]
            layer = layer.base_layer
        return parent[LAYER_NAME]

    def _bind_update(
        self, path: str, is_activated: bool, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Set the layer's tensors before each pass, since they may be copies of factors that are being trained."""
        update = self._updates[path][getattr(layer, "parameter_name", None)]
        a, b = (factor.float() for factor in update.get_stored_factors())
        if update.embedding:
            layer.lora_embedding_A._parameters[ADAPTER_NAME] = a
            layer.lora_embedding_B._parameters[ADAPTER_NAME] = b
        else:
            layer.lora_A[ADAPTER_NAME]._parameters["weight"] = a
            layer.lora_B[ADAPTER_NAME]._parameters["weight"] = b
        if update.bias is not None:
            layer.lora_B[ADAPTER_NAME]._parameters["bias"] = update.bias.float()
        if update.magnitude is not None:
            dora = layer.lora_magnitude_vector[ADAPTER_NAME]
            dora._parameters["weight"] = update.magnitude.float().view(dora.weight.shape)
        layer.scaling[ADAPTER_NAME] = update.scale
        return arguments, options | {"alora_offsets": self.alora_offsets} if is_activated else options
