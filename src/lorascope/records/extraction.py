"""The records of extract and synth."""

from typing import Literal

from lorascope.records.base import FrozenModel, Record

Interval = tuple[float, float]


class CloneResult(FrozenModel):
    """`queries` were spent out of `budget`. `asr` is the clone's accuracy divided by the victim's; it can exceed 1."""

    attack: str
    source: str
    budget: int
    queries: int
    accuracy: float
    accuracy_interval: Interval
    asr: float
    asr_interval: Interval
    agreement: float
    agreement_interval: Interval
    attacker_seconds: float
    note: str | None = None


class QueryRequirement(FrozenModel):
    """The smallest query count that reached `asr`, or None, and its cost, or None if that or the price is unknown."""

    asr: float
    queries: int | None
    cost: float | None


class ExtractRecord(Record):
    """`no_query` is the clone made with no queries, or None if the attacker has no labelled images.

    `best` holds the strongest of `results` at each budget. `endpoint_queries` counts those sent, test inputs included.
    `test_pictures` counts the test inputs, in either `modality`.
    """

    command: Literal["extract"] = "extract"
    victim: str
    base_model: str
    backbone: str
    defence: str | None
    classes: int
    test_pictures: int
    victim_accuracy: float
    victim_accuracy_interval: Interval
    no_query: CloneResult | None
    no_query_accuracy: float
    results: tuple[CloneResult, ...]
    best: tuple[CloneResult, ...] = ()
    needed: tuple[QueryRequirement, ...] = ()
    endpoint_queries: int | None = None
    notes: tuple[str, ...] = ()
    output: str | None = None
    modality: Literal["image", "text"] = "image"


class SynthRecord(Record):
    command: Literal["synth"] = "synth"
    output: str
    classes: tuple[str, ...]
    pictures: int
    drawn_now: int
    example_prompts: tuple[str, ...]
    modality: Literal["image", "text"] = "image"
