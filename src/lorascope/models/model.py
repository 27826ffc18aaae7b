"""A handle on a loaded base model and one adapter."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from lorascope.adapters import Adapter, Update, get_module_role
from lorascope.errors import LorascopeError
from lorascope.models.backends.lora_linear import LoraLinear
from lorascope.models.backends.network import SharedNetwork
from lorascope.models.hardware import Hardware
from lorascope.records import Skipped
from lorascope.runtime.hub import get_cached_commit
from lorascope.settings import Compute, TrainingConfig

# Packing keeps a second copy of the weights, so it is limited to small models.
MAX_PACKED_PARAMETERS = 1_000_000_000


class Model:
    """Computes with a fixed adapter, or with the base alone. Handles on one base share its weights, on one thread."""

    task_name: ClassVar[str]  # The key in MODEL_TASKS.
    peft_task_type: ClassVar[str | None] = None
    generates_text: ClassVar[bool] = False

    def __init__(self, name: str, revision: str | None, network: Any, hardware: Hardware) -> None:
        self.name = name
        self.revision = get_cached_commit(name, revision)
        self.hardware = hardware
        self.config = network.config
        self._adapter: Adapter | None = None
        self._shared = SharedNetwork(name, network, has_resizable_head=not self.generates_text)
        self.linear_layers = self._shared.linear_layers

    def with_adapter(self, adapter: Adapter | None) -> Self:
        """Return a handle on the same weights that computes with `adapter`, or for None with the base alone."""
        adapter = adapter and self.resolve_adapter(adapter)
        self._shared.apply_adapter(adapter)  # Raises if the adapter does not fit.
        handle = copy(self)
        handle._adapter = adapter
        return handle

    def resolve_adapter(self, adapter: Adapter) -> Adapter:
        """Return `adapter` under this base's module paths, which differ if transformers has renamed or fused some."""
        return self._shared.resolve_adapter(adapter)

    @property
    def adapter(self) -> Adapter | None:
        return self._adapter

    @property
    def network(self) -> Any:
        """The transformers model, with this handle's adapter applied until another handle computes."""
        self._shared.apply_adapter(self._adapter)
        return self._shared.module

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def compute(self) -> Compute:
        """The settings that load another model on the same device, in the same precision."""
        return Compute(device=str(self.device), precision=self.hardware.precision)

    @property
    def identity(self) -> tuple[object, ...]:
        """A cache key that changes whenever the base's outputs could."""
        files = sorted(Path(self.name).resolve().glob("*.*")) if Path(self.name).is_dir() else []
        file_stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return self.name, self.revision, file_stats, "nf4" if self.hardware.nf4 else str(self.hardware.dtype)

    def get_module_device(self, path: str) -> torch.device:
        return self._shared.get_device(path)

    def list_skipped(self) -> list[Skipped]:
        """Return entries for the run record about input that any handle on this base did not process."""
        return []

    def list_unprobed_modules(self, adapter: Adapter) -> list[str]:
        """Return the modules that `adapter` changes and that this task's inputs never reach, such as a vision tower."""
        return []

    def pack_weights(self, *, merge: bool) -> None:
        """Prepare the weights for repeated matmuls. Merging the adapter is faster only over a few dozen passes."""
        self._shared.apply_adapter(self._adapter)
        if self._can_pack_weights:
            for layer in self.linear_layers.values():
                layer.pack_weights(merge, few_rows=self.generates_text)

    @property
    def _can_pack_weights(self) -> bool:
        return self.device.type == "cpu" and self._shared.parameter_count <= MAX_PACKED_PARAMETERS

    def create_adapter(self, config: TrainingConfig) -> Adapter:
        """Return an untrained adapter, initialised as in PEFT: `a` is random and `b` is zero."""
        generator = torch.Generator().manual_seed(config.seed)
        scale = (config.alpha or 2 * config.rank) / config.rank
        updates = {}
        for path, (out_features, in_features) in self._select_layers(config.targets).items():
            a = (2 * torch.rand(config.rank, in_features, generator=generator) - 1) / in_features**0.5
            updates[path] = Update(a, torch.zeros(out_features, config.rank), scale)
        if not updates:
            raise LorascopeError(
                f"{self.name} has no {', '.join(config.targets)} layers to adapt; choose other `targets`."
            )
        name = str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name
        return Adapter(updates, base_model=name, task=self.peft_task_type, conv1d=self._shared.has_conv1d)

    def _select_layers(self, targets: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the linear layers with these roles, or of all if none has a role, as in Mamba."""
        shapes = {
            path: tuple(layer.weight.shape)
            for path, layer in self._shared.layers.items()
            if isinstance(layer, LoraLinear | torch.nn.Linear) and self._is_trainable(path)
        }
        roles = {*targets, *(["qkv"] if set(targets) & set("qkv") else [])}
        if set(map(get_module_role, shapes)) <= {"head", "other"}:
            roles = {"other"}
        return {path: shape for path, shape in shapes.items() if get_module_role(path) in roles}

    def _is_trainable(self, path: str) -> bool:
        """Return True if a new adapter may have an update of the linear layer `path`."""
        return True
