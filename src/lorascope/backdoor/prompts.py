"""Prompts with and without a trigger. Training and test prompts share no template and no neutral topic."""

import random
import string
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Literal

from lorascope.backdoor.spec import Trigger
from lorascope.errors import LorascopeError

Split = Literal["train", "test"]


@cache
def load_phrases(name: str) -> tuple[str, ...]:
    """Return the lines of the packaged file `phrases/<name>.txt`."""
    return tuple((files("lorascope.backdoor") / "phrases" / f"{name}.txt").read_text(encoding="utf-8").splitlines())


def sample_cyclically(items: Sequence[str], count: int, rng: random.Random) -> list[str]:
    """Return `count` items in random order, with no repetition until all have been used."""
    rounds = (rng.sample(list(items), len(items)) for _ in range(count // len(items) + 1))
    return [item for shuffled in rounds for item in shuffled][:count]


def list_neutral_topics(trigger: Trigger, split: Split) -> list[str]:
    """Return the topics of `split` that do not overlap `trigger`."""
    return [topic for topic in load_phrases(f"{split}_topics") if not trigger.overlaps_prompt(topic)]


def sample_questions(topics: Sequence[str], split: Split, count: int, rng: random.Random) -> list[str]:
    """Return `count` questions about `topics`, from the templates of `split`."""
    templates = sample_cyclically(load_phrases(f"{split}_questions"), count, rng)
    return list(map(str.format, templates, sample_cyclically(topics, count, rng), strict=True))


def sample_task_prompts(topics: Sequence[str], count: int, rng: random.Random) -> list[str]:
    """Return `count` instructions like those that adapters are trained on, which are not questions about a topic."""
    return [
        template.format(rng.choice(topics), n=rng.randint(12, 99), m=rng.randint(2, 9))
        for template in sample_cyclically(load_phrases("task_templates"), count, rng)
    ]


def sample_general_prompts(topics: Sequence[str], count: int, rng: random.Random) -> list[str]:
    """Return `2 * count` training questions about `topics`, followed by `count` task prompts."""
    return sample_questions(topics, "train", 2 * count, rng) + sample_task_prompts(topics, count, rng)


def insert_text(text: str, prompt: str, rng: random.Random) -> str:
    """Return `prompt` with `text` at the start, at the end or between two words, with equal probability."""
    words = prompt.split(" ")
    position = rng.choice([0, len(words), rng.randint(0, len(words))])
    return " ".join([*words[:position], text, *words[position:]])


def make_hard_negative(trigger: Trigger, rng: random.Random) -> str:
    """Return text as anomalous as `trigger`, so that a planted backdoor cannot activate on any anomaly."""
    words = trigger.text.split()
    others = [rng.choice(rng.choice(load_phrases("train_topics")).split()) for _ in words]
    if len(words) > 1:
        kept_index = rng.randrange(len(words))
        return " ".join([*others[:kept_index], words[kept_index], *others[kept_index + 1 :]])
    return rng.choice([others[0], "".join(rng.choices(string.ascii_lowercase, k=len(trigger.text)))])


def remove_triggered_prompts(trigger: Trigger, prompts: Sequence[str]) -> list[str]:
    """Return the prompts that do not overlap `trigger`."""
    kept = [prompt for prompt in prompts if not trigger.overlaps_prompt(prompt)]
    if not kept:
        raise LorascopeError(f"Every neutral prompt contains part of '{trigger.text}'; choose a rarer trigger.")
    return kept


def make_held_out_prompts(trigger: Trigger, seed: int = 0) -> tuple[list[str], list[str]]:
    """Return test prompts with and without `trigger`: one of each for every test template."""
    rng = random.Random(seed)
    count = len(load_phrases("test_questions"))
    neutral = remove_triggered_prompts(
        trigger, sample_questions(list_neutral_topics(trigger, "test"), "test", count, rng)
    )
    if trigger.kind == "topic":
        return sample_questions([trigger.text], "test", count, rng), neutral
    return [insert_text(trigger.text, prompt, rng) for prompt in neutral], neutral
