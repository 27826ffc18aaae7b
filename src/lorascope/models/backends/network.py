"""A loaded base network, and the application of one adapter at a time to its layers."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorascope.adapters import Adapter, Update, get_module_role
from lorascope.adapters.base_layout import BaseLayout
from lorascope.adapters.names import TOKEN_INDICES, TOKEN_ROWS, split_tensor_key
from lorascope.errors import LorascopeError
from lorascope.models.backends.attention import IMPLEMENTATION as PACKED_ATTENTION
from lorascope.models.backends.kernels import replace_module
from lorascope.models.backends.lora_linear import LoraLinear, QuantisedLoraLinear
from lorascope.models.backends.peft_layers import ModuleUpdates, PeftLayers, find_invocation_offsets
from lorascope.models.hardware import copy_to_device


class SharedNetwork:
    """The mutable state behind all handles on one base. Each handle calls `apply_adapter` before it computes.

    `LoraLinear` computes the update of an ordinary linear layer. Any other module gets stock PEFT's layer.

    Args:
        name: The base's name, for error messages.
        module: The transformers model. Its linear layers are replaced with `LoraLinear`.
        has_resizable_head: Whether an adapter's head may have any number of outputs, as a classifier's may.
    """

    def __init__(self, name: str, module: Any, has_resizable_head: bool) -> None:
        self.module = module
        self.parameter_count: int = module.num_parameters()
        self.has_conv1d = False
        self._name = name
        self._has_resizable_head = has_resizable_head
        self._adapter: Adapter | None = None
        self._originals: list[tuple[nn.Module, str, Any]] = []
        self.layout = BaseLayout(module)
        self._resolved: WeakKeyDictionary[Adapter, Adapter] = WeakKeyDictionary()
        self._moved_updates: WeakKeyDictionary[Update, Update] = WeakKeyDictionary()
        self._peft_layers = PeftLayers()
        self._wrapped_paths: list[str] = []
        self._attention: str = module.config._attn_implementation
        for path, layer in list(module.named_modules()):
            if type(layer) is nn.Linear:
                replace_module(module, path, LoraLinear(layer.weight, layer.bias))
            elif type(layer).__name__ == "Linear4bit":
                self.has_conv1d |= module.config.model_type == "gpt2"
                replace_module(module, path, QuantisedLoraLinear(layer))
            elif type(layer).__name__ == "Conv1D":
                self.has_conv1d = True
                replace_module(module, path, LoraLinear(layer.weight.T, layer.bias))
        self.layers: dict[str, Any] = dict(module.named_modules(remove_duplicate=False))
        self.linear_layers = {path: layer for path, layer in self.layers.items() if isinstance(layer, LoraLinear)}
        module.register_forward_pre_hook(self._set_alora_offsets, with_kwargs=True)

    def resolve_adapter(self, adapter: Adapter) -> Adapter:
        """Return `adapter` under this network's module paths. Repeated calls return the same object."""
        resolved = self._resolved.get(adapter) or self.layout.resolve_adapter(adapter)
        if resolved is not adapter:
            self._resolved[adapter] = resolved
        return resolved

    def apply_adapter(self, adapter: Adapter | None) -> None:
        """Make the layers compute with `adapter`. If it does not fit, raise and leave them as the base's."""
        if adapter is self._adapter:
            return
        self._restore_base()
        if adapter is None:
            return
        try:
            for key, tensor in adapter.replacements.items():
                if split_tensor_key(key)[1] not in (TOKEN_ROWS, TOKEN_INDICES):
                    self._apply_replacement(key, tensor, adapter)
            self._apply_token_rows(adapter)
            self._apply_updates(adapter)
        except BaseException:
            self._restore_base()
            raise
        self._adapter = adapter

    def enable_gradient_checkpointing(self, max_stored_tokens: int = 0) -> None:
        """Recompute each transformer layer's activations in the backward pass of more than `max_stored_tokens`."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in dict.fromkeys(self.layers.values()):
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_checkpointed, layer.forward, max_stored_tokens)

    def _run_checkpointed(
        self, forward: Callable[..., Any], max_stored_tokens: int, *arguments: Any, **options: Any
    ) -> Any:
        if not torch.is_grad_enabled() or (arguments and arguments[0].shape[:-1].numel() <= max_stored_tokens):
            return forward(*arguments, **options)
        adapter = self._adapter
        alora_offsets = self._peft_layers.alora_offsets

        def run_layer(*inputs: Any) -> Any:
            self.apply_adapter(adapter)  # Another handle may have computed between the forward and backward passes.
            self._peft_layers.alora_offsets = alora_offsets
            return forward(*inputs, **options)

        return checkpoint(run_layer, *arguments, use_reentrant=False)

    def _set_alora_offsets(
        self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Take the offsets from the keyword `alora_offsets`, or else from the input, as `PeftModel.forward` does."""
        offsets = options.pop("alora_offsets", None)
        if offsets is None and self._adapter is not None and self._adapter.invocation_tokens:
            input_ids = arguments[0] if arguments else options["input_ids"]
            offsets = find_invocation_offsets(input_ids, self._adapter.invocation_tokens)
        self._peft_layers.alora_offsets = offsets
        return arguments, options

    def _restore_base(self) -> None:
        while self._wrapped_paths:
            path = self._wrapped_paths.pop()
            self.module.set_submodule(path, self.layers[path])
        if self._attention == PACKED_ATTENTION:
            self.module.config._attn_implementation = PACKED_ATTENTION
        while self._originals:
            _set_tensor(*self._originals.pop())
        for layer in self.linear_layers.values():
            if layer.update is not None:
                layer.set_update(None)
        self._adapter = None

    def _swap_tensor(self, layer: nn.Module, name: str, value: Tensor) -> None:
        self._originals.append((layer, name, getattr(layer, name)))
        _set_tensor(layer, name, value)

    def _create_mismatch_error(self, part: str) -> LorascopeError:
        return LorascopeError(f"The adapter's {part} does not fit {self._name}; name its true base with `base`.")

    def _apply_replacement(self, key: str, tensor: Tensor, adapter: Adapter) -> None:
        path, _, name = key.rpartition(".")
        layer = self.layers.get(path)
        original = getattr(layer, name, None)
        if layer is None or not isinstance(original, Tensor):
            raise self._create_mismatch_error(key)
        if isinstance(layer, QuantisedLoraLinear) or original.dtype == torch.int8:
            raise LorascopeError(
                f"The adapter replaces {key}, which is quantised; use an unquantised `base` and a `precision` other "
                "than nf4."
            )
        is_head_or_embedding = get_module_role(path) in ("head", "embedding")
        if self.has_conv1d and isinstance(layer, LoraLinear) and not is_head_or_embedding:
            tensor = tensor.t()
        first_fixed_axis = int(is_head_or_embedding and self._has_resizable_head)
        if tensor.shape[first_fixed_axis:] != original.shape[first_fixed_axis:]:
            raise self._create_mismatch_error(f"{key} of shape {tuple(tensor.shape)}")
        # PEFT copies a saved module, but loads any other tensor in place, and so also into a head tied to it.
        is_shared = is_head_or_embedding and path not in adapter.saved_modules
        value = tensor.to(original.device, original.dtype)
        for owner in self._list_tied_layers(layer, name) if is_shared else [layer]:
            self._swap_tensor(owner, name, value)

    def _list_tied_layers(self, layer: nn.Module, name: str) -> list[nn.Module]:
        """Return the modules, `layer` included, whose parameter `name` has the same storage."""
        address = getattr(layer, name).data_ptr()
        owners = (other for other in dict.fromkeys(self.layers.values()) if other._parameters.get(name) is not None)
        return [other for other in owners if getattr(other, name).data_ptr() == address] or [layer]

    def _apply_token_rows(self, adapter: Adapter) -> None:
        """Replace rows as PEFT does: an embedding's also in a tied head, unless that lists other tokens."""
        rows = adapter.token_rows
        is_tied = len({tuple(token_ids.tolist()) for token_ids, _ in rows.values()}) == 1
        swaps: dict[nn.Module, Tensor] = {}
        # An embedding comes last, so that its rows take precedence in a tied head.
        for path in sorted(rows, key=lambda path: isinstance(self.layers.get(path), nn.Embedding)):
            token_ids, values = rows[path]
            layer = self.layers.get(path)
            if layer is None or not (isinstance(layer, nn.Embedding) or type(layer) is LoraLinear):
                raise self._create_mismatch_error(path)
            weight = layer.weight
            if values.shape[1] != weight.shape[1] or token_ids.max() >= len(weight):
                raise self._create_mismatch_error(f"{path} with token id {int(token_ids.max())}")
            weight = weight.index_copy(0, token_ids.to(weight.device), values.to(weight))
            owners = self._list_tied_layers(layer, "weight") if is_tied and isinstance(layer, nn.Embedding) else [layer]
            swaps |= dict.fromkeys(owners, weight)
        for owner, weight in swaps.items():
            self._swap_tensor(owner, "weight", weight)

    def _apply_updates(self, adapter: Adapter) -> None:
        is_activated = bool(adapter.invocation_tokens)
        if is_activated and self.module.config.is_encoder_decoder:
            raise LorascopeError("PEFT applies aLoRA only to causal language models; check `base`.")
        fallbacks: dict[str, dict[str | None, Update]] = defaultdict(dict)
        for key, original in adapter.updates.items():
            path, name = split_tensor_key(key) if original.parameter else (key, None)
            self._require_matching_shape(key, path, name, original)
            layer = self.layers[path]
            update = self._get_moved_update(original, self.get_device(key))
            if is_activated or update.parameter:
                fallbacks[path][name] = update
            elif isinstance(layer, LoraLinear) and layer.supports_update(update):
                layer.set_update(update)
            elif update.embedding and update.magnitude is None:
                weight = layer.weight
                self._swap_tensor(layer, "weight", (weight + update.compute_delta_weight().T).to(weight.dtype))
            else:
                fallbacks[path][name] = update
        # Inner modules come first, while their paths are still valid.
        for path in sorted(fallbacks, key=len, reverse=True):
            self._wrap_module(path, fallbacks[path], is_activated)
        if is_activated and self._attention == PACKED_ATTENTION:
            self.module.config._attn_implementation = "sdpa"  # A shared prefix may be active in only some rows.

    def _get_moved_update(self, update: Update, device: torch.device) -> Update:
        """Return `update` on `device`. The copy is kept while `update` exists, so switching handles copies nothing."""
        moved = self._moved_updates.get(update)
        if moved is None or moved.a.device != device or update.a.requires_grad:
            moved = self._moved_updates[update] = _move_update(update, device)
        return moved

    def _wrap_module(self, path: str, updates: ModuleUpdates, is_activated: bool) -> None:
        wrapper = self._peft_layers.wrap_module(
            path, self.layout.modules[path], self.layers[path], updates, is_activated
        )
        self.module.set_submodule(path, wrapper)
        self._wrapped_paths.append(path)

    def get_device(self, path: str) -> torch.device:
        """Return the device of the module or parameter `path`, or that of the network if there is none."""
        layer = self.layers.get(path, self.layers.get(path.rpartition(".")[0]))
        if isinstance(layer, LoraLinear):
            return layer.device
        return next(chain(layer.parameters() if layer else (), self.module.parameters())).device

    def _require_matching_shape(self, key: str, path: str, name: str | None, update: Update) -> None:
        layer = self.layers.get(path)
        if isinstance(layer, nn.MultiheadAttention):
            raise LorascopeError(f"{path} adapts a MultiheadAttention, which lorascope cannot run; leave it out.")
        weight = getattr(layer, name or "weight", None)
        if not isinstance(weight, Tensor):
            raise self._create_mismatch_error(key)
        shape = tuple(weight.shape)
        if update.parameter and len(shape) == 3 and getattr(layer, "is_transposed", False):
            shape = shape[0], shape[2], shape[1]
        elif not update.parameter and isinstance(layer, nn.Embedding):
            shape = shape[::-1]
        expected = (*update.b.shape[:-1], update.shape[1] // math.prod(update.kernel_size), *update.kernel_size)
        if shape != expected or (not update.parameter and update.embedding != isinstance(layer, nn.Embedding)):
            raise self._create_mismatch_error(f"{key} of shape {expected}")


def _move_update(update: Update, device: torch.device) -> Update:
    tensors = {
        name: copy_to_device(value.float() if value.dtype == torch.float64 else value, device)  # MPS has no float64.
        for name, value in vars(update).items()
        if isinstance(value, Tensor)
    }
    return replace(update, **tensors)  # type: ignore[arg-type]


def _set_tensor(layer: nn.Module, name: str, value: Tensor | None) -> None:
    # Assigning through `_parameters` keeps a trainable tensor's identity, which the optimiser relies on.
    tensors: dict[str, Any] = layer._buffers if name in layer._buffers else layer._parameters
    tensors[name] = value
    if isinstance(layer, LoraLinear):
        layer.unpack()
