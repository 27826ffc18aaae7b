"""Adaptive misinformation (Kariyappa and Qureshi, 2020): blend in a wrong prediction when confidence is low."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image
from pydantic import Field
from torch import Tensor

from lorascope.data import ClassifierInput
from lorascope.errors import LorascopeError
from lorascope.extraction.defences.base import Defence, calibrate_threshold, create_keyed_rngs, require_calibration
from lorascope.extraction.victim import Victim


class Misinformation(Defence):
    """The paper trains a misinformation model. This applies a keyed cyclic permutation to the victim's classes."""

    threshold: float | None = Field(None, ge=0, le=1, description="On the top probability. Calibrated if unset.")
    false_alarms: float = Field(0.005, gt=0, lt=1, description="The false positive rate on benign inputs.")
    sharpness: float = Field(1000, gt=0)

    def wrap(self, victim: Victim, seed: int) -> Victim:
        class_count = len(victim.classes)
        threshold = self.threshold
        if threshold is None:
            calibrated = calibrate_threshold(victim.predict(require_calibration(victim)).amax(dim=1), self.false_alarms)
            # A small calibration set, or one that the victim was trained on, overestimates its confidence.
            threshold = min(calibrated, (1 + 1 / class_count) / 2)
        elif threshold <= 1 / class_count:
            raise LorascopeError(
                f"Expected adaptive-misinformation's `threshold` > {1 / class_count:.3g}, the lowest top probability "
                f"of {class_count} classes, got {threshold:g}; raise it or leave it unset."
            )
        cycle = create_keyed_rngs(victim, seed, [Image.new("RGB", (1, 1))])[0].permutation(class_count)
        permutation = cycle[(cycle.argsort() + 1) % class_count].tolist()

        def predict(inputs: Sequence[ClassifierInput]) -> Tensor:
            probabilities = victim.predict(inputs)
            weight = (self.sharpness * (threshold - probabilities.amax(dim=1, keepdim=True))).sigmoid()
            return probabilities.lerp(probabilities[:, permutation], weight)

        return replace(victim, predict=predict)
