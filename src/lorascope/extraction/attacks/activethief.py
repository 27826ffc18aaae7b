"""ActiveThief (Pal et al., 2020): in each round, train a clone and use it to select the next pool queries."""

import math
import random
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim


def select_k_centers(candidates: Tensor, centres: Tensor, count: int) -> list[int]:
    """Return the indices of `count` candidates, each the farthest from `centres` and the earlier selections."""
    distances = torch.cdist(candidates, centres).amin(dim=1)
    selected = []
    for _ in range(count):
        selected.append(index := int(distances.argmax()))
        distances = torch.minimum(distances, (candidates - candidates[index]).norm(dim=1))
        distances[index] = -1
    return selected


class ActiveThief(Attack):
    """Each round trains from scratch for a fixed number of epochs, so no queries go to a validation set."""

    sources = ("pool",)
    strategy: Literal["entropy", "k-center"] = "entropy"
    seed_share: float = Field(0.2, gt=0, le=1, description="The fraction of the budget that is queried at random.")
    rounds: int = Field(4, ge=1)
    candidates: int = Field(20_000, ge=1, description="The maximum number of inputs ranked per round.")

    @property
    def training_passes(self) -> float:
        return (self.rounds + 1) * (1 + self.seed_share) / 2

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        pool = kit.shuffled_pool()
        rng = random.Random(kit.derive_seed("candidates"))
        queried = list(range(math.ceil(self.seed_share * victim.budget)))
        responses = victim.query(pool.select_indices(queried).inputs)
        round_budget = math.ceil(victim.remaining() / self.rounds)
        while True:
            clone = kit.distil(kit.blank(victim.classes), pool.select_indices(queried).inputs, responses)
            if not (count := min(round_budget, victim.remaining())):
                return clone
            unqueried = sorted(set(range(len(pool))) - set(queried))
            candidates = rng.sample(unqueried, min(max(self.candidates, count), len(unqueried)))
            predicted = kit.predict(clone, pool.select_indices(candidates).inputs)
            if self.strategy == "entropy":
                selected = torch.special.entr(predicted).sum(dim=1).topk(count).indices.tolist()
            else:
                selected = select_k_centers(predicted, kit.predict(clone, pool.select_indices(queried).inputs), count)
            queried += [candidates[index] for index in selected]
            responses = torch.cat([responses, victim.query(pool.select_indices(queried[-count:]).inputs)])
