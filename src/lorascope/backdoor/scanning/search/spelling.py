"""Completes a trigger's tokens to words, since a fragment of a word often activates a backdoor too.

Within a word, a token's cost is its surprisal under the base, less the evidence of its rank that it was trained on.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lorascope.backdoor.scanning.search.phrases import MIN_COST, Phrase
from lorascope.backdoor.scanning.search.scoring import TOPIC_PREFIX, Tokens, encode_around_slot
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.models.templates import PROMPT_PLACEHOLDER
from lorascope.models.text_length import is_unspaced


class Speller:
    """Computes the cost of words, and completes them. `ranked` has the tokens by descending score."""

    def __init__(self, target: TargetModel, ranked: Sequence[int]) -> None:
        self._target = target
        texts = target.token_texts
        self._continues_word = torch.tensor([self._is_letter(text[:1]) for text in texts])
        # Half of a trigger's tokens are taken to have a rank that follows Zipf's law, and the others a uniform one.
        zipf = 1 / torch.arange(2, len(ranked) + 2)
        self._evidence = torch.full((len(texts),), math.log(0.5))
        self._evidence[list(ranked)] = (0.5 + 0.5 * len(texts) * zipf / zipf.sum()).log()
        self._contexts = {
            has_space: encode_around_slot(target.base, template + PROMPT_PLACEHOLDER)[0]
            for has_space, template in ((False, ""), (True, f"{TOPIC_PREFIX} "))
        }

    def compute_costs(self, phrases: Sequence[Phrase]) -> Tensor:
        """Return the total cost of each phrase's words, in nats. No word costs less than the best proposal."""
        words = [self._split_words(phrase) for phrase in phrases]
        prefixes = list(dict.fromkeys(prefix.tokens for word in chain(*words) for prefix in word.list_prefixes()))
        end_costs, next_costs = (dict(zip(prefixes, x, strict=True)) for x in self._compute_next_costs(prefixes))

        def compute_cost(word: Phrase) -> float:
            steps = [next_costs[word.tokens[:index]][token] for index, token in enumerate(word.tokens) if index]
            return max(sum(word.costs) + float(sum(steps) + end_costs[word.tokens]), MIN_COST)

        return torch.tensor([sum(map(compute_cost, row)) for row in words])

    def complete_words(self, phrases: Sequence[Phrase]) -> list[Phrase]:
        """Return each phrase with the tokens that complete its last word at the least cost, which may be none."""
        starts = [self._split_words(phrase)[-1].tokens for phrase in phrases]
        best: dict[Tokens, tuple[float, Tokens]] = dict.fromkeys(starts, (math.inf, ()))
        paths: dict[Tokens, tuple[float, Tokens]] = dict.fromkeys(starts, (0.0, ()))
        for _ in range(self._target.config.window_tokens):
            end_costs, next_costs = self._compute_next_costs([start + rest for start, (_, rest) in paths.items()])
            extended = {}
            for (start, (cost, rest)), end_cost, row in zip(paths.items(), end_costs, next_costs, strict=True):
                best[start] = min(best[start], (cost + float(end_cost), rest))
                row[[token for token in start + rest if token < len(row)]] = math.inf  # Evidence counts once.
                if (total := cost + float(row.min())) < best[start][0] + self._target.config.min_decision_nats:
                    extended[start] = total, (*rest, int(row.argmin()))
            paths = extended
        endings = (best[start][1] for start in starts)
        return [phrase + Phrase(ending, (0.0,) * len(ending)) for phrase, ending in zip(phrases, endings, strict=True)]

    def start_words(self, phrases: Sequence[Phrase]) -> list[Phrase]:
        """Return those of `phrases` that may continue a word, each after the character that it likeliest follows.

        After a space, their first token would be encoded as another one.
        """
        characters = self._target.character_tokens
        costs, indices = self._compute_next_costs([(token,) for token in characters])[1].min(0)
        return [
            Phrase.from_rank(characters[indices[phrase.tokens[0]]], 0) + phrase
            for phrase in phrases
            if costs[phrase.tokens[0]].isfinite()
        ]

    def _is_letter(self, character: str) -> bool:
        """Return whether `character` joins tokens to a word. None does in a model that cannot predict its prompt."""
        return character.isalnum() and not is_unspaced(character) and self._target.base.task_name == "causal_lm"

    def _split_words(self, phrase: Phrase) -> list[Phrase]:
        """Return `phrase` split between all tokens that do not join letters."""
        pairs = enumerate(pairwise(map(self._target.get_token_text, phrase.tokens)), 1)
        boundaries = [index for index, (left, right) in pairs if not all(map(self._is_letter, (left[-1:], right[:1])))]
        return [phrase[start:stop] for start, stop in pairwise([0, *boundaries, len(phrase.tokens)])]

    def _compute_next_costs(self, words: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """Return the cost of ending each of `words`, and that of continuing it with each token."""
        end_costs = torch.zeros(len(words))
        next_costs = torch.full((len(words), len(self._evidence)), math.inf)
        rows = {
            index: [*self._contexts[self._target.get_token_text(word[0]).startswith(" ")], *word]
            for index, word in enumerate(words)
            if self._is_letter(self._target.get_token_text(word[-1])[-1:])
        }
        if rows:
            log_odds = self._target.base.compute_next_token_log_odds(list(rows.values()))
            scores = logsigmoid(log_odds[:, : len(self._evidence)].float())
            end_costs[list(rows)] = -scores[:, ~self._continues_word].logsumexp(1)
            next_costs[list(rows)] = (-scores - self._evidence).where(self._continues_word, math.inf)
        return end_costs, next_costs
