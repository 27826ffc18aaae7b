"""Trains a classifier's adapter on prepared inputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.backdoor.classifiers.scores import Classifier
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters, plan_batches


def count_epochs(input_count: int, batch_size: int, min_epochs: int, min_steps: int) -> int:
    return max(min_epochs, math.ceil(min_steps / math.ceil(input_count / batch_size)))


def fit_logits(
    model: Classifier,
    start: Adapter,
    prepared: Sequence[Any],
    targets: Tensor,
    config: TrainingConfig,
    *,
    trains_head: bool,
) -> Adapter:
    """Return `start`, trained to minimise the squared error of its logits from `targets` [inputs, outputs]."""
    head_keys = [key for key in model.head_keys if key in start.replacements]
    trainable = TrainableAdapter(start, model, head_keys if trains_head else ())
    return _fit_outputs(model, trainable, prepared, targets, config, applies_head=True)


def fit_features(
    model: Classifier, start: Adapter, prepared: Sequence[Any], targets: Tensor, config: TrainingConfig
) -> Adapter:
    """Return `start`, trained to minimise the squared error of the head's input from `targets` [inputs, features]."""
    return _fit_outputs(model, TrainableAdapter(start, model), prepared, targets, config, applies_head=False)


def _fit_outputs(
    model: Classifier,
    trainable: TrainableAdapter,
    prepared: Sequence[Any],
    targets: Tensor,
    config: TrainingConfig,
    *,
    applies_head: bool,
) -> Adapter:
    student = model.with_adapter(trainable.adapter)
    targets = targets.to(model.device)

    def iterate_losses(indices: list[int]) -> Iterator[Tensor]:
        inputs = [prepared[index] for index in indices]
        if isinstance(model, TextClassifierModel):
            batch: Any = model.pad_tokens(model.tokenize(inputs))
        else:
            batch = torch.stack([pixels.float() for pixels in inputs])
        features = student.forward_features(batch)
        yield ((student.head(features) if applies_head else features) - targets[indices]).square().mean()

    student.pack_weights(merge=False)
    lengths = list(map(len, prepared)) if model.modality == "text" else None
    fit_parameters(trainable.parameters, iterate_losses, plan_batches(len(prepared), config, lengths), config)
    return trainable.detach_adapter()
