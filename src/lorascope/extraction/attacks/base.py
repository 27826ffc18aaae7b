"""The attack interface, and the resources and training steps that attacks share."""

import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.data import ClassifierInput, Modality, Pool, TextPool
from lorascope.errors import LorascopeError
from lorascope.extraction.sources import TaskImages
from lorascope.extraction.victim import MeteredVictim
from lorascope.models.classifier import ClassifierModel
from lorascope.runtime.seeding import derive_seed
from lorascope.settings import Settings, TrainingConfig
from lorascope.training.classifiers import fit_classifiers
from lorascope.training.ridge import fit_ridge

QuerySource = Literal["images", "pool", "none"]


@dataclass(frozen=True)
class Kit:
    """The attacker's resources: a public backbone, training settings, inputs of the classes and unrelated inputs.

    For a text victim, `images` and `pool` hold texts. The attribute `inputs` of a set or a pool lists either kind.
    `perturb` is the defence's formula, if it is deterministic. An attacker is assumed to know it, but no secret key.
    An attack adds to `counts` by name, and the audit reports those of each run.
    """

    backbone: ClassifierModel[Any]
    config: TrainingConfig
    images: TaskImages | None = None
    pool: Pool | TextPool | None = None
    perturb: Callable[[Tensor], Tensor] | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def derive_seed(self, stream_name: str) -> int:
        """Return the seed of a named random stream. Only the pool's order uses `config.seed` itself."""
        return derive_seed(self.config.seed, stream_name)

    def derive_config(self, stream_name: str) -> TrainingConfig:
        """Return `config` with the seed of the stream `stream_name`."""
        return self.config.copy_with(seed=self.derive_seed(stream_name))

    def require_images(self, count: int = 0) -> TaskImages:
        """Return the labelled inputs of the classes. Raise if there are fewer than `count`."""
        if self.images is None:
            raise LorascopeError(
                f"This attack needs {self._noun} of the victim's classes; pass `{self._noun}` or `synth`."
            )
        self._check_input_count(self.images.size, count, self._noun)
        return self.images

    def require_pool(self, count: int = 0) -> Pool | TextPool:
        """Return the unrelated inputs. Raise if there are fewer than `count`."""
        if self.pool is None:
            raise LorascopeError(f"This attack needs unrelated {self._noun}; pass `pool`.")
        self._check_input_count(len(self.pool), count, "pool")
        return self.pool

    def shuffled_pool(self) -> Any:
        """Return the `Pool` or `TextPool` in an order fixed by the seed, so a larger budget extends a smaller one."""
        pool = self.require_pool()
        return pool.select_indices(random.Random(self.config.seed).sample(range(len(pool)), len(pool)))

    def blank(self, classes: Sequence[str]) -> Adapter:
        """Return an untrained clone with a head for `classes`."""
        return self.backbone.create_classifier(classes, self.derive_config("initial weights"))

    def build_clone(self, classes: Sequence[str], weight: Tensor, bias: Tensor, features: Tensor) -> Adapter:
        """Return a clone that has only this head, which was fitted to the frozen `features`."""
        if not self.backbone.has_head_bias:  # The bias moves to the direction along which `features` are constant.
            direction, *_ = fit_ridge(features, torch.ones(len(features), 1), has_bias=False)
            weight, bias = weight + bias[:, None] * direction, torch.zeros_like(bias)
        return self.backbone.replace_head(self.blank(classes), weight, bias)

    def distil(
        self, start: Adapter, pictures: Sequence[ClassifierInput], targets: Tensor, temperature: float = 1
    ) -> Adapter:
        """Return `start` trained by cross-entropy on `targets`, one soft label per input (StolenLoRA, eq. 4)."""
        soft_labels = F.normalize(targets ** (1 / temperature), p=1).to(self.backbone.device)

        def compute_loss(logits: Sequence[Tensor], indices: list[int]) -> Tensor:
            return temperature**2 * F.cross_entropy(logits[0] / temperature, soft_labels[indices], reduction="sum")

        return fit_classifiers(self.backbone, [start], pictures, compute_loss, self.derive_config("batches"))[0][0]

    def predict(self, clone: Adapter, pictures: Sequence[ClassifierInput]) -> Tensor:
        """Return the clone's class probabilities, one row per input."""
        return self.backbone.with_adapter(clone).compute_logits(pictures).softmax(dim=1)

    def frozen_features(self, pictures: Sequence[ClassifierInput]) -> Tensor:
        """Return the backbone's features with no adapter, one row per input."""
        return self.backbone.compute_features(pictures, cache=True)

    @property
    def _noun(self) -> str:
        return f"{self.backbone.modality}s"

    def _check_input_count(self, count: int | None, required: int, name: str) -> None:
        if count is not None and count < required:
            raise LorascopeError(
                f"Expected >= {required} {self._noun} in `{name}`, got {count}; lower `budget` or add {self._noun}."
            )


class Attack(Settings):
    """An extraction attack. Fields are its hyperparameters.

    Attributes:
        sources: The query sources that it can use, in order of preference.
        modalities: The kinds of victim that it can attack.
        note: A caveat to print with its results.
    """

    sources: ClassVar[tuple[QuerySource, ...]]
    modalities: ClassVar[tuple[Modality, ...]] = ("image", "text")
    note: ClassVar[str | None] = None

    @property
    def training_passes(self) -> float:
        """The approximate training cost for a study's estimate, in training runs on `budget` images."""
        return 1

    def list_sources(self) -> tuple[QuerySource, ...]:
        """Return those of `sources` that apply with these hyperparameters."""
        return self.sources

    def list_models(self) -> tuple[str, ...]:
        """Return the models that it loads besides the backbone. A study reruns its jobs if one of them changes."""
        return ()

    def select_source(self, kit: Kit) -> QuerySource:
        """Return the first of `sources` that `kit` provides, or else the first."""
        is_available = {"images": kit.images is not None, "pool": kit.pool is not None, "none": True}
        sources = self.list_sources()
        return next((source for source in sources if is_available[source]), sources[0])

    def check_inputs(self, kit: Kit, class_count: int, budget: int) -> None:
        """Raise a `LorascopeError` if `kit` has too few images for `budget`. This runs before any query."""
        if self.select_source(kit) == "images":
            kit.require_images(budget)
        elif self.select_source(kit) == "pool":
            kit.require_pool(budget)

    @abstractmethod
    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        """Clone the victim.

        Args:
            victim: Returns probabilities for at most `victim.budget` inputs.
            kit: The attacker's backbone, images and training steps.

        Returns:
            An adapter with a classifier head, for `kit.backbone`.
        """

    def adapt_clone(self, clone: Adapter, test_features: Tensor) -> Adapter:
        """Return `clone` adapted to the unlabelled test images. An attack that overrides this must set `note`."""
        return clone
