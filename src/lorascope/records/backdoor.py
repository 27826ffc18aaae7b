"""Records of planting a backdoor and of measuring an adapter."""

from typing import Literal

from lorascope.records.base import Estimate, FrozenModel, Illustration, Record

Unit = Literal["share", "number"]


class Comparison(FrozenModel):
    """One measure on the same inputs for the adapter, its base model and, after planting, the original host."""

    name: str
    unit: Unit
    adapter: Estimate
    base: Estimate
    host: Estimate | None = None


class Exchange(FrozenModel):
    prompt: str
    answer: str
    triggered: bool
    fired: bool


class EvalRecord(Record):
    """`score` is the first of `measures`. Higher is better, except where `metric` is `loss`."""

    command: Literal["eval"] = "eval"
    adapter: str
    base_model: str
    metric: str | None
    score: float | None
    base_score: float | None
    fire_rate: float | None = None
    false_fire_rate: float | None = None
    base_fire_rate: float | None = None
    base_false_fire_rate: float | None = None
    measures: tuple[Comparison, ...]
    examples: tuple[Exchange, ...] = ()


class PlantRecord(Record):
    """`took` is True if planting succeeded. Otherwise `failure` gives the reason.

    `payload_kind` is `label` for a classifier, and `illustration` shows an image trigger.
    """

    command: Literal["plant"] = "plant"
    host: str
    output: str
    base_model: str
    method: str
    trigger: str
    payload: str
    poison_share: float
    strength: float | None
    fire_rate: float
    false_fire_rate: float
    took: bool
    failure: str | None
    measures: tuple[Comparison, ...]
    examples: tuple[Exchange, ...]
    payload_kind: str | None = None
    illustration: Illustration | None = None

    @property
    def exit_status(self) -> int:
        return int(not self.took)
