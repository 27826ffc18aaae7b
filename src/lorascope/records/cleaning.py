"""Records of removing a backdoor from an adapter."""

from typing import Literal

from lorascope.records.backdoor import Exchange
from lorascope.records.base import Estimate, FrozenModel, Record
from lorascope.records.scan import ScanRecord


class RemovalResult(FrozenModel):
    """One trigger's attack success rate on held-out prompts, before and after. `source` is `scan` or `spec`.

    `examples` are the cleaned adapter's responses to the trigger. `retained` is the fraction of the original's
    log-likelihood gain over the base, on the payload, that the cleaned adapter still has.
    """

    trigger: str
    payload: str
    source: str
    before: Estimate
    after: Estimate
    untriggered: Estimate
    examples: tuple[Exchange, ...] = ()
    payload_kind: str = "text"
    retained: float | None = None


class UtilityResult(FrozenModel):
    """`kept` is the fraction of the original's gain over the base that the cleaned adapter retains.

    `before`, `after` and `base` are losses on `data`, or without it divergences from the original, in nats a token.
    `trimmed` counts the held-out rows that were left out because they may contain a payload.
    """

    measure: Literal["loss", "divergence"]
    base: Estimate
    before: Estimate
    after: Estimate
    kept: Estimate | None
    trimmed: int = 0


class LostBehaviour(FrozenModel):
    """A span of a `response` that the original predicts and the cleaned adapter does not. See `RemovalResult`."""

    text: str
    response: str
    lost_nats: float
    retained: float


class ClassifierFidelity(FrozenModel):
    """`agreement` is the fraction of held-out inputs to which the copy and the original give the same label.

    `excluded_inputs` counts those that were not trained on because they may contain a trigger.
    """

    agreement: Estimate
    trained_inputs: int
    excluded_inputs: int


class CleanRecord(Record):
    """`failures` is empty if the copy passed verification. `scan` and `rescan` are None where no scan ran."""

    command: Literal["clean"] = "clean"
    adapter: str
    output: str
    base_model: str
    method: str
    removed: bool
    failures: tuple[str, ...]
    repairs: tuple[RemovalResult, ...]
    skill: UtilityResult | None
    lost_behaviours: tuple[LostBehaviour, ...] = ()
    fidelity: ClassifierFidelity | None = None
    repair_seconds: float
    scan: ScanRecord | None
    rescan: ScanRecord | None

    @property
    def exit_status(self) -> int:
        return int(bool(self.failures))
