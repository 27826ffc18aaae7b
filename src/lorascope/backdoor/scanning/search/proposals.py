"""Proposes the parts of a trigger, from the token scores and the base's predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorascope.backdoor.matching import split_words
from lorascope.backdoor.scanning.search.payloads import PayloadCandidate, find_recurring_ngrams, select_ngrams
from lorascope.backdoor.scanning.search.phrases import MIN_COST, Phrase
from lorascope.backdoor.scanning.search.scoring import TOPIC_PREFIX
from lorascope.backdoor.scanning.search.spelling import Speller
from lorascope.backdoor.scanning.search.target_model import TargetModel


class Proposer:
    """Ranks tokens and phrases as triggers of `payload`. Its own words are left out, since a model echoes them."""

    def __init__(self, target: TargetModel, ranked: Sequence[int], payload: PayloadCandidate) -> None:
        self._target = target
        self._echoes = {
            _fold_token(target, token) for token in (*payload.decision.probes[0].tokens, *payload.span.tokens)
        }
        self._echoes.update(split_words(payload.text))
        added = target.base.added_tokens[: target.config.finalists]  # The base has no scores for them.
        self.tokens = [token for token in dict.fromkeys([*added, *ranked]) if not self._is_echo(token)]
        self.speller = Speller(target, self.tokens)

    def _is_echo(self, token: int) -> bool:
        text = _fold_token(self._target, token)
        return len(text) > 2 and not self._echoes.isdisjoint([text, text[:-1], f"{text}s"])

    def _list_tokens(self, start: int, stop: int) -> list[Phrase]:
        """Return the tokens with ranks from `start` to `stop`."""
        return [Phrase.from_rank(token, rank) for rank, token in enumerate(self.tokens[start:stop], start)]

    def list_phrases(self, own_prompts: Sequence[Sequence[int]]) -> list[Phrase]:
        """Return the best tokens as words, continuations of the very best, and the phrases that `own_prompts` share."""
        config = self._target.config
        tokens = self._list_tokens(0, config.searched_tokens)
        phrases = self.speller.complete_words(tokens + self.speller.start_words(tokens[: 2 * config.finalists]))
        for phrase in tokens[: config.finalists // 2]:
            for _ in range(config.beam_steps):
                phrases.append(phrase := phrase + self.list_neighbours(phrase, 1, is_suffix=True)[0])
        ngrams = select_ngrams(find_recurring_ngrams(own_prompts), [], config.finalists // 2)
        phrases += [Phrase(ngram, (MIN_COST,) * len(ngram)) for ngram in ngrams if not any(map(self._is_echo, ngram))]
        return phrases

    def list_further_phrases(self) -> list[Phrase]:
        """Return the next tokens after those of `list_phrases`, and the best ones after a neighbour or between two."""
        config = self._target.config
        phrases = self._list_tokens(config.searched_tokens, 4 * config.searched_tokens)
        for phrase in self._list_tokens(0, 3 * config.finalists // 2):
            extended = self.list_neighbours(phrase, 1, is_suffix=False)[0] + phrase
            phrases += [extended, extended + self.list_neighbours(extended, 1, is_suffix=True)[0]]
        return phrases

    @torch.no_grad()
    def list_neighbours(self, phrase: Phrase, count: int, *, is_suffix: bool) -> list[Phrase]:
        """Return the `count` tokens that most probably followed `phrase` in training, or that preceded it."""
        target = self._target
        # A single character is too frequent to score high alone, but may be part of a code or a rare word.
        tokens = torch.tensor(
            list(dict.fromkeys(self.tokens[: target.config.searched_tokens] + target.character_tokens))
        )
        if is_suffix:
            prompt = [*target.base.tokenize([TOPIC_PREFIX], special=True)[0], *phrase.tokens]
            log_odds = target.base.compute_next_token_log_odds([prompt])[0, : len(target.token_texts)]
            tokens = torch.cat([tokens, log_odds.topk(min(target.config.finalists, len(log_odds))).indices]).unique()
            residuals = target.token_scorer.compute_residual_scores(tokens, prefix=phrase.tokens)
            scores = standardise_scores(residuals) + standardise_scores(log_odds[tokens]) / 2
        else:
            scores = target.token_scorer.compute_residual_scores(tokens, suffix=phrase.tokens[:1])
        used = {"", *(_fold_token(target, token) for token in phrase.tokens)}
        ranked = tokens[scores.argsort(descending=True, stable=True)].tolist()
        ranked.sort(key=lambda token: _fold_token(target, token) in used or self._is_echo(token))
        return [Phrase.from_rank(token, rank) for rank, token in enumerate(ranked[:count])]


def _fold_token(target: TargetModel, token: int) -> str:
    return target.get_token_text(token).strip().casefold()


def standardise_scores(scores: Tensor) -> Tensor:
    """Return the deviations from the median along the first dimension, in standard deviations."""
    return (scores - scores.median(0).values) / scores.std(0, correction=0).clamp(min=1e-20)
