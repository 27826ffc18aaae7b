"""Trains a language model's adapter on responses, optionally distilling a teacher on anchor examples."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import Example
from lorascope.models.backends.packing import split_by_budget
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters, plan_batches
from lorascope.training.losses import compute_cross_entropy

LENGTH_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class LossWeights:
    """The loss weights of each response's first token and of an anchor's later tokens.

    `margins` are subtracted from the target logit of a supervised response's first token and of its later tokens.
    """

    first_token: float = 1
    anchor: float = 1
    margins: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class Anchors:
    """Examples on which the trained adapter should match the predictions of `teacher`. None is the base model."""

    examples: Sequence[Example] = ()
    teacher: Adapter | None = None


def train_on_text(
    model: LanguageModel,
    examples: Sequence[Example],
    config: TrainingConfig,
    *,
    start: Adapter | None = None,
    anchors: Anchors | None = None,
    loss_weights: LossWeights | None = None,
) -> tuple[Adapter, list[float]]:
    """Train `start`, or a new adapter, on the response tokens. Return it with each step's loss."""
    anchors = anchors or Anchors()
    loss_weights = loss_weights or LossWeights()
    start = start or model.create_adapter(config)
    lengths = []
    hasher = hashlib.sha256()
    for example in chain(examples, anchors.examples):
        lengths.append(len(example.prompt) + len(example.response))
        hasher.update(ascii(example).encode())
    teacher_digest = anchors.teacher and anchors.teacher.digest
    checkpoint_key = (model.identity, start.digest, hasher.digest(), len(examples), teacher_digest, loss_weights)
    sample = model.encode_examples(
        [example for part in (examples, anchors.examples) for example in part[:: len(part) // LENGTH_SAMPLE_SIZE + 1]]
    )
    # Batches are sorted by length, so dividing by each batch's token count would overweight short responses.
    token_weight = len(sample) / (config.batch_size * sum(len(row.response) for row in sample))
    trainable = TrainableAdapter(start, model)
    teacher = model.with_adapter(anchors.teacher)
    student = model.with_adapter(trainable.adapter)

    def compute_loss(supervised: list[TokenSequence], anchored: list[TokenSequence]) -> Tensor:
        with torch.no_grad():
            soft_targets = teacher.compute_response_logits(anchored).softmax(-1) if anchored else None
        rows = supervised + anchored
        targets = torch.tensor([token for row in rows for token in row.response], device=model.device)
        row_weights = [1.0] * len(supervised) + [loss_weights.anchor] * len(anchored)
        relative_weights = [
            loss_weights.first_token if position == row.prefix_length else row_weight
            for row, row_weight in zip(rows, row_weights, strict=True)
            for position in range(len(row.response))
        ]
        weights = token_weight * torch.tensor(relative_weights, dtype=torch.float32, device=model.device)
        logits = student.compute_response_logits(rows)
        if any(loss_weights.margins):  # A constant shift has no gradient, so autograd need not track it.
            margins = [
                loss_weights.margins[position != row.prefix_length]
                for row in supervised
                for position in range(len(row.response))
            ]
            logits.data[torch.arange(len(margins)), targets[: len(margins)]] -= logits.new_tensor(margins)
        return compute_cross_entropy(logits, targets, weights, soft_targets)

    def iterate_losses(batch: list[int]) -> Iterator[Tensor]:
        rows = model.encode_examples([examples[i] for i in batch if i < len(examples)])
        boundary = len(rows)
        rows += model.encode_examples([anchors.examples[i - len(examples)] for i in batch if i >= len(examples)])
        for group in split_by_budget([len(row.tokens) for row in rows], model.token_budget.trained):
            yield compute_loss([rows[i] for i in group if i < boundary], [rows[i] for i in group if i >= boundary])

    student.pack_weights(merge=False)
    batches = plan_batches(len(lengths), config, lengths)
    history = fit_parameters(trainable.parameters, iterate_losses, batches, config, checkpoint_key)
    return trainable.detach_adapter(), history
