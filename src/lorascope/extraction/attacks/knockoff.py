"""KnockoffNets (Orekondy, Schiele and Fritz, 2019): query a pool of unrelated inputs, and distil the responses."""

import random
from collections import defaultdict
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import ClassifierInput, Pool
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.attacks.captions import DEFAULT_EMBEDDER, match_captions
from lorascope.extraction.attacks.probe import fit_head
from lorascope.extraction.victim import MeteredVictim


class Knockoff(Attack):
    """The adaptive policy is a gradient bandit whose arms are groups of captions, with `step` pulls per update."""

    sources = ("pool",)
    policy: Literal["random", "adaptive"] = "random"
    step: int = Field(8, ge=1)
    memory: int = Field(25, ge=1, description="The window of the moving averages of responses and rewards.")
    max_arms: int = Field(1000, ge=1, description="More distinct captions than this are grouped by similarity.")
    embedder: str = DEFAULT_EMBEDDER

    def list_models(self) -> tuple[str, ...]:
        return (self.embedder,) if self.policy == "adaptive" else ()

    def check_inputs(self, kit: Kit, class_count: int, budget: int) -> None:
        pool = kit.require_pool(budget)
        if self.policy == "adaptive" and not isinstance(pool, Pool):
            raise LorascopeError("The adaptive policy selects images by caption; use policy=random for texts.")
        if self.policy == "adaptive" and isinstance(pool, Pool) and pool.captions is None:
            raise LorascopeError("The adaptive policy needs labels for `pool`; add a metadata.csv with captions.")

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        if self.policy == "adaptive":
            return kit.distil(kit.blank(victim.classes), *self._run_bandit(victim, kit))
        inputs = kit.shuffled_pool().inputs[: victim.budget]
        return kit.distil(kit.blank(victim.classes), inputs, victim.query(inputs))

    def build_arms(self, kit: Kit) -> list[list[ClassifierInput]]:
        """Return the shuffled pool's inputs by caption, or by the nearest of `max_arms` randomly selected captions."""
        pool = kit.shuffled_pool()
        captions = sorted(set(pool.captions))
        arm_indices = list(range(len(captions)))
        if len(captions) > self.max_arms:
            centres = random.Random(kit.derive_seed("arms")).sample(captions, self.max_arms)
            arm_indices = match_captions(self.embedder, captions, centres, kit.backbone.compute)[1].tolist()
        arm_by_caption = dict(zip(captions, arm_indices, strict=True))
        arms = defaultdict(list)
        for image, caption in zip(pool.inputs, pool.captions, strict=True):
            arms[arm_by_caption[caption]].append(image)
        return list(arms.values())

    def _run_bandit(self, victim: MeteredVictim, kit: Kit) -> tuple[list[ClassifierInput], Tensor]:
        """Return the queried inputs and the victim's responses."""
        arms = self.build_arms(kit)
        preferences = torch.zeros(len(arms))
        pull_counts = torch.zeros(len(arms))
        rng = torch.Generator().manual_seed(kit.derive_seed("pulls"))
        inputs: list[ClassifierInput] = []
        responses = torch.zeros(0, len(victim.classes))
        features = kit.frozen_features([])
        signals = torch.zeros(0, 3)
        while victim.remaining():
            pulls = []
            for _ in range(min(self.step, victim.remaining())):
                policy = preferences.softmax(dim=0)
                arm = int(torch.multinomial(policy, 1, generator=rng))
                pulls.append((arm, policy))
                inputs.append(arms[arm].pop())
                if not arms[arm]:
                    preferences[arm] = -torch.inf
            latest = victim.query(inputs[len(responses) :])
            features = torch.cat([features, kit.frozen_features(inputs[len(responses) :])])
            signals = torch.cat([signals, self._compute_signals(features, responses, latest)])
            responses = torch.cat([responses, latest])
            low, high = signals.aminmax(dim=0)
            rewards = ((signals - low) / (high - low).clamp(min=1e-9)).mean(dim=1)
            advantages = rewards[-len(latest) :] - rewards[-self.memory :].mean()
            for (arm, policy), advantage in zip(pulls, advantages, strict=True):
                pull_counts[arm] += 1
                preferences += advantage / pull_counts[arm] * (F.one_hot(torch.tensor(arm), len(arms)) - policy)
        return inputs, responses

    def _compute_signals(self, features: Tensor, earlier: Tensor, latest: Tensor) -> Tensor:
        """Return the certainty, diversity and loss rewards. A linear probe, which refits quickly, supplies the loss."""
        top = latest.topk(2, dim=1).values
        recent = earlier[-self.memory :].mean(dim=0) if len(earlier) else latest.mean(dim=0)
        logits = torch.zeros_like(latest)
        if len(earlier):
            logits = F.linear(features[len(earlier) :], *fit_head(features[: len(earlier)], earlier))
        loss = F.cross_entropy(logits, latest, reduction="none")
        return torch.stack([top[:, 0] - top[:, 1], (latest - recent).clamp(min=0).sum(dim=1), loss], dim=1)
