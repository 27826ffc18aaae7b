"""Trains the adapter and the head of an image or text classifier."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import LabelledSet, TextSet
from lorascope.errors import LorascopeError
from lorascope.models.classifier import ClassifierModel
from lorascope.settings import ImageTrainingConfig, TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters, plan_batches
from lorascope.training.ridge import fit_classifier

# Maps the logits of each trained adapter, and the inputs' indices, to the loss summed over those inputs.
ClassifierLoss = Callable[[Sequence[Tensor], list[int]], Tensor]
MAX_HEAD_TEXTS = 8192


def fit_classifiers[Input](
    model: ClassifierModel[Input],
    starts: Sequence[Adapter],
    inputs: Sequence[Input],
    loss: ClassifierLoss,
    config: TrainingConfig,
    checkpoint_key: object = None,
) -> tuple[list[Adapter], list[float]]:
    """Train adapters and their heads together under one loss. Return them with each step's loss.

    `checkpoint_key` identifies `inputs` and `loss`, and lets an interrupted run resume.
    """
    checkpoint_key = checkpoint_key and (
        checkpoint_key,
        model.identity,
        model.resolution,
        [start.digest for start in starts],
    )
    trainables = [
        TrainableAdapter(start, model, [key for key in model.trainable_keys if key in start.replacements])
        for start in starts
    ]
    encoded = model.encode_inputs(inputs, config.train_scale if isinstance(config, ImageTrainingConfig) else 1)
    chunk_size = max(encoded.batch_size // len(trainables), 1)
    students = [model.with_adapter(trainable.adapter) for trainable in trainables]

    def iterate_losses(batch: list[int]) -> Iterator[Tensor]:
        for offset in range(0, len(batch), chunk_size):
            indices = batch[offset : offset + chunk_size]
            chunk = encoded.select_batch(indices)
            yield loss([student.head(student.forward_features(chunk)) for student in students], indices) / len(batch)

    model.with_adapter(None).pack_weights(merge=False)
    parameters = [parameter for trainable in trainables for parameter in trainable.parameters]
    batches = plan_batches(len(inputs), config, encoded.lengths)
    history = fit_parameters(parameters, iterate_losses, batches, config, checkpoint_key)
    return [trainable.detach_adapter() for trainable in trainables], history


def fit_targets[Input](
    model: ClassifierModel[Input],
    start: Adapter,
    inputs: Sequence[Input],
    targets: Tensor,
    config: TrainingConfig,
    checkpoint_key: object = None,
) -> tuple[Adapter, list[float]]:
    """Return `start` trained on `targets`, and each step's loss.

    `targets` holds labels [inputs], probabilities [inputs, classes], or a reward model's scores [inputs, 1].
    """
    targets = targets.to(model.device)
    loss_function = F.mse_loss if targets.shape[1:] == (1,) else F.cross_entropy

    def compute_loss(logits: Sequence[Tensor], indices: list[int]) -> Tensor:
        return loss_function(logits[0], targets[indices], reduction="sum")

    (adapter,), history = fit_classifiers(model, [start], inputs, compute_loss, config, checkpoint_key)
    return adapter, history


def solve_head[Input](
    model: ClassifierModel[Input], adapter: Adapter, examples: LabelledSet[Input], scale: float = 1
) -> Adapter:
    """Return `adapter` with a head solved by ridge regression on its features."""
    features = model.with_adapter(adapter).compute_features(examples.inputs, scale=scale)
    head = fit_classifier(features, torch.tensor(examples.labels), len(examples.classes), model.has_head_bias)
    return model.replace_head(adapter, *head)


def require_every_class(examples: LabelledSet[Any]) -> None:
    is_text = isinstance(examples, TextSet)
    if empty_classes := sorted(set(range(len(examples.classes))) - set(examples.labels)):
        remedy = "rows in the sample; raise `limit`" if is_text else "images; add some or remove its directory"
        raise LorascopeError(f"The class '{examples.classes[empty_classes[0]]}' has no {remedy}.")
    if len(examples.classes) < 2:
        raise LorascopeError(
            f"There is only one {'label' if is_text else 'class directory'}; a classifier needs at least two."
        )


def train_on_labelled_text(
    model: ClassifierModel[str], examples: TextSet, config: TrainingConfig
) -> tuple[Adapter, list[float]]:
    """Return the adapter and each step's loss. The head starts from a ridge fit, which small tables depend on."""
    require_every_class(examples)
    indices = random.Random(config.seed).sample(range(len(examples)), min(len(examples), MAX_HEAD_TEXTS))
    start = solve_head(model, model.create_classifier(examples.classes, config), examples.select_indices(indices))
    return fit_targets(model, start, examples.texts, torch.tensor(examples.labels), config, examples.compute_digest())
