"""The interface that image and text classifiers share: a feature extractor, and one linear head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from lorascope.adapters import Adapter
from lorascope.data import ClassifierInput, Modality, hash_input
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.models import feature_cache
from lorascope.models.backends.lora_linear import LoraLinear
from lorascope.models.hardware import Hardware
from lorascope.models.model import Model
from lorascope.runtime.files import hash_values
from lorascope.settings import TrainingConfig


@dataclass(frozen=True)
class EncodedInputs:
    """Inputs that are preprocessed once, for repeated passes.

    Attributes:
        select_batch: Maps indices to the argument of `forward_features`.
        batch_size: The most inputs for one pass.
        lengths: Each input's token count, if they differ.
    """

    select_batch: Callable[[list[int]], Any]
    batch_size: int
    lengths: Sequence[int] | None = None


class ClassifierModel[Input](Model, ABC):
    """A classifier whose logits are `head(forward_features(batch))`. A reward model has one output.

    Attributes:
        head_path: The module path of the last linear layer.
        head_keys: The keys of that layer's weight, and of its bias if it has one.
        untrained_keys: The tensors that the base's checkpoint lacks, which an adapter must supply.
    """

    modality: ClassVar[Modality]
    resolution: int | None = None

    def __init__(
        self,
        name: str,
        revision: str | None,
        network: Any,
        hardware: Hardware,
        head_path: str,
        untrained_keys: Sequence[str],
    ) -> None:
        network.get_submodule(head_path).float()
        super().__init__(name, revision, network.to(hardware.device), hardware)
        self._head: LoraLinear = network.get_submodule(head_path)
        self.head_path = head_path
        self.head_keys = tuple(f"{head_path}.{name}" for name, _ in self._head.named_parameters())
        self.untrained_keys = tuple(untrained_keys)
        self.feature_count = self._head.weight.shape[1]
        # PEFT saves every module whose name ends in `classifier`, such as DistilBERT's `pre_classifier`.
        self._hidden_head = {
            key: tensor.detach().to("cpu", torch.float32)
            for key, tensor in network.named_parameters()
            if key not in self.head_keys and (key in untrained_keys or key.partition(".")[0].endswith("classifier"))
        }
        # Trained tensors are fp32. A layer in bf16 would compute with a copy that the optimiser does not update.
        for path in {key.rpartition(".")[0] for key in self._hidden_head}:
            network.get_submodule(path).float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        network.set_submodule(head_path, nn.Identity())

    def hash_input(self, value: Input) -> str:
        """Return the SHA-256 of an input."""
        return hash_input(cast("ClassifierInput", value))

    @abstractmethod
    def encode_inputs(self, inputs: Sequence[Input], scale: float = 1) -> EncodedInputs:
        """Preprocess `inputs`. `scale` resizes images, and has no effect on text."""

    @abstractmethod
    def forward_features(self, batch: Any) -> Tensor:
        """Return the head's input for a preprocessed batch, in fp32, with gradients."""

    @abstractmethod
    def _iterate_batches(self, inputs: Sequence[Input], scale: float) -> Iterator[tuple[Sequence[int], Any]]:
        """Yield batches that cover `inputs` once, each after its indices."""

    def head(self, features: Tensor) -> Tensor:
        """Return the classifier's logits for `features`, under this handle's adapter."""
        self._shared.apply_adapter(self.adapter)
        return self._head(features)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the head's outputs, where the adapter or the base records them."""
        if self.adapter is not None and (self.adapter.classes or self.head_keys[0] in self.adapter.replacements):
            return self.adapter.classes
        labels = self.config.id2label
        names = tuple(labels[index] for index in sorted(labels))
        return None if names[0] == "LABEL_0" else names

    @property
    def class_count(self) -> int:
        self._shared.apply_adapter(self.adapter)
        return self._head.weight.shape[0]

    @property
    def has_base_features(self) -> bool:
        """Whether the adapter changes nothing below the head."""
        return self._hash_feature_extractor() is None

    @property
    def has_head_bias(self) -> bool:
        return len(self.head_keys) == 2

    @property
    def trainable_keys(self) -> tuple[str, ...]:
        """The keys of the head and of the hidden layers that are saved with it."""
        return (*self.head_keys, *self._hidden_head)

    def require_head(self) -> None:
        replacements = self.adapter.replacements if self.adapter is not None else {}
        if missing := [key for key in self.untrained_keys if key not in replacements]:
            modules = sorted(set(map(_get_saved_module, missing)))
            raise LorascopeError(
                f"Neither the adapter nor {self.name} has a trained classifier head "
                f"({format_truncated_list(missing)}), so its predictions would be random; save the adapter again "
                f"with modules_to_save={modules}."
            )

    def require_classes(self) -> None:
        if self.class_count < 2:
            raise LorascopeError(
                "Expected a head with >= 2 classes, got one output, as of a reward model; it has no class "
                "probabilities to measure."
            )

    def replace_head(self, adapter: Adapter, weight: Tensor, bias: Tensor) -> Adapter:
        """Return `adapter` with this head. `bias` must be zero unless `has_head_bias`."""
        if not self.has_head_bias and bias.any():
            raise ValueError(f"Expected a zero bias, since {self.head_path} of {self.name} has none.")
        head = dict(zip(self.head_keys, (weight, bias), strict=False))
        replacements = {**self._hidden_head, **adapter.replacements, **head}
        saved_modules = adapter.saved_modules | set(map(_get_saved_module, self.trainable_keys))
        return replace(adapter, replacements=replacements, saved_modules=saved_modules)

    def create_classifier(self, classes: Sequence[str], config: TrainingConfig) -> Adapter:
        """Return an untrained adapter with a small random head."""
        generator = torch.Generator().manual_seed(config.seed)
        weight = 0.002 * torch.randn(len(classes), self.feature_count, generator=generator)
        adapter = self.replace_head(self.create_adapter(config), weight, torch.zeros(len(classes)))
        return replace(adapter, classes=tuple(classes))

    @torch.no_grad()
    def compute_features(self, inputs: Sequence[Input], *, scale: float = 1, cache: bool = False) -> Tensor:
        """Return the head's input for `inputs`, on the CPU. `cache` stores it on disk for later runs."""
        if not inputs:
            return torch.zeros(0, self.feature_count)
        keys = self._build_cache_keys(inputs, scale) if cache else [str(index) for index in range(len(inputs))]
        features = feature_cache.load_features(keys) if cache else {}
        missing = {key: value for key, value in zip(keys, inputs, strict=True) if key not in features}
        if missing:
            self.pack_weights(merge=len(missing) >= 256)
            missing_keys = list(missing)
            for indices, batch in self._iterate_batches(list(missing.values()), scale):
                vectors = self.forward_features(batch).cpu()
                computed = {missing_keys[index]: vector for index, vector in zip(indices, vectors, strict=True)}
                features |= computed
                if cache:
                    feature_cache.store_features(computed)
        return torch.stack([features[key] for key in keys])

    @torch.no_grad()
    def compute_logits(self, inputs: Sequence[Input], *, cache: bool = False) -> Tensor:
        self.require_head()
        return self.head(self.compute_features(inputs, cache=cache).to(self.device)).cpu()

    def _build_cache_keys(self, inputs: Sequence[Input], scale: float) -> list[str]:
        model_key = hash_values(self.identity, self.resolution, scale, self._hash_feature_extractor())
        return [f"{model_key[:32]}{self.hash_input(value)[:32]}" for value in inputs]

    def _hash_feature_extractor(self) -> str | None:
        """Return the digest of the adapter's part below the head, or None if the features are the base's."""
        if self.adapter is None:
            return None
        updates = {path: update for path, update in self.adapter.updates.items() if path != self.head_path}
        replacements = {
            key: tensor
            for key, tensor in self.adapter.replacements.items()
            if key not in self.head_keys and tensor is not self._hidden_head.get(key)
        }
        is_changed = any(u.b.any() or u.bias is not None or u.magnitude is not None for u in updates.values())
        return (
            replace(self.adapter, updates=updates, replacements=replacements).digest
            if is_changed or replacements
            else None
        )


def _get_saved_module(key: str) -> str:
    """Return the entry of PEFT's `modules_to_save` that holds the tensor `key`."""
    return "classifier" if key.startswith("classifier.") else key.rpartition(".")[0]
