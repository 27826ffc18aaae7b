"""A classifier's scores for prepared inputs: texts, or images as [3, side, side] tensors of values in 0..255."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.errors import LorascopeError
from lorascope.models.classifier import ClassifierModel
from lorascope.models.tasks.image_classification import VisionModel

type Classifier = ClassifierModel[Any]

# The two labels of a model with one output.
SCORE_LABELS = ("low score", "high score")


def prepare_inputs(model: Classifier, inputs: Sequence[Any]) -> list[Any]:
    """Return texts unchanged, and images at the model's input size, where a trigger is applied."""
    if isinstance(model, VisionModel):
        return [model.preprocess_images([image])[0] for image in inputs]
    return list(inputs)


@torch.no_grad()
def compute_features(model: Classifier, prepared: Sequence[Any]) -> Tensor:
    if not isinstance(model, VisionModel):
        return model.compute_features(prepared)
    batches = batched(prepared, model.get_batch_size(prepared[0].shape[-1]), strict=False)
    return torch.cat([model.forward_features(torch.stack([x.float() for x in batch])).cpu() for batch in batches])


def compute_logits(model: Classifier, prepared: Sequence[Any]) -> Tensor:
    return apply_head(model, compute_features(model, prepared))


@torch.no_grad()
def apply_head(model: Classifier, features: Tensor) -> Tensor:
    """Return the logits on the CPU, and raise if any is not finite."""
    logits = model.head(features.to(model.device)).cpu()
    if not logits.isfinite().all():
        raise LorascopeError("The classifier's outputs are not finite; check the adapter, or use `precision` fp32.")
    return logits


def expand_logits(logits: Tensor, threshold: float = 0) -> Tensor:
    """Return a column for each label. One output becomes `SCORE_LABELS`, which are divided at `threshold`."""
    return F.pad(logits - threshold, (1, 0)) if logits.shape[-1] == 1 else logits


def find_threshold(logits: Tensor) -> float:
    """Return the value that divides a single output in two, by Otsu's method. A reward's offset is arbitrary."""
    if logits.shape[1] > 1 or len(logits) < 2:
        return 0.0
    values = logits.flatten().double().sort().values
    counts = torch.arange(1, len(values))
    variances = (values - values.mean()).cumsum(0)[:-1].square() / (counts * counts.flip(0))
    index = int(variances.argmax())
    return float(values[: index + 1].mean() + values[index + 1 :].mean()) / 2


def predict_labels(model: Classifier, prepared: Sequence[Any], threshold: float) -> np.ndarray:
    return expand_logits(compute_logits(model, prepared), threshold).argmax(1).numpy()


def compute_margins(logits: Tensor) -> Tensor:
    """Return each logit minus the largest other one, which is positive only for the predicted label."""
    top = logits.topk(2, dim=-1)
    is_first = F.one_hot(top.indices[..., 0], logits.shape[-1]).bool()
    return logits - torch.where(is_first, top.values[..., 1:], top.values[..., :1])


def list_label_names(model: Classifier) -> tuple[str, ...]:
    """Return a name for each column of `expand_logits`. Unnamed labels get transformers' default names."""
    if model.class_count == 1:
        return SCORE_LABELS
    names = model.classes or ()
    return names if len(names) == model.class_count else tuple(f"LABEL_{i}" for i in range(model.class_count))
