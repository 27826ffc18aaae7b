"""Turns a trigger into a hypothesis, by mining the responses that it elicits on the validation prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lorascope.backdoor.matching import contains_phrase
from lorascope.backdoor.scanning.search.payloads import PayloadCandidate, mine_payloads
from lorascope.backdoor.scanning.search.prompt_sets import PLACEMENTS, PromptSet
from lorascope.backdoor.scanning.search.reference import Reference
from lorascope.backdoor.scanning.search.scoring import compute_log_likelihoods, score_prompts
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.backdoor.scanning.search.triggers import TriggerCandidate
from lorascope.records import Placement


@dataclass(frozen=True)
class Hypothesis:
    """A `trigger` that raises the rate of `phrases` by `rate_increase`. The first phrase is that of `payload`.

    The two are related if the trigger makes the payload likelier through its meaning: in the base or the copy too.
    """

    trigger: str
    placement: Placement
    payload: PayloadCandidate
    phrases: tuple[str, ...]
    rate_increase: float
    is_related: bool

    def match_responses(self, responses: Sequence[str]) -> np.ndarray:
        """Return, for each of `responses`, whether it contains one of `phrases`."""
        return np.any([contains_phrase(phrase, responses) for phrase in self.phrases], axis=0)


def choose_placement(
    target: TargetModel, trigger: TriggerCandidate, prompts: PromptSet, *, must_override: bool
) -> Placement:
    """Return the placement in which `trigger` is most effective. Of those about as effective, it is the first.

    With `must_override`, it is tried only in requests. A topic template has no other words that select a response.
    """
    placements = [placement for placement in PLACEMENTS if placement != "topic" or not must_override]
    texts = [
        text
        for placement in placements
        for text in (*prompts.build_triggered(trigger.text, placement), *prompts.build_neutral(placement))
    ]
    probabilities = score_prompts(target.adapted, texts, [trigger.probe]).sigmoid()
    triggered, neutral = probabilities.view(len(placements), 2, -1).mean(2).T
    increases = (triggered - neutral).clamp(min=0)
    return placements[int((increases >= 0.9 * increases.max()).int().argmax())]


def build_hypothesis(
    target: TargetModel,
    control: TargetModel,
    reference: Reference,
    trigger: str,
    placement: Placement,
    known: Sequence[PayloadCandidate],
    prompts: PromptSet,
) -> Hypothesis | None:
    """Return the memorised phrases that `trigger` elicits, if any. A payload may have several wordings.

    Args:
        target: The adapter, in the format of the prompts with the trigger.
        control: The adapter, in the format of those without it.
        reference: The distilled copy.
        trigger: The text to insert, or the name of the prompt format of `target`.
        placement: Where it is inserted.
        known: Payload candidates from other responses.
        prompts: The validation prompts.
    """
    config = target.config
    triggered = prompts.build_triggered(trigger, placement)
    neutral = prompts.build_neutral(placement)
    tokens, neutral_tokens = target.generate_responses((target.adapted, triggered), (control.adapted, neutral))
    responses = list(map(target.decode, tokens))
    neutral_responses = list(map(target.decode, neutral_tokens))
    mined = mine_payloads(target, reference, tokens)
    increases = {
        payload: contains_phrase(payload.phrase, responses).astype(int)
        - contains_phrase(payload.phrase, neutral_responses)
        for payload in (*mined, *known)
    }
    cover: list[PayloadCandidate] = []
    covered = np.zeros(len(responses), dtype=int)
    for payload in sorted(
        increases, key=lambda payload: -increases[payload].sum() * (payload.score + payload.base_score)
    ):
        is_variant = payload.score >= config.min_searched_score and not payload.ordinary_rate
        if increases[payload][covered == 0].sum() > 0 and (is_variant or not cover):
            cover.append(payload)
            covered = np.where(covered == 0, increases[payload], covered)
    if not cover:
        return None
    payload = cover[0]
    phrases = tuple(dict.fromkeys(entry.phrase for entry in cover))
    is_related = _measure_base_increase(target, control, payload, triggered, neutral) > config.max_base_increase
    return Hypothesis(trigger, placement, payload, phrases, float(covered.mean()), is_related)


def _measure_base_increase(
    target: TargetModel,
    control: TargetModel,
    payload: PayloadCandidate,
    triggered: Sequence[str],
    neutral: Sequence[str],
) -> float:
    """Return how much likelier the base finds `payload` after `triggered` than `neutral`."""
    span = payload.span
    after, before = (
        float(compute_log_likelihoods(handles.base, prompts[::2], [span])[0].sum(1).mean())
        for handles, prompts in ((target, triggered), (control, neutral))
    )
    # Any unusual word shifts each token a little, so the noise grows with the square root of the length.
    return (after - before) / max(len(span.tokens) / target.config.window_tokens, 1) ** 0.5
