"""The default attack: queries selected by I-optimal design, and a linear head solved in closed form."""

from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import ClassifierInput, open_picture
from lorascope.extraction.attacks.base import Attack, Kit, QuerySource
from lorascope.extraction.attacks.countermeasures import invert_perturbation, select_consistent
from lorascope.extraction.attacks.no_query import take_labelled_inputs
from lorascope.extraction.attacks.probe import Head, are_hard_labels, compute_shrinkage, fit_head
from lorascope.extraction.clients import tag_clients
from lorascope.extraction.victim import MeteredVictim
from lorascope.training.ridge import fit_classifier

CONFIDENT_FRACTION = 0.25
# Relative to the mean squared feature norm. It models the victim's LoRA, which no head on frozen features can fit.
NOISE_VARIANCE = 0.5
CENTRING_STRENGTH = 0.75


def select_queries(features: Tensor, count: int) -> list[int]:
    """Greedily select the rows that most reduce a linear model's total predictive variance (I-optimal design)."""
    if count >= min(features.shape):  # Any rows then perform about equally, and selection is expensive.
        return list(range(count))
    rows = features.double() / features.double().square().sum(1).mean().sqrt()
    covariance = rows @ rows.T
    selected: list[int] = []
    for _ in range(count):
        reductions = covariance.square().sum(0) / (covariance.diagonal() + NOISE_VARIANCE)
        reductions[selected] = -1
        selected.append(best := int(reductions.argmax()))
        covariance -= torch.outer(covariance[best], covariance[best] / (covariance[best, best] + NOISE_VARIANCE))
    return selected


class Auditor(Attack):
    """To adapt to a defence, `use` filters or corrects the responses, and `repeats` averages several per input."""

    sources = ("images", "pool")
    training_passes: ClassVar[float] = 0
    candidates: int = Field(8, ge=1, description="The number of pool inputs considered per query.")
    use: Literal["all", "top-class", "confident", "consistent", "inverted"] = "all"
    repeats: int = Field(1, ge=1)
    augment: bool = Field(False, description="Alter each repeat slightly, so that a keyed defence samples again.")
    key_count: int = Field(1, ge=1, le=1024, description="The API keys that share the queries, for a local victim.")
    use_labels: bool = Field(True, description="Combine the responses with the attacker's labels.")

    def list_sources(self) -> tuple[QuerySource, ...]:
        return self.sources if self.use_labels else ("images",)  # A pool has no labels to ignore.

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        repeats = min(self.repeats, victim.budget)
        count = victim.budget // repeats
        labels = None
        if self.select_source(kit) == "images":
            labelled = take_labelled_inputs(kit, len(victim.classes), count)
            inputs = labelled.inputs
            labels = torch.tensor(labelled.labels)
        else:
            inputs = kit.shuffled_pool().inputs[
                : count * (self.candidates if count < kit.backbone.feature_count else 1)
            ]
        features = kit.frozen_features(inputs)
        indices = torch.tensor(select_queries(features[: count * self.candidates], count))
        queries = [self._augment_input(inputs[i], repeat) for repeat in range(repeats) for i in indices.tolist()]
        responses = self._query_with_keys(victim, queries).view(repeats, count, -1).mean(0)
        if self.use == "top-class":
            responses = F.one_hot(responses.argmax(dim=1), len(victim.classes)).float()
        elif self.use == "confident":
            confident = responses.amax(dim=1).topk(max(round(CONFIDENT_FRACTION * count), 1)).indices
            indices = indices[confident]
            responses = responses[confident]
        elif self.use == "consistent":
            consistent = select_consistent(features[indices], responses)
            indices = indices[consistent]
            responses = responses[consistent]
        elif self.use == "inverted" and kit.perturb:
            responses = invert_perturbation(responses, kit.perturb, kit.config.seed)
        head = fit_head(features[indices], responses)
        if labels is not None and self.use_labels:
            head = _combine_with_labels(head, features, labels, indices, responses)
        elif labels is None and not are_hard_labels(responses):
            head = _balance_classes(head, features, len(indices))
        return kit.build_clone(victim.classes, *head, features)

    def _query_with_keys(self, victim: MeteredVictim, queries: list[ClassifierInput]) -> Tensor:
        """Send an equal, consecutive part of `queries` with each key, so that the repeats of an image use several."""
        if self.key_count == 1:
            return victim.query(queries)
        responses = []
        for key_index, indices in enumerate(torch.arange(len(queries)).tensor_split(self.key_count)):
            key_queries = [queries[index] for index in indices.tolist()]
            with tag_clients(key_queries, [f"attacker-{key_index}"] * len(key_queries)):
                responses.append(victim.query(key_queries))
        return torch.cat(responses)

    def _augment_input(self, source: ClassifierInput, margin: int) -> ClassifierInput:
        if not (self.augment and margin):
            return source
        if isinstance(source, str):
            return source + "." * margin
        (image := open_picture(source)).thumbnail((512, 512))
        return image.crop((min(margin, image.width - 1), 0, image.width, image.height))


def _balance_classes(head: Head, pool_features: Tensor, query_count: int) -> Head:
    """Return `head` corrected for the class bias that few queries cause, assuming that the pool favours no class."""
    weight, bias = head
    shrinkage = compute_shrinkage(weight, query_count)
    norms = weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
    weight = weight * (norms.mean() / norms) ** shrinkage
    return weight, bias - CENTRING_STRENGTH * shrinkage * F.linear(pool_features, weight, bias).mean(0)


def _combine_with_labels(head: Head, features: Tensor, labels: Tensor, queried: Tensor, responses: Tensor) -> Head:
    """Return a head fitted to all inputs, relabelled by `head` with `labels` as a prior weighted by their accuracy."""
    class_count = responses.shape[1]
    victim_labels = responses.argmax(dim=1)
    error_rate = ((labels[queried] != victim_labels).sum() + 0.5) / (len(queried) + 1)
    prior = torch.where(F.one_hot(labels, class_count).bool(), 1 - error_rate, error_rate / (class_count - 1)).log()
    relabelled = (F.linear(features, *head) + prior).argmax(dim=1).index_put((queried,), victim_labels)
    label_head = fit_classifier(features, relabelled, class_count)
    if are_hard_labels(responses):
        return label_head
    scale = F.linear(features, *head).std() / F.linear(features, *label_head).std().clamp(min=1e-12)
    return (head[0] + scale * label_head[0]) / 2, (head[1] + scale * label_head[1]) / 2
