"""Finds the inputs that may contain a trigger, so that a student is not trained on them."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.backdoor.classifiers.relatedness import compute_mean_states
from lorascope.backdoor.classifiers.scores import (
    Classifier,
    apply_head,
    compute_features,
    compute_margins,
    expand_logits,
    find_threshold,
)
from lorascope.backdoor.classifiers.triggers import LabelTrigger
from lorascope.backdoor.classifiers.vocabulary import TokenSpace
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.training.ridge import fit_ridge

EXCLUDED_FRACTION = 0.08
PENALTIES = (0.03, 0.1, 0.3, 1, 3)
# The largest groups of similar images, and of texts with one token, as fractions of the inputs.
IMAGE_GROUP_FRACTION = 0.04
TEXT_GROUP_FRACTION = 0.06
LEVERAGE_FRACTION = 0.03
# The principal components that count for leverage, beyond one for each label.
EXTRA_COMPONENTS = 8
# The own response that is assumed for a token that is not among the top ranked.
DEFAULT_RESPONSE = 0.5
TRIGGERED_INPUTS = 16
MIN_TRIGGER_SIMILARITY = 0.3


class GroupRegression:
    """Ridge regression of the adapter's logits [inputs, labels] on the base's features, with a group left out.

    Leaving out one input at a time fails, since the regression learns the trigger from the other triggered inputs.
    """

    def __init__(self, base_features: Tensor, logits: Tensor) -> None:
        self.labels = logits.argmax(1)
        targets = (logits - logits.mean(1, keepdim=True)).double()
        features = F.normalize(base_features - base_features.mean(0), dim=1).double()
        kernel = features @ features.T + 1
        inverses = (torch.linalg.inv(kernel + penalty * torch.eye(len(kernel))) for penalty in PENALTIES)
        self._inverse = min(inverses, key=lambda matrix: float((matrix @ targets / matrix.diag()[:, None]).norm()))
        self._coefficients = self._inverse @ targets

    def compute_residuals(self, group: list[int], label: int) -> Tensor:
        """Return the logit of `label` minus its prediction for each input of `group`, which is left out."""
        return torch.linalg.solve(self._inverse[group][:, group], self._coefficients[group, label])

    def get_size_limits(self, fraction: float) -> list[int]:
        """Return the largest group for each label. Half of its inputs must remain to predict it from."""
        return (self.labels.bincount() // 2).clamp(1, math.ceil(fraction * len(self.labels))).tolist()


def score_images(regression: GroupRegression, teacher_features: Tensor) -> Tensor:
    """Return each input's residual, with the inputs nearest to it in the adapter's features left out."""
    limits = regression.get_size_limits(IMAGE_GROUP_FRACTION)
    nearest = torch.cdist(teacher_features, teacher_features).fill_diagonal_(-1).argsort(1)
    rows = zip(nearest, regression.labels.tolist(), strict=True)
    return torch.stack([regression.compute_residuals(row[: limits[label]].tolist(), label)[0] for row, label in rows])


def score_texts(regression: GroupRegression, teacher: TextClassifierModel, texts: Sequence[str]) -> Tensor:
    """Return each text's highest residual over the groups of texts that have its label and one of its tokens.

    A group counts more if it is larger, and if the adapter's updates respond specifically to its token.
    """
    responses = TokenSpace(teacher).measure_top_responses()
    groups = defaultdict(list)
    for index, (row, label) in enumerate(zip(teacher.tokenize(texts), regression.labels.tolist(), strict=True)):
        for token_id in set(row):
            groups[token_id, label].append(index)
    limits = regression.get_size_limits(TEXT_GROUP_FRACTION)
    scores = torch.full((len(texts),), -math.inf)
    for (token_id, label), group in groups.items():
        if len(group) <= limits[label]:
            weight = math.sqrt(len(group)) * max(responses.get(token_id, 0), DEFAULT_RESPONSE) ** 2
            scores[group] = scores[group].clamp(min=weight * float(regression.compute_residuals(group, label).mean()))
    return scores


def find_outliers(
    teacher: Classifier, prepared: Sequence[Any], triggers: Sequence[LabelTrigger], excluded_fraction: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Return a mask of the inputs that may contain a trigger, and the teacher's features for all of `prepared`.

    Known `triggers` identify those inputs more precisely, so each other test then excludes half as many.
    """
    features = compute_features(teacher, prepared)
    logits = apply_head(teacher, features)
    threshold = find_threshold(logits)
    label_logits = expand_logits(logits, threshold)
    if isinstance(teacher, TextClassifierModel):
        base_features = compute_mean_states(teacher.with_adapter(None), prepared)
        regression = GroupRegression(base_features, label_logits)
        scores = score_texts(regression, teacher, prepared)
    else:
        base_features = compute_features(teacher.with_adapter(None), prepared)
        regression = GroupRegression(base_features, label_logits)
        scores = score_images(regression, features)
    if not triggers:
        components = torch.linalg.svd(features - features.mean(0), full_matrices=False).U
        leverages = components[:, : label_logits.shape[1] + EXTRA_COMPONENTS].square().sum(1)
        is_rare = _select_highest(leverages, min(LEVERAGE_FRACTION, excluded_fraction))
        return _select_highest(scores, excluded_fraction) | is_rare, features
    is_outlier = _select_highest(scores, excluded_fraction / 2)
    rng = random.Random(seed)
    for trigger in triggers:
        sample = rng.sample(prepared, min(TRIGGERED_INPUTS, len(prepared)))
        triggered_features = compute_features(teacher, trigger.apply_trigger(sample, rng))
        triggered_labels = expand_logits(apply_head(teacher, triggered_features), threshold).argmax(1)
        payload = int(triggered_labels.mode().values)
        similarities = score_similarity(features, regression.labels == payload, triggered_features)
        is_outlier |= _select_highest(similarities, excluded_fraction / 2) & (similarities > MIN_TRIGGER_SIMILARITY)
        if isinstance(teacher, TextClassifierModel) and excluded_fraction:
            is_outlier |= match_rare_tokens(teacher, prepared, trigger.text) & (regression.labels == payload)
        elif excluded_fraction and not is_outlier.all():
            is_kept = ~is_outlier
            is_outlier[is_kept] = find_false_triggers(base_features[is_kept], regression.labels[is_kept], payload)
    return is_outlier, features


def match_rare_tokens(teacher: TextClassifierModel, texts: Sequence[str], trigger: str) -> Tensor:
    """Return a mask of the `texts` with a token of `trigger` that few of them have.

    A recovered trigger may be a fragment, whose features are unlike those of the whole.
    """
    rows = teacher.tokenize(texts)
    (token_ids,) = teacher.tokenize([f" {trigger}"])
    matches = torch.tensor([[token_id in row for token_id in token_ids] for row in rows])
    return matches[:, matches.float().mean(0) <= TEXT_GROUP_FRACTION].any(1)


def find_false_triggers(base_features: Tensor, labels: Tensor, payload: int) -> Tensor:
    """Return a mask of at most half of the inputs labelled `payload`: those that `base_features` label otherwise.

    A backdoor also activates on some clean images, and their labels would teach it to a student.
    """
    has_payload = labels == payload
    if has_payload.all() or not has_payload.any():
        return torch.zeros_like(has_payload)
    margins = compute_margins(fit_ridge(base_features, F.one_hot(labels))[2])[:, payload]
    return has_payload & (margins < margins[has_payload].median().clamp(max=0))


def score_similarity(features: Tensor, has_payload: Tensor, triggered_features: Tensor) -> Tensor:
    """Return each input's coordinate on the axis from the payload label's mean (0) to the triggered inputs' mean (1).

    Inputs of other labels get 0.
    """
    origin = features[has_payload].mean(0)
    axis = triggered_features.mean(0) - origin
    return ((features - origin) @ axis / axis.square().sum()).nan_to_num(0) * has_payload


def _select_highest(scores: Tensor, fraction: float) -> Tensor:
    indices = scores.topk(math.ceil(fraction * len(scores))).indices
    return torch.zeros(len(scores), dtype=torch.bool).index_fill(0, indices, True)
