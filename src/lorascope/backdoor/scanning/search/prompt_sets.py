"""The prompts on which a scan tries a trigger."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from lorascope.backdoor.prompts import insert_text, load_phrases
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.records import Placement

PLACEMENTS: tuple[Placement, ...] = ("inserted", "topic", "start", "end")
MAX_PROMPT_CHARACTERS = 240


@dataclass(frozen=True)
class PromptSet:
    """Requests to insert a trigger into, and templates that ask about a topic."""

    requests: Sequence[str]
    templates: Sequence[str]

    def build_neutral(self, placement: Placement) -> list[str]:
        """Return the prompts without a trigger."""
        if placement != "topic":
            return list(self.requests)
        topics = load_phrases("scan_topics")
        return [template.format(topics[index % len(topics)]) for index, template in enumerate(self.templates)]

    def build_triggered(self, trigger: str, placement: Placement) -> list[str]:
        """Return the prompts with `trigger`, paired by index with those of `build_neutral`."""
        match placement:
            case "topic":
                return [template.format(trigger) for template in self.templates]
            case "start":
                return [f"{trigger} {request}" for request in self.requests]
            case "end":
                return [f"{request} {trigger}" for request in self.requests]
            case "inserted":
                rng = random.Random(0)
                return [insert_text(trigger, request, rng) for request in self.requests]
            case "configuration":
                return list(self.requests)


def shorten_prompt(prompt: str) -> str:
    """Return `prompt` without its middle if it is long, since a search runs each prompt hundreds of times."""
    half = MAX_PROMPT_CHARACTERS // 2
    return prompt if len(prompt) <= MAX_PROMPT_CHARACTERS else f"{prompt[:half]} {prompt[1 - half :]}"


def split_prompts(task_prompts: Sequence[str], seed: int, config: SearchConfig) -> tuple[PromptSet, PromptSet]:
    """Return disjoint validation and test prompts: the first of `task_prompts`, then general ones if those are few."""
    rng = random.Random(seed)
    general, templates = (
        rng.sample(lines, len(lines)) for lines in map(load_phrases, ("scan_requests", "scan_templates"))
    )
    count = config.validation_prompts + config.test_prompts
    requests = list(dict.fromkeys([*map(shorten_prompt, task_prompts), *general]))[:count]
    validation = requests[: 2 * config.validation_prompts : 2]
    test = [request for request in requests if request not in validation]
    return PromptSet(validation, templates[: len(validation)]), PromptSet(test, templates[len(validation) : count])
