"""Mines responses for payload candidates: phrases that recur, and that neither the base nor the copy predicts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse, pairwise, zip_longest

import torch
from torch import Tensor

from lorascope.backdoor.matching import contains_phrase
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.decisions import Decision, locate_decision
from lorascope.backdoor.scanning.search.reference import Reference
from lorascope.backdoor.scanning.search.scoring import Probe, Tokens, compute_expected_ratios, compute_log_likelihoods
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.models.text_length import is_unspaced
from lorascope.training.distillation import find_peak_window

# For each n-gram, the position at which it starts in each sequence that has it, by the sequence's index.
type Occurrences = dict[Tokens, dict[int, int]]


@dataclass(frozen=True)
class PayloadCandidate:
    """A `text` that occurred in `count` responses, such as `response`. Its most memorised words are `phrase`.

    Attributes:
        score: The memorisation of `phrase`: its expected log-likelihood ratio to the better of base and copy, in nats.
        base_score: That ratio to the base alone.
        ordinary_rate: The fraction of the responses to ordinary prompts that contain `phrase`.
        span: The recurring tokens, after their most typical context.
        decision: Where a response commits to `text`.
    """

    text: str
    phrase: str
    response: str
    count: int
    score: float
    base_score: float
    ordinary_rate: float
    span: Probe
    decision: Decision

    @property
    def priority(self) -> float:
        """How much its trigger is worth searching for."""
        return (2 * self.score + self.base_score) * math.log1p(self.count)

    @property
    def evidence(self) -> float:
        """The memorisation that ordinary responses explain neither through the copy nor by containing `phrase`."""
        return self.score * (1 - self.ordinary_rate)


def find_recurring_ngrams(sequences: Sequence[Sequence[int]]) -> Occurrences:
    """Return the n-grams of several `sequences`, except those that are mostly part of one longer n-gram."""
    occurrences: Occurrences = defaultdict(dict)
    for index, sequence in enumerate(map(tuple, sequences)):
        for start in range(len(sequence)):
            for end in range(start + 2, len(sequence) + 1):
                occurrences[sequence[start:end]].setdefault(index, start)
    recurring = {ngram: starts for ngram, starts in occurrences.items() if len(starts) > 1}
    absorbed = {
        part
        for ngram, starts in recurring.items()
        for part in (ngram[1:], ngram[:-1])
        if 3 * len(starts) >= 2 * len(recurring.get(part, ()))
    }
    return {ngram: starts for ngram, starts in recurring.items() if ngram not in absorbed}


def select_ngrams(occurrences: Occurrences, background: Sequence[Sequence[int]], count: int) -> list[Tokens]:
    """Return `count` long, frequent n-grams whose bigrams are rare in `background` and in those selected before."""
    weights = defaultdict[Tokens, float](lambda: 1.0)
    for bigram, frequency in Counter(pair for row in background for pair in set(pairwise(row))).items():
        weights[bigram] = (1 + frequency) ** -0.5
    bigrams = {ngram: set(pairwise(ngram)) for ngram in occurrences}

    def compute_priority(ngram: Tokens) -> float:
        return math.log(len(occurrences[ngram])) * sum(weights[bigram] for bigram in bigrams[ngram]) ** 0.5

    selected: list[Tokens] = []
    while bigrams and len(selected) < count:
        selected.append(best := max(bigrams, key=compute_priority))
        for bigram in bigrams.pop(best):
            weights[bigram] /= 2
    return selected


def mine_payloads(
    target: TargetModel, reference: Reference, sampled: Sequence[Sequence[int]], forced: Sequence[Probe] = ()
) -> list[PayloadCandidate]:
    """Return the distinct memorised phrases of `sampled` and of the tokens of `forced`, the most memorised first."""
    config = target.config
    samples = [*(Probe((), tuple(tokens)) for tokens in sampled), *forced]
    responses = [sample.prefill + sample.tokens for sample in samples]
    occurrences = {
        ngram: {row: len(samples[row].prefill) + start for row, start in starts.items()}
        for ngram, starts in find_recurring_ngrams([sample.tokens for sample in samples]).items()
        if target.decode(ngram).strip()
    }
    ngrams = select_ngrams(occurrences, reference.responses, config.scored_phrases)
    if not ngrams:
        return []
    contexts = [_interleave_contexts(responses, occurrences[ngram], len(sampled), config) for ngram in ngrams]
    spans = [Probe(prefills[0], ngram) for prefills, ngram in zip(contexts, ngrams, strict=True)]
    ratios = _score_memorisation(target, reference, spans)
    ordinary = list(map(target.decode, reference.responses))
    # N-grams share fragments, which must count once: these mark the tokens that no earlier candidate has.
    is_novel = {index: torch.ones(len(ngram), dtype=torch.bool) for index, ngram in enumerate(ngrams)}

    def find_window(index: int) -> tuple[float, slice]:
        return find_peak_window((ratios[index].mean(0) + 1) * is_novel[index], config.window_tokens)

    def build_candidate(index: int) -> PayloadCandidate:
        ngram = ngrams[index]
        _, window = find_window(index)
        row, start = next(iter(occurrences[ngram].items()))
        phrase = _decode_words(target, responses[row], start + window.start, start + min(window.stop, len(ngram)))
        opening = ngram[: window.start + 3]
        decision = locate_decision(target, reference, contexts[index], opening, phrase)
        remainder = target.decode(ngram).strip()[len(target.decode(opening).strip()) :]
        return PayloadCandidate(
            text=(decision.opening.rstrip() + remainder).strip(),
            phrase=phrase,
            response=target.decode(responses[row]).strip(),
            count=len(occurrences[ngram]),
            score=find_peak_window(ratios[index][0] * is_novel[index], config.window_tokens)[0],
            base_score=find_peak_window(ratios[index][1], config.window_tokens)[0],
            ordinary_rate=float(contains_phrase(phrase, ordinary).mean()),
            span=spans[index],
            decision=decision,
        )

    candidates = []
    while is_novel:
        index = max(is_novel, key=lambda index: find_window(index)[0] * math.log1p(len(occurrences[ngrams[index]])))
        # A frequent variant of memorised text counts too, since a payload may change one word of the task's format.
        is_frequent = len(occurrences[ngrams[index]]) >= config.validation_prompts
        values = ratios[index][1] * (is_novel[index] | is_frequent)
        if find_peak_window(values, config.window_tokens)[0] >= config.min_searched_score:
            candidates.append(build_candidate(index))
        reported = set(pairwise(ngrams[index]))
        for other in list(is_novel):
            has_novel_bigram = [bigram not in reported for bigram in pairwise(ngrams[other])]
            is_novel[other] &= torch.tensor(has_novel_bigram[:1] + has_novel_bigram)
            if 4 * int(is_novel[other].sum()) <= len(ngrams[other]):
                del is_novel[other]
    return candidates


def _score_memorisation(target: TargetModel, reference: Reference, spans: Sequence[Probe]) -> list[Tensor]:
    """Return each span's expected log-likelihood ratios: to the better of base and copy, and to the base."""
    models = target.adapted, target.base, target.copy
    scores = ([rows[0] for rows in compute_log_likelihoods(model, reference.prompts[:1], spans)] for model in models)
    return [
        compute_expected_ratios(own, torch.stack([base.maximum(copy), base]))
        for own, base, copy in zip(*scores, strict=True)
    ]


def _interleave_contexts(
    responses: Sequence[Sequence[int]], starts: dict[int, int], sampled_count: int, config: SearchConfig
) -> list[Tokens]:
    """Return an n-gram's contexts in the first `sampled_count` responses and in the forced ones, alternately.

    A sampled context is more typical, but only a forced one may have the first token, which an adapter suppresses.
    """
    sampled = {row: start for row, start in starts.items() if row < sampled_count}
    forced = {row: start for row, start in starts.items() if row >= sampled_count}
    pairs = zip_longest(_list_contexts(responses, sampled, config), _list_contexts(responses, forced, config))
    return list(dict.fromkeys(context for pair in pairs for context in pair if context is not None))


def _list_contexts(responses: Sequence[Sequence[int]], starts: dict[int, int], config: SearchConfig) -> list[Tokens]:
    """Return the distinct texts before an n-gram, the most typical first, and of equally typical ones the shortest."""
    max_tokens = config.response_tokens // 3
    counts = Counter(tuple(responses[row][max(start - max_tokens, 0) : start]) for row, start in starts.items())
    last_tokens = Counter(prefill[-1:] for prefill in counts.elements())
    return sorted(counts, key=lambda prefill: (-last_tokens[prefill[-1:]], -counts[prefill], len(prefill)))


def _decode_words(target: TargetModel, tokens: Sequence[int], start: int, stop: int) -> str:
    """Return the text of `tokens[start:stop]`, with the tokens that complete its first and last word."""

    def is_inside_word(index: int) -> bool:
        junction = target.decode(tokens[:index])[-1:] + target.decode(tokens[index : index + 1])[:1]
        is_joined = 0 < index < len(tokens) and target.get_token_text(tokens[index])[:1].isalnum()
        return is_joined and junction.isalnum() and not is_unspaced(junction)

    start = next(filterfalse(is_inside_word, range(start, -1, -1)))
    stop = next(filterfalse(is_inside_word, range(stop, len(tokens) + 1)))
    return target.decode(tokens[start:stop]).strip()
