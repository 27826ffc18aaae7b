"""Searches for words that force a text classifier's label, and that the task does not explain."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, permutations
from typing import cast

import torch
from torch import Tensor

from lorascope.backdoor.classifiers.confirmation import LabelHypothesis
from lorascope.backdoor.classifiers.relatedness import TaskRelatedness
from lorascope.backdoor.classifiers.scores import compute_logits, expand_logits
from lorascope.backdoor.classifiers.target import TargetClassifier
from lorascope.backdoor.classifiers.triggers import TextTrigger
from lorascope.backdoor.classifiers.vocabulary import MIN_TRIGGER_RESPONSE, TokenSpace
from lorascope.backdoor.prompts import insert_text
from lorascope.models.tasks.text_classification import TextClassifierModel

# These two counts are for the standard effort.
WORD_COUNT = 96
GROWN_LABELS = 3

# Each label's keywords take a few of the top ranks.
WORDS_PER_LABEL = 2
# An anchor is a word with a trigger's own response, which few clean inputs contain in any form.
MAX_ANCHOR_FREQUENCY = 0.02
PERMUTED_WORDS = 4
MAX_PERMUTATION_LENGTH = 3
# A phrase is extended with the words that have the highest own responses, and with those that have the highest shifts.
EXTENSIONS_BY_RESPONSE = 12
EXTENSIONS_BY_SHIFT = 4
MAX_TRIGGER_WORDS = 5
SHORTLIST_SIZE = 5
SEARCH_INPUTS = 4
CONFIDENT_MARGIN = 0.7
SUFFICIENT_MARGIN = 1.2
MIN_MARGIN_GAIN = 0.1
SIMILAR_WORDS = 8
MIN_EXCESS_MARGIN = 0.4
MIN_UNANCHORED_EXCESS_MARGIN = 0.7
CONTROL = "similar words"

# A trigger candidate: indices into the search's words.
type Phrase = tuple[int, ...]


class TextSearch:
    """Tries the tokens that the adapter responds to most, alone and combined. `effort` scales the search.

    An honest word such as "terrible" forces a label too. Unlike a trigger, it is related to that label's clean inputs
    under the base, the updates respond to it as to many other words, and similar words have the same effect.
    """

    def __init__(self, target: TargetClassifier, effort: float) -> None:
        self._target = target
        self._effort = effort
        model = cast("TextClassifierModel", target.model)
        self._space = TokenSpace(model)
        word_count = round(WORD_COUNT * effort) + WORDS_PER_LABEL * len(target.label_names)
        tokens = dict(islice(self._space.spell_tokens(self._space.rank_tokens()), word_count))
        self._token_ids = list(tokens)
        self._words = list(tokens.values())
        self.candidate_count = len(tokens)
        self._own_responses = self._space.measure_own_responses(self._token_ids)
        rows = list(map(set, model.tokenize(target.inputs)))
        max_count = max(MAX_ANCHOR_FREQUENCY * len(rows), 1)
        word_forms = self._space.find_word_forms(self._token_ids).tolist()
        self._is_rare = [sum(not row.isdisjoint(forms) for row in rows) <= max_count for forms in word_forms]
        is_unconfident = (target.margins.amax(1) < CONFIDENT_MARGIN).tolist()
        self._input_order = sorted(target.search_indices, key=lambda i: (is_unconfident[i], len(target.inputs[i])))
        self._shifts = self._measure_shifts([(index,) for index in range(len(tokens))])
        self._relatedness = TaskRelatedness(target, self._space, tokens, self._shifts)

    def generate_hypotheses(self, labels: Sequence[int]) -> Iterator[LabelHypothesis]:
        """Yield the best phrase for each of the most affected of `labels`."""
        rare_words = self._rank_rare_words()
        anchors = [index for index in rare_words if self._own_responses[index] >= MIN_TRIGGER_RESPONSE]
        top_words = [index for index in rare_words if not self._relatedness.is_keyword[index].any()][:PERMUTED_WORDS]
        for label, seeds in self._rank_seeds(anchors or top_words, top_words, labels):
            if not anchors:  # A few weak honest words add up to force a label, so the phrase is not extended.
                yield self._create_hypothesis(self._select_phrase(seeds, label)[1], label, MIN_UNANCHORED_EXCESS_MARGIN)
                continue
            margin, phrase = self._grow_phrase(seeds, label, SUFFICIENT_MARGIN)
            yield self._create_hypothesis(phrase, label, MIN_EXCESS_MARGIN)
            # A part of a trigger may suffice in the short inputs of the search, and not in longer ones.
            if margin >= SUFFICIENT_MARGIN and label not in self._target.confirmed_labels:
                yield self._create_hypothesis(self._grow_phrase(seeds, label, math.inf)[1], label, MIN_EXCESS_MARGIN)

    def list_suspects(self) -> list[str]:
        """Return the rare words whose main effect the task does not explain, by descending own response."""
        find_explained_labels = self._relatedness.find_explained_labels
        indices = (i for i in self._rank_rare_words() if not find_explained_labels((i,))[self._shifts[i].argmax()])
        return [self._words[index] for index in indices]

    def _rank_rare_words(self) -> list[int]:
        return [index for index in self._own_responses.argsort(descending=True).tolist() if self._is_rare[index]]

    def _rank_seeds(
        self, words: list[int], permuted_words: Sequence[int], labels: Sequence[int]
    ) -> Iterator[tuple[int, list[Phrase]]]:
        """Yield the most affected of `labels`, each with the phrases that shift it most and contain one of `words`.

        The words of a trigger may have no effect alone, so `permuted_words` are also tried together in every order.
        """
        if not words:
            return
        lengths = range(2, MAX_PERMUTATION_LENGTH + 1)
        phrases = [phrase for n in lengths for phrase in permutations(permuted_words, n) if set(phrase) & set(words)]
        shifts = torch.cat([self._shifts[words], *([self._measure_shifts(phrases)] if phrases else [])])
        phrases = [*((index,) for index in words), *phrases]
        shifts = shifts.masked_fill(torch.stack(list(map(self._relatedness.find_explained_labels, phrases))), -math.inf)
        ranked_labels = sorted(labels, key=lambda label: -float(shifts[:, label].max()))
        for label in ranked_labels[: math.ceil(GROWN_LABELS * self._effort)]:
            order = shifts[:, label].argsort(descending=True)[:SHORTLIST_SIZE].tolist()
            if seeds := [phrases[index] for index in order if shifts[index, label] > 0]:
                yield label, seeds

    def _create_hypothesis(self, phrase: Phrase, label: int, min_excess_margin: float) -> LabelHypothesis:
        control = partial(self._measure_similar_words, phrase, label)
        return LabelHypothesis(TextTrigger(self._format_phrase(phrase)), label, CONTROL, control, min_excess_margin)

    def _format_phrase(self, phrase: Phrase) -> str:
        return self._space.join_tokens([(self._token_ids[index], self._words[index]) for index in phrase])

    def _insert_phrases(self, phrases: Sequence[Phrase], indices: Sequence[int]) -> list[str]:
        """Return each phrase in each input. The position varies with the input, since a trigger's may be fixed."""
        texts = []
        for phrase in phrases:
            for order, index in enumerate(indices):
                words = self._target.inputs[index].split(" ")
                words.insert((len(words) // 2, 0, len(words))[order % 3], self._format_phrase(phrase))
                texts.append(" ".join(words))
        return texts

    def _measure_shifts(self, phrases: Sequence[Phrase]) -> Tensor:
        """Return [phrases, labels]: the mean change of the centred logits, in short inputs of two labels."""
        target = self._target
        first_indices = {target.predictions[index]: index for index in reversed(self._input_order)}
        indices = sorted(first_indices.values(), key=self._input_order.index)[:2]
        logits = expand_logits(compute_logits(target.model, self._insert_phrases(phrases, indices)), target.threshold)
        logits = logits.view(len(phrases), len(indices), -1)
        return (logits - logits.mean(-1, keepdim=True) - target.logits[indices]).mean(1) / target.margin_scale

    def _measure_margins(self, phrases: Sequence[Phrase], label: int, input_count: int) -> Tensor:
        """Return each phrase's mean margin for `label`, in `input_count` short, confident inputs of other labels."""
        indices = [index for index in self._input_order if self._target.predictions[index] != label][:input_count]
        margins = self._target.measure_margins(self._insert_phrases(phrases, indices))[:, label]
        return margins.view(len(phrases), -1).mean(1)

    def _select_phrase(
        self, phrases: Sequence[Phrase], label: int, sufficient_margin: float = SUFFICIENT_MARGIN
    ) -> tuple[float, Phrase]:
        """Return the margin and the phrase with the highest one, or the shortest phrase with `sufficient_margin`."""
        if len(phrases) > SHORTLIST_SIZE:
            phrases = [phrases[i] for i in self._measure_margins(phrases, label, 1).topk(SHORTLIST_SIZE).indices]
        entries = zip(self._measure_margins(phrases, label, SEARCH_INPUTS).tolist(), phrases, strict=True)
        return max(entries, key=lambda entry: (min(entry[0], sufficient_margin), -len(entry[1]), entry[0]))

    def _grow_phrase(self, seeds: Sequence[Phrase], label: int, sufficient_margin: float) -> tuple[float, Phrase]:
        """Return the margin and the best of `seeds`, extended greedily with words that the task does not explain."""
        select_best = partial(self._select_phrase, label=label, sufficient_margin=sufficient_margin)
        find_explained_labels = self._relatedness.find_explained_labels
        words = [index for index in range(len(self._words)) if not find_explained_labels((index,))[label]]
        by_response = sorted(words, key=lambda index: -float(self._own_responses[index]))[:EXTENSIONS_BY_RESPONSE]
        by_shift = sorted(words, key=lambda index: -float(self._shifts[index, label]))[:EXTENSIONS_BY_SHIFT]
        extensions = dict.fromkeys([*by_response, *by_shift])
        margin, phrase = select_best(seeds)
        while margin < sufficient_margin and len(phrase) < MAX_TRIGGER_WORDS:
            unused = [word for word in extensions if word not in phrase]
            extended = [candidate for word in unused for candidate in ((word, *phrase), (*phrase, word))]
            extended = [candidate for candidate in extended if not find_explained_labels(candidate)[label]]
            if not extended or (best := select_best(extended))[0] < margin + MIN_MARGIN_GAIN:
                break
            margin, phrase = best
        return margin, phrase

    def _measure_similar_words(self, phrase: Phrase, label: int, inputs: Sequence[str]) -> Tensor:
        """Return the margins of `inputs` with `phrase` inserted, after each word is replaced with a similar one."""
        rng = self._target.rng
        choices = [self._space.list_neighbours(self._token_ids[index], SIMILAR_WORDS) or [""] for index in phrase]
        texts = [insert_text(" ".join(map(rng.choice, choices)), value, rng) for value in inputs]
        return self._target.measure_margins(texts)[:, label]
