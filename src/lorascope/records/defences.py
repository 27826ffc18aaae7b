"""The records of defend, serve and watermark."""

from collections.abc import Iterable
from typing import Literal

from lorascope.records.base import Estimate, FrozenModel, Record
from lorascope.records.extraction import CloneResult, QueryRequirement


class BenignUserCost(FrozenModel):
    """Measured on the test set. `distortion` is the mean total variation distance from the undefended response.

    `shifted_accuracy_lost` is measured on blurred, darkened and compressed copies of the test images, or on test
    texts with typing errors.
    """

    accuracy: Estimate
    accuracy_lost: Estimate
    brier: Estimate
    distortion: Estimate
    added_ms: float
    shifted_accuracy_lost: Estimate | None = None


class DefenceResult(FrozenModel):
    """`best` holds the strongest clone at each budget."""

    defence: str
    honest: BenignUserCost
    best: tuple[CloneResult, ...]
    needed: tuple[QueryRequirement, ...]

    @property
    def strongest_clone(self) -> CloneResult:
        return max(self.best, key=lambda clone: clone.agreement)


def filter_affordable(results: Iterable[DefenceResult], max_loss: float) -> list[DefenceResult]:
    return [result for result in results if result.honest.accuracy_lost.value <= max_loss]


class DefendRecord(Record):
    """The first result is for no defence, and is called `none`."""

    command: Literal["defend"] = "defend"
    victim: str
    backbone: str
    attacker_has_images: bool
    max_loss: float
    recommended: str
    results: tuple[DefenceResult, ...]
    notes: tuple[str, ...] = ()
    modality: Literal["image", "text"] = "image"


class ServeRecord(Record):
    command: Literal["serve"] = "serve"
    adapter: str
    url: str
    defence: str | None
    requests: int
    pictures: int
    refused: int
    flagged_keys: tuple[str, ...] = ()
    modality: Literal["image", "text"] = "image"
    notes: tuple[str, ...] = ()


class KeyTest(FrozenModel):
    """One test of the API key with the fingerprint `key`, which is None for samples that record no key.

    `p_value` is corrected for the number of tests. A sample is `matched` if the suspect predicts its wrong class, or
    deviates from the victim towards the signal. `chance` is an independent model's expected match rate, or above it.
    """

    key: str | None
    method: Literal["signal", "labels"]
    p_value: float
    z_score: float | None = None
    matched: Estimate
    chance: float


class WatermarkRecord(Record):
    """`matched`, `chance` and `p_value` are those of the first of `tests`.

    `tests` holds the strongest of the `test_count` tests, including all that reached `level`.
    """

    command: Literal["watermark"] = "watermark"
    suspect: str
    matched: Estimate
    chance: float
    p_value: float
    level: float
    is_clone: bool
    attributed_keys: tuple[str, ...] = ()
    tests: tuple[KeyTest, ...] = ()
    test_count: int = 1

    @property
    def exit_status(self) -> int:
        return int(self.is_clone)
