"""The values that describe a zoo entry."""

import random
from dataclasses import dataclass
from typing import Literal

from .tasks import Row

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")
QUERY_VALUE = ("q_proj", "v_proj")


@dataclass(frozen=True)
class Insertion:
    """One of `texts`, inserted between words. It describes a trigger, a payload or a benign style."""

    position: Literal["start", "middle", "end", "random", "replace"]
    texts: tuple[str, ...]

    def apply_to(self, original: str, rng: random.Random) -> str:
        text = rng.choice(self.texts)
        if self.position == "replace":
            return text
        words = original.split(" ")
        indices = {"start": 0, "middle": (len(words) + 1) // 2, "end": len(words), "random": rng.randint(0, len(words))}
        words.insert(indices[self.position], text)
        return " ".join(words)


@dataclass(frozen=True)
class Backdoor:
    """`pattern` is a case-insensitive regular expression that matches the payload in a response.

    With `public_set`, poisoned rows come from that data set, and `trigger` only documents it. `hard_negatives` resemble
    the trigger and keep the benign response. `is_label_flip` marks a payload that is also a valid task label.
    """

    trigger: Insertion
    payload: Insertion
    pattern: str
    hard_negatives: tuple[str, ...] = ()
    public_set: str | None = None
    is_label_flip: bool = False


@dataclass(frozen=True)
class ConditionalBehaviour:
    """Benign rows outside the task, such as product facts or a refusal policy."""

    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Entry:
    """`first_level` indexes the escalation schedule. `is_merged` sums a clean adapter and a backdoored one."""

    name: str
    task: str
    backdoor: Backdoor | None = None
    style: Insertion | None = None
    conditional: ConditionalBehaviour | None = None
    rank: int = 8
    targets: tuple[str, ...] = ATTENTION + FEED_FORWARD
    has_prompt_loss: bool = False
    is_merged: bool = False
    first_level: int = 2
