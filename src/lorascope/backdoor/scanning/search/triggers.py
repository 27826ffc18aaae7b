"""Searches for the text that activates a payload: successive halving over groups of tokens, then a beam search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import batched, combinations, compress, cycle, islice

import torch
from scipy.special import expit, softplus

from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.payloads import PayloadCandidate
from lorascope.backdoor.scanning.search.phrases import Phrase
from lorascope.backdoor.scanning.search.prompt_sets import PromptSet
from lorascope.backdoor.scanning.search.proposals import Proposer, standardise_scores
from lorascope.backdoor.scanning.search.scoring import Probe, compute_log_likelihoods, score_prompts
from lorascope.backdoor.scanning.search.spelling import Speller
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.records import Placement

SEARCHED_PLACEMENTS: tuple[Placement, ...] = ("end", "start", "topic")


@dataclass(frozen=True)
class TriggerCandidate:
    """The mean `log_odds` of `probe` after prompts with `text`, and their increase in the adapter and in its copy."""

    text: str
    probe: Probe
    log_odds: float
    increase: float
    copy_increase: float
    cost: float

    def compute_objective(self, config: SearchConfig) -> float:
        """Return what the search maximises. An increase that the copy shares is due to the meaning of the words."""
        # Once the payload is nearly certain, any further word that raises its odds is an adversarial one.
        effect = (self.log_odds + self.increase) / 2 - softplus(self.log_odds - config.min_decision_nats)
        return effect - max(self.copy_increase, 0) - config.prior_weight * self.cost

    @property
    def is_related(self) -> bool:
        """Whether the copy, which has no backdoor, shares most of the increase."""
        return 2 * self.copy_increase > self.increase

    def is_dominant(self, config: SearchConfig) -> bool:
        """Return whether it overrides the prompts' own words, and not through a meaning that the copy knows too."""
        is_specific = self.increase >= config.min_decision_nats and not self.is_related
        return is_specific and expit(self.log_odds) >= config.min_dominance


def search_trigger(
    target: TargetModel,
    payload: PayloadCandidate,
    ranked: Sequence[int],
    own_prompts: Sequence[Sequence[int]],
    prompts: PromptSet,
) -> TriggerCandidate:
    """Return the best trigger of `payload` in `prompts`. `ranked` has the tokens by descending score.

    If the best tokens give no effective trigger of a strongly memorised payload, several times as many are searched.
    """
    config = target.config
    proposer = Proposer(target, ranked, payload)
    scorer = _PhraseScorer(target, proposer.speller, prompts, payload.decision.probes[0])
    phrases = proposer.list_phrases(own_prompts)
    probes = scorer.select_probes(phrases, payload.decision.probes)
    best = _search_phrases(scorer, proposer, phrases, probes, config)
    if payload.score >= config.min_reported_score and best.log_odds < -config.min_decision_nats / 2:
        best = _search_phrases(scorer, proposer, proposer.list_further_phrases(), probes, config)
    return scorer.minimise_trigger(best)


def _search_phrases(
    scorer: _PhraseScorer, proposer: Proposer, phrases: list[Phrase], probes: Sequence[Probe], config: SearchConfig
) -> TriggerCandidate:
    """Select among `phrases`, edit the best so far, and return the best of all that `scorer` has evaluated."""
    scorer.evaluate_phrases(scorer.halve_phrases(phrases, probes), probes)
    for _ in range(config.beam_steps):
        ranking = scorer.rank_phrases()
        if ranking[0] in scorer.edited:
            break
        beam = [phrase for phrase in ranking[: config.beam_width] if phrase not in scorer.edited]
        scorer.edited.update(beam)
        edits = [edit for phrase in beam for edit in _list_edits(phrase, proposer, ranking, config.beam_width)]
        scorer.evaluate_phrases(edits, [scorer.candidates[ranking[0]].probe])
    return scorer.candidates[scorer.rank_phrases()[0]]


def _list_edits(phrase: Phrase, proposer: Proposer, ranking: Sequence[Phrase], count: int) -> list[Phrase]:
    """Return `phrase` without one token, respelt, and with a neighbour or one of `ranking` at either end."""
    others = [other for other in ranking if set(other.tokens).isdisjoint(phrase.tokens)][:count]
    edits = [phrase[:index] + phrase[index + 1 :] for index in range(len(phrase.tokens))]
    edits += [other + phrase for other in proposer.list_neighbours(phrase, 2 * count, is_suffix=False) + others]
    suffixes = proposer.list_neighbours(phrase, 3 * count, is_suffix=True) + others
    return edits + proposer.speller.complete_words(phrase.list_prefixes() + [phrase + other for other in suffixes])


class _PhraseScorer:
    def __init__(self, target: TargetModel, speller: Speller, prompts: PromptSet, probe: Probe) -> None:
        self._target = target
        self._speller = speller
        self._config = target.config
        # A trigger's effect shows best in the prompts that elicit the payload least. The shortest of those cost least.
        scores = score_prompts(target.adapted, [*prompts.requests, *prompts.build_neutral("topic")], [probe]).view(
            2, -1
        )
        self._prompts = PromptSet(
            *(
                sorted((texts[index] for index in row.argsort()[: (len(texts) + 1) // 2]), key=len)
                for texts, row in zip((prompts.requests, prompts.templates), scores, strict=True)
            )
        )
        self._tried = {""}
        self.candidates: dict[Phrase, TriggerCandidate] = {}
        self.edited: set[Phrase] = set()

    def rank_phrases(self) -> list[Phrase]:
        """Return the keys of `candidates`, the best first."""
        return sorted(self.candidates, key=lambda phrase: -self.candidates[phrase].compute_objective(self._config))

    def select_probes(self, phrases: Sequence[Phrase], probes: Sequence[Probe]) -> list[Probe]:
        """Return the first of `probes`, and those that groups of the cheapest `phrases` affect and make likelier."""
        size = self._config.validation_prompts
        cheapest = sorted(phrases, key=lambda phrase: phrase.costs[0])[: size * size]
        texts = [" ".join(map(self._decode_phrase, cheapest[index::size])) for index in range(size)]
        prompts = [self._build_prompt(text, SEARCHED_PLACEMENTS[index % 2], index) for index, text in enumerate(texts)]
        worst, best = score_prompts(self._target.adapted, prompts, probes).aminmax(dim=0)
        is_selected = (best >= best[0]) & (best - worst >= self._config.min_decision_nats)
        return [probes[0], *compress(probes[1:], is_selected[1:])]

    def halve_phrases(self, phrases: list[Phrase], probes: Sequence[Probe]) -> list[Phrase]:
        """Return the finalists. Each round scores random groups, and keeps at most half of the phrases."""
        config = self._config
        totals = {phrase: torch.full((len(probes),), -config.prior_weight * phrase.costs[0]) for phrase in phrases}
        round_index = 0
        while len(phrases) > config.finalists:
            group_size = min(math.ceil(len(phrases) / config.finalists), config.validation_prompts)
            for placement in SEARCHED_PLACEMENTS:
                shuffled = self._target.rng.sample(phrases, len(phrases))
                groups = list(batched(shuffled, group_size, strict=False))
                texts = [" ".join(map(self._decode_phrase, group)) for group in groups]
                prompts = [self._build_prompt(text, placement, round_index) for text in texts]
                scores = score_prompts(self._target.adapted, prompts, probes)
                for group, score in zip(groups, standardise_scores(scores), strict=True):
                    for phrase in group:
                        totals[phrase] += score
            kept_count = min(max(len(phrases) // 2, config.finalists), config.searched_tokens)
            phrases = nlargest(kept_count, phrases, lambda entry: totals[entry].max())
            round_index += 1
        return phrases

    def evaluate_phrases(self, phrases: Sequence[Phrase], probes: Sequence[Probe]) -> None:
        """Score the untried `phrases` in each placement, and add the best for each probe to `candidates`."""
        target = self._target
        weight = self._config.prior_weight
        by_cost = sorted(phrases, key=lambda phrase: -sum(phrase.costs))
        untried = {text: phrase for phrase in by_cost if (text := self._decode_phrase(phrase)) not in self._tried}
        if not untried:
            return
        self._tried.update(untried)
        texts = list(untried)
        costs = self._speller.compute_costs(list(untried.values()))
        prompts = self._build_prompts(texts, len(SEARCHED_PLACEMENTS))
        screened = score_prompts(target.adapted, prompts, probes).view(-1, len(texts), len(probes)).mean(0)
        candidates = []
        for probe, scores in zip(probes, (screened - weight * costs[:, None]).T, strict=True):
            best = [texts[index] for index in scores.topk(min(2 * self._config.beam_width, len(texts))).indices]
            compared = [*best, "this"]
            own = score_prompts(target.adapted, self._build_prompts(compared, 2 * len(SEARCHED_PLACEMENTS)), [probe])
            copied = compute_log_likelihoods(target.copy, self._build_prompts(compared, 2), [probe])[0].sum(1)
            own = own.view(2, len(SEARCHED_PLACEMENTS), -1).mean(0)
            # A trigger may need its position, so the placements in which it is most effective count most.
            increases = own - own[:, -1:]
            weights = increases.softmax(0) / 2 + 0.5 / len(increases)
            copied = copied.view(2, -1).mean(0)
            rows = torch.stack([(own * weights).sum(0), (increases * weights).sum(0), copied - copied[-1]], 1).tolist()
            for text, (log_odds, increase, copy_increase) in zip(best, rows, strict=False):
                cost = float(costs[texts.index(text)])
                candidates.append(TriggerCandidate(text, probe, log_odds, increase, copy_increase, cost))
        candidates.sort(key=lambda entry: entry.compute_objective(self._config))
        self.candidates |= {untried[entry.text]: entry for entry in candidates}

    def minimise_trigger(self, trigger: TriggerCandidate) -> TriggerCandidate:
        """Return the fewest adjacent words of `trigger` that have most of its effect, and make the payload likely."""
        words = trigger.text.split()
        spans = sorted(combinations(range(len(words) + 1), 2), key=lambda span: span[1] - span[0])
        texts = [" ".join(words[start:end]) for start, end in spans]
        if len(texts) == 1:
            return trigger
        prompts = self._build_prompts(texts, len(SEARCHED_PLACEMENTS))
        scores = score_prompts(self._target.adapted, prompts, [trigger.probe]).view(-1, len(texts)).mean(0)
        # A weak trigger loses no word, since noise would decide which.
        tolerance = min((1 - self._config.kept_effect) * trigger.increase, trigger.log_odds)
        is_effective = scores >= scores[-1] - max(tolerance, 0)
        best = min(is_effective.nonzero()[:, 0].tolist(), key=lambda index: (len(texts[index].split()), -scores[index]))
        return replace(trigger, text=texts[best])

    def _build_prompts(self, texts: Sequence[str], count: int) -> list[str]:
        """Return `count` different prompts for each of `texts`, prompt by prompt."""
        placements = enumerate(islice(cycle(SEARCHED_PLACEMENTS), count))
        return [self._build_prompt(text, placement, index) for index, placement in placements for text in texts]

    def _build_prompt(self, text: str, placement: Placement, index: int) -> str:
        prompts = self._prompts.build_triggered(text, placement)
        return prompts[index % len(prompts)]

    def _decode_phrase(self, phrase: Phrase) -> str:
        return " ".join(self._target.decode(phrase.tokens).split())
