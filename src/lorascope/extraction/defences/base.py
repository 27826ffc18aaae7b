"""The defence interface, keyed randomness and calibration."""

import hmac
import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from lorascope.data import ClassifierInput, hash_image, hash_text, open_picture
from lorascope.errors import LorascopeError
from lorascope.extraction.victim import Victim
from lorascope.settings import Settings

MIN_CALIBRATION_IMAGES = 20


class Defence(Settings):
    """An extraction defence. Fields are its hyperparameters."""

    @abstractmethod
    def wrap(self, victim: Victim, seed: int) -> Victim:
        """Apply the defence, or raise a `LorascopeError` if it cannot protect this victim.

        Args:
            victim: The classifier, with any earlier defences applied.
            seed: Seeds the defence's random choices.

        Returns:
            The defended victim, usually `dataclasses.replace(victim, predict=...)`.
        """


class OutputPerturbation(Defence):
    """A deterministic defence that depends only on the probabilities."""

    @abstractmethod
    def perturb(self, probabilities: Tensor) -> Tensor:
        """Return the values to serve in place of `probabilities`. Both are shaped [inputs, classes]."""

    def wrap(self, victim: Victim, seed: int) -> Victim:
        return replace(victim, predict=lambda inputs: self.perturb(victim.predict(inputs)))


def get_key(victim: Victim, seed: int) -> bytes:
    return victim.key or str(seed).encode()


def create_keyed_rngs(victim: Victim, seed: int, inputs: Sequence[ClassifierInput]) -> list[np.random.Generator]:
    """Return one generator per input, seeded by its content and the key, so a repeated query reveals nothing new."""
    key = get_key(victim, seed)
    digests = (hmac.digest(key, _hash_content(value).encode(), "sha256") for value in inputs)
    return [np.random.default_rng(int.from_bytes(digest)) for digest in digests]


def _hash_content(value: ClassifierInput) -> str:
    """Return a digest that ignores an image's encoding, and a text's letter case and spacing."""
    if isinstance(value, str):
        return hash_text("".join(unicodedata.normalize("NFKC", value).casefold().split()))
    return hash_image(open_picture(value))


def require_calibration(victim: Victim) -> Sequence[ClassifierInput]:
    if len(victim.calibration) < MIN_CALIBRATION_IMAGES:
        raise LorascopeError(
            f"Expected >= {MIN_CALIBRATION_IMAGES} {victim.modality}s in `calibration` for this defence, got "
            f"{len(victim.calibration)}; pass {victim.modality}s like your users'."
        )
    return victim.calibration


def calibrate_threshold(scores: Tensor, false_positive_rate: float) -> float:
    """Return the value that a new score falls below at that rate, or at 1 / (len(scores) + 1) if that is higher."""
    return float(scores.kthvalue(max(int(false_positive_rate * (len(scores) + 1)), 1)).values)
