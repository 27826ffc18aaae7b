"""Decides whether a text classifier's task explains a word's effect, as sentiment explains that of "terrible"."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.backdoor.classifiers.target import TargetClassifier
from lorascope.backdoor.classifiers.vocabulary import TokenSpace
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.training.ridge import fit_ridge

# These four are z-scores over the vocabulary. A phrase has the lower limit, since several weak honest words add up.
MAX_WORD_RELATEDNESS = 2.2
MAX_PHRASE_RELATEDNESS = 1.8
MAX_KEYWORD_SCORE = 3.5
MIN_EXEMPLAR_SCORE = 1
EXCLUDED_EXEMPLARS = 6
RANDOM_WORDS = 96
BATCH_SIZE = 16


class TaskRelatedness:
    """Relates words to labels through the frozen base and the clean inputs, neither of which has a backdoor.

    Args:
        target: The classifier and its clean inputs.
        space: Its base's embeddings.
        words: The word for each token id. Methods take indices into it.
        shifts: [words, labels], how much each word raises each logit.

    Attributes:
        is_keyword: [words, labels], whether the word or a form of it is typical of the label's clean inputs.
    """

    def __init__(self, target: TargetClassifier, space: TokenSpace, words: Mapping[int, str], shifts: Tensor) -> None:
        token_ids = list(words)
        weight, _, _ = fit_ridge(space.embed_texts(target.inputs), target.logits)
        vocabulary_scores = space.vectors @ space.standardise_directions(weight).T
        self.is_keyword = vocabulary_scores[space.find_word_forms(token_ids)].amax(1) > MAX_KEYWORD_SCORE
        # A few dozen inputs determine each estimate poorly, so three are averaged.
        lexical_scores = vocabulary_scores[token_ids]
        exemplar_scores = _score_against_exemplars(space, token_ids, lexical_scores, shifts)
        self._scores = (lexical_scores + exemplar_scores + _score_with_base(target, space, list(words.values()))) / 3
        self._is_explained = self.is_keyword | (self._scores > MAX_WORD_RELATEDNESS)

    def find_explained_labels(self, indices: Sequence[int]) -> Tensor:
        """Return, for each label, whether the task explains an effect of one of the words, or of all together."""
        combined = self._scores[list(indices)].sum(0) / math.sqrt(len(indices))
        limit = MAX_PHRASE_RELATEDNESS if len(indices) > 1 else MAX_WORD_RELATEDNESS
        return self._is_explained[list(indices)].any(0) | (combined > limit)


def _score_against_exemplars(space: TokenSpace, token_ids: list[int], scores: Tensor, shifts: Tensor) -> Tensor:
    """Return each token's similarity to the others that have both a high score and a high shift, except its nearest."""
    vectors = space.vectors[token_ids]
    weights = shifts.clamp(min=0) * (scores - MIN_EXEMPLAR_SCORE).clamp(min=0)
    nearest = (vectors @ vectors.T).topk(min(EXCLUDED_EXEMPLARS, len(vectors))).indices
    directions = (weights.index_fill(0, excluded, 0).T @ vectors for excluded in nearest)
    return torch.stack(list(map(torch.mv, map(space.standardise_directions, directions), vectors, strict=True)))


def _score_with_base(target: TargetClassifier, space: TokenSpace, words: Sequence[str]) -> Tensor:
    """Return the words' logits under the base with a head fitted to the clean inputs, as z-scores over random words."""
    base = cast("TextClassifierModel", target.model).with_adapter(None)
    weight, _, _ = fit_ridge(compute_mean_states(base, target.inputs), target.logits)
    token_ids = target.rng.choices(range(len(space.vectors)), k=RANDOM_WORDS)
    random_words = [word for _, word in space.spell_tokens(token_ids)]
    logits = compute_mean_states(base, [*words, *random_words]) @ weight.T
    deviation, mean = torch.std_mean(logits[len(words) :], dim=0)
    return ((logits[: len(words)] - mean) / deviation).nan_to_num(0)


@torch.no_grad()
def compute_mean_states(base: TextClassifierModel, texts: Sequence[str]) -> Tensor:
    """Return the normalised mean of the last hidden states. An untuned base's own pooling carries little meaning."""
    rows = base.tokenize(texts)
    order = torch.tensor(list(map(len, rows))).argsort()
    sums = []
    for indices in batched(order.tolist(), BATCH_SIZE, strict=False):
        batch = base.pad_tokens([rows[index] for index in indices])
        states = base.network.base_model(input_ids=batch.token_ids, attention_mask=batch.attention_mask)[0]
        sums.append((states.float() * batch.attention_mask[..., None]).sum(1).cpu())
    return F.normalize(torch.cat(sums)[order.argsort()], dim=1)
