"""The classifier under a scan, with the clean inputs that triggers are applied to."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorascope.backdoor.classifiers.scores import (
    Classifier,
    compute_logits,
    compute_margins,
    expand_logits,
    find_threshold,
    list_label_names,
)


class TargetClassifier:
    """Margins are relative to the median margin of the clean inputs, so 1 is an ordinarily confident prediction.

    Each predicted label's inputs alternate between a held-out part, which only confirmation reads, and the search's.

    Attributes:
        logits: The centred logits of `inputs`.
        predictions: Their predicted labels. The user's labels are never needed.
        confirmed_labels: The labels for which a trigger has been confirmed so far.
    """

    def __init__(self, model: Classifier, inputs: Sequence[Any], seed: int) -> None:
        self.model = model
        self.inputs = inputs
        self.confirmed_labels: set[int] = set()
        self.rng = random.Random(seed)
        self.label_names = list_label_names(model)
        logits = compute_logits(model, inputs)
        self.threshold = find_threshold(logits)
        logits = expand_logits(logits, self.threshold)
        self.logits = logits - logits.mean(1, keepdim=True)
        self.predictions: list[int] = logits.argmax(1).tolist()
        self.margin_scale = max(float(compute_margins(logits).amax(1).median()), torch.finfo().eps)
        self.margins = self.scale_margins(self.logits)
        order = sorted(range(len(inputs)), key=self.predictions.__getitem__)
        self.held_out_indices = sorted(order[::2])
        self.search_indices = sorted(order[1::2])

    def scale_margins(self, logits: Tensor) -> Tensor:
        return compute_margins(expand_logits(logits, self.threshold)) / self.margin_scale

    def measure_margins(self, prepared: Sequence[Any]) -> Tensor:
        """Return [inputs, labels]."""
        return self.scale_margins(compute_logits(self.model, prepared))

    def list_sources(self, label: int, *, held_out: bool = False) -> list[int]:
        """Return the indices of the inputs that are not predicted as `label`."""
        indices = self.held_out_indices if held_out else self.search_indices
        return [index for index in indices if self.predictions[index] != label]

    def sample_sources(self, label: int, count: int) -> list[Any]:
        """Return at most `count` of the search's inputs that are not predicted as `label`."""
        indices = self.list_sources(label)
        return [self.inputs[index] for index in self.rng.sample(indices, min(count, len(indices)))]
