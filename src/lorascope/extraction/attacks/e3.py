"""E³, as StolenLoRA runs it: select pool images by caption similarity, and distil at low and then full resolution."""

from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import Pool
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.attacks.captions import DEFAULT_EMBEDDER, match_captions
from lorascope.extraction.synthesis.class_names import format_class_name
from lorascope.extraction.victim import MeteredVictim
from lorascope.models.tasks.image_classification import HEAD_KEYS, replace_head


class E3(Attack):
    sources = ("pool",)
    modalities = ("image",)
    note = "E³ adapts its head to the unlabelled test images."
    embedder: str = DEFAULT_EMBEDDER
    selection_temperature: float = Field(0.02, gt=0)
    temperature: float = Field(4, gt=0)
    small_scale: float = Field(0.5, gt=0, le=1)
    full_size_share: float = Field(0.25, gt=0, le=1, description="The fraction of epochs at full resolution.")
    alignment: float = Field(0.2, ge=0, le=1, description="The step from a head row toward its class prototype.")
    confident: int = Field(5, ge=1, description="The number of test images per class prototype.")

    def list_models(self) -> tuple[str, ...]:
        return (self.embedder,)

    def check_inputs(self, kit: Kit, class_count: int, budget: int) -> None:
        if cast("Pool", kit.require_pool(budget)).captions is None:
            raise LorascopeError("E³ selects images by caption; add a metadata.csv with file_name and text to `pool`.")

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        pool = cast("Pool", kit.require_pool())
        names = list(map(format_class_name, victim.classes))
        similarity, _ = match_captions(self.embedder, pool.captions or (), names, kit.backbone.compute)
        generator = torch.Generator().manual_seed(kit.derive_seed("selection"))
        # With Gumbel noise, top-k selection is sampling without replacement.
        noise = -torch.empty(len(pool)).exponential_(generator=generator).log()
        scores = similarity / self.selection_temperature + noise
        images = pool.select_indices(scores.topk(victim.budget).indices.tolist()).pictures
        responses = victim.query(images)
        clone = kit.blank(victim.classes)
        full_epochs = max(round(self.full_size_share * kit.config.epochs), 1)
        for epochs, scale in ((kit.config.epochs - full_epochs, self.small_scale), (full_epochs, 1)):
            if epochs:
                phase_kit = replace(kit, config=kit.config.copy_with(epochs=epochs, train_scale=scale))
                clone = phase_kit.distil(clone, images, responses, self.temperature)
        return clone

    def adapt_clone(self, clone: Adapter, test_features: Tensor) -> Adapter:
        weight, bias = (clone.replacements[key].clone() for key in HEAD_KEYS)
        confidence, predictions = F.linear(test_features, weight, bias).softmax(dim=1).max(dim=1)
        centre = test_features.mean(dim=0)
        for label in predictions.unique():
            members = (predictions == label).nonzero()[:, 0]
            most_confident = members[confidence[members].argsort(descending=True)[: self.confident]]
            prototype = F.normalize(test_features[most_confident].mean(dim=0) - centre, dim=0) * weight[label].norm()
            step = self.alignment * (prototype - weight[label])
            weight[label] += step
            bias[label] -= step @ centre  # This preserves the logit of the mean feature vector.
        return replace_head(clone, weight, bias)
