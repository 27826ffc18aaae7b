"""Data-free model extraction (Truong et al., 2021): a generator maximises the disagreement of clone and victim."""

from collections.abc import Iterator
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from lorascope.adapters import Adapter
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim, recover_logits
from lorascope.models.tasks.image_classification import HEAD_KEYS, VisionModel
from lorascope.training.loop import TrainableAdapter, fit_parameters

LATENT_SIZE = 256
CHANNELS = 32
INITIAL_SIDE = 16


def _build_generator() -> nn.Module:
    """Return a generator of 64-pixel images. It omits the final tanh, because finite differences precede that."""
    stem = [nn.Linear(LATENT_SIZE, CHANNELS * INITIAL_SIDE**2), nn.Unflatten(1, (CHANNELS, INITIAL_SIDE, INITIAL_SIDE))]
    # The order of construction determines the seeded initial weights.
    output = [nn.Conv2d(CHANNELS, 3, 3, padding=1), nn.BatchNorm2d(3, affine=False)]
    blocks: list[nn.Module] = [nn.BatchNorm2d(CHANNELS)]
    for _ in range(2):
        convolution = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        blocks += [nn.Upsample(scale_factor=2), convolution, nn.BatchNorm2d(CHANNELS), nn.LeakyReLU(0.2)]
    return nn.Sequential(*stem, *blocks, *output)


class Dfme(Attack):
    """Finite differences count as queries. `epsilon` is their step per pixel; the paper's would round to 0 in uint8."""

    sources = ("none",)
    modalities = ("image",)
    training_passes: ClassVar[float] = 0.1
    batch_size: int = Field(8, ge=1)
    clone_steps: int = Field(5, ge=1)
    epsilon: float = Field(0.05, gt=0)
    generator_learning_rate: float = Field(5e-4, gt=0)

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        clone = TrainableAdapter(kit.blank(victim.classes), kit.backbone, HEAD_KEYS)
        model = cast("VisionModel", kit.backbone).with_adapter(clone.adapter)

        def compute_disagreement(activations: Tensor) -> Tensor:
            pixels = ((activations.detach().tanh() + 1) * 127.5).round().byte()
            images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels]
            targets = recover_logits(victim.query(images)).to(model.device)
            logits = model.head(model.forward_features(model.preprocess_images(images)))
            return F.l1_loss(logits, targets, reduction="none").mean(1)

        def compute_losses(step: list[int]) -> Iterator[Tensor]:
            size, updates_generator = step
            if updates_generator:
                activations = generator(torch.randn(size, LATENT_SIZE))
                direction = torch.randn_like(activations)
                with torch.no_grad():
                    perturbed = compute_disagreement(activations + self.epsilon * direction)
                    slope = (perturbed - compute_disagreement(activations)).cpu() / self.epsilon
                optimizer.zero_grad()
                activations.backward(-slope.view(-1, 1, 1, 1) * direction / size)
                optimizer.step()
            yield compute_disagreement(generator(torch.randn(size, LATENT_SIZE))).mean()

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(kit.derive_seed("generator"))
            generator = _build_generator()
            optimizer = torch.optim.Adam(generator.parameters(), lr=self.generator_learning_rate)
            fit_parameters(clone.parameters, compute_losses, self._plan_steps(victim.budget), kit.config)
        return clone.detach_adapter()

    def _plan_steps(self, budget: int) -> list[list[int]]:
        """Return each clone step's batch size, and whether a generator step, which costs two batches, precedes it."""
        steps: list[list[int]] = []
        while budget:
            size = min(self.batch_size, budget)
            updates_generator = len(steps) % self.clone_steps == 0 and budget >= 3 * size
            steps.append([size, updates_generator])
            budget -= size * (3 if updates_generator else 1)
        return steps
