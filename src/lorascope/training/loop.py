"""The optimiser loop. Callers supply the loss."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.errors import LorascopeError
from lorascope.models.model import Model
from lorascope.runtime.progress import track_progress
from lorascope.settings import TrainingConfig
from lorascope.training.checkpoints import Checkpoint

# The parts of one batch's loss. Each is differentiated before the next is built, which bounds peak memory.
Loss = Callable[[list[int]], Iterable[Tensor]]
BATCHES_PER_SORT_WINDOW = 16


class TrainableAdapter:
    """A copy of an adapter in which only the factors, and the replaced tensors in `trained_keys`, take gradients."""

    def __init__(self, start: Adapter, model: Model, trained_keys: Iterable[str] = ()) -> None:
        self.parameters: list[Tensor] = []
        start = model.resolve_adapter(start)

        def make_trainable(tensor: Tensor, path: str) -> Tensor:
            copy = tensor.detach().to(model.get_module_device(path), torch.float32, copy=True)
            self.parameters.append(copy.contiguous().requires_grad_())
            return self.parameters[-1]

        updates = {
            path: u if u.embedding else replace(u, a=make_trainable(u.a, path), b=make_trainable(u.b, path))
            for path, u in start.updates.items()
        }
        replacements = {
            **start.replacements,
            **{key: make_trainable(start.replacements[key], key) for key in trained_keys},
        }
        if not self.parameters:
            raise LorascopeError(
                "The adapter changes only embeddings, which lorascope cannot train; use another adapter."
            )
        self.adapter = replace(start, updates=updates, replacements=replacements)

    def detach_adapter(self) -> Adapter:
        """Return the adapter's current value, detached and on the CPU."""

        def detach_copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True)

        updates = {path: replace(u, a=detach_copy(u.a), b=detach_copy(u.b)) for path, u in self.adapter.updates.items()}
        replacements = {key: detach_copy(tensor) for key, tensor in self.adapter.replacements.items()}
        return replace(self.adapter, updates=updates, replacements=replacements)


def plan_batches(row_count: int, config: TrainingConfig, lengths: Sequence[int] | None = None) -> list[list[int]]:
    """Return shuffled batches of indices for every epoch. With `lengths`, a batch has rows of similar length."""
    rng = random.Random(config.seed)
    batch_size = config.batch_size
    batches = []
    for _ in range(config.epochs):
        order = rng.sample(range(row_count), row_count)
        if lengths is not None:
            window = batch_size * BATCHES_PER_SORT_WINDOW
            order = [
                i
                for start in range(0, row_count, window)
                for i in sorted(order[start : start + window], key=lengths.__getitem__)
            ]
        epoch = [order[start : start + batch_size] for start in range(0, row_count, batch_size)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def compute_learning_rate(step: int, step_count: int, config: TrainingConfig) -> float:
    warmup = math.ceil(config.warmup * step_count)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    progress = (step - warmup) / (step_count - warmup)
    return config.learning_rate * (
        1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    )


def fit_parameters(
    parameters: Sequence[Tensor],
    loss: Loss,
    batches: Iterable[list[int]],
    config: TrainingConfig,
    checkpoint_key: object = None,
) -> list[float]:
    """Minimise with Adam and return each step's loss. A `checkpoint_key` that identifies `loss` enables resuming."""
    batches = list(batches)
    optimizer = torch.optim.Adam(parameters, fused=True)
    with Checkpoint(checkpoint_key, config.model_dump()) if checkpoint_key else nullcontext() as checkpoint:
        history = _restore_training(checkpoint.state, parameters, optimizer) if checkpoint and checkpoint.state else []
        for step in track_progress(range(len(history), len(batches)), "Training"):
            total = 0.0
            with torch.enable_grad():
                for part in loss(batches[step]):
                    part.backward()
                    total += float(part.detach())
            norm = torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm or math.inf)
            if not math.isfinite(total + float(norm)):
                raise LorascopeError(f"Training diverged at step {step + 1}; lower the `learning_rate`.")
            optimizer.param_groups[0]["lr"] = compute_learning_rate(step, len(batches), config)
            optimizer.step()
            optimizer.zero_grad()
            history.append(total)
            if checkpoint and (checkpoint.is_due or len(history) == len(batches)):
                values = [parameter.detach() for parameter in parameters]
                checkpoint.save(values=values, optimizer=optimizer.state_dict(), history=history)
    return history


@torch.no_grad()
def _restore_training(
    state: dict[str, Any], parameters: Sequence[Tensor], optimizer: torch.optim.Optimizer
) -> list[float]:
    for parameter, value in zip(parameters, state["values"], strict=True):
        parameter.copy_(value)
    optimizer.load_state_dict(state["optimizer"])
    return state["history"]
