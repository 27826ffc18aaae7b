"""The classifier under audit, and the meter that enforces an attack's query budget."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import Modality
from lorascope.models.classifier import ClassifierModel

# Maps images or texts to a CPU tensor with one row per input.
Oracle = Callable[[Sequence[Any]], Tensor]

is_owner_query = ContextVar("is_owner_query", default=False)


@contextmanager
def tag_owner_queries() -> Iterator[None]:
    """Tag the queries in the block as the owner's measurements. A defence responds as usual, but stores none."""
    with is_owner_query.set(True):
        yield


class BudgetExceededError(RuntimeError):
    """An attack exceeded its query budget, which is a bug in the attack."""


@dataclass(frozen=True)
class Victim:
    """The owner's view of the classifier, which a defence may use.

    Attributes:
        classes: The class names, in the order of the probabilities.
        predict: Returns class probabilities.
        predict_second: The same for the second adapter of a dual-LoRA pair.
        embed: Returns the features that the head reads.
        calibration: Inputs from the benign users' distribution.
        key: The secret of keyed defences.
        modality: Whether its inputs are images or texts.
    """

    classes: tuple[str, ...]
    predict: Oracle
    predict_second: Oracle | None = None
    embed: Oracle | None = None
    calibration: Sequence[Any] = ()
    key: bytes = field(default=b"", repr=False)
    modality: Modality = "image"


class _LocalClassifier:
    """`embed` reuses the forward pass of a preceding `predict` on the same sequence of inputs."""

    def __init__(self, model: ClassifierModel[Any], cache: bool) -> None:
        self._model = model
        self._cache = cache
        self._last_batch: tuple[Sequence[Any], Tensor] | None = None

    def embed(self, inputs: Sequence[Any]) -> Tensor:
        batch = self._last_batch
        return batch[1] if batch and batch[0] is inputs else self._model.compute_features(inputs, cache=self._cache)

    @torch.no_grad()
    def predict(self, inputs: Sequence[Any]) -> Tensor:
        self._model.require_head()
        self._last_batch = None
        features = self._model.compute_features(inputs, cache=self._cache)
        self._last_batch = (inputs, features)
        return self._model.head(features.to(self._model.device)).softmax(dim=1).cpu()


def build_victim(model: ClassifierModel[Any], second_adapter: Adapter | None = None, *, cache: bool = True) -> Victim:
    """Return the victim for a handle that carries its adapter. `cache` stores every query's features on disk."""
    model.require_head()
    model.require_classes()
    classes = model.classes or tuple(f"LABEL_{index}" for index in range(model.class_count))
    first = _LocalClassifier(model, cache)
    second = None if second_adapter is None else _LocalClassifier(model.with_adapter(second_adapter), cache).predict
    return Victim(classes, first.predict, second, first.embed, modality=model.modality)


def recover_logits(probabilities: Tensor) -> Tensor:
    """Return mean-centred logits. An omitted class is assigned half the smallest reported probability."""
    is_reported = probabilities > 0
    floor = probabilities.where(is_reported, 1).amin(dim=1, keepdim=True) / 2
    is_hard_label = is_reported.sum(dim=1, keepdim=True) == 1
    logits = probabilities.where(is_reported, floor.where(~is_hard_label, 1e-4)).clamp(min=torch.finfo().tiny).log()
    return logits - logits.mean(dim=1, keepdim=True)


@dataclass(frozen=True)
class MeteredVictim:
    """The attack's view of the victim. Every input passed to `query` counts against `budget`, repeats included."""

    classes: tuple[str, ...]
    budget: int
    query: Oracle
    remaining: Callable[[], int]


class Meter:
    """Counts queries outside the attack, so that the count does not depend on what the attack reports."""

    def __init__(self, victim: Victim, budget: int) -> None:
        self._victim = victim
        self._budget = budget
        self.queries: list[Any] = []
        self.victim_seconds = 0.0

    def create_handle(self) -> MeteredVictim:
        """Return the attack's view. It holds closures, because a bound method would expose the meter."""

        def count_remaining() -> int:
            return self._budget - len(self.queries)

        def query_victim(queries: Sequence[Any]) -> Tensor:
            inputs = list(queries)
            if len(inputs) > count_remaining():
                raise BudgetExceededError(f"The attack sent {len(inputs)} queries with {count_remaining()} remaining.")
            self.queries += inputs
            start = time.perf_counter()
            probabilities = self._victim.predict(inputs) if inputs else torch.zeros(0, len(self._victim.classes))
            self.victim_seconds += time.perf_counter() - start
            return probabilities.detach().clone()

        return MeteredVictim(self._victim.classes, self._budget, query_victim, count_remaining)
