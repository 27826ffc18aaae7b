"""Finds the text that an adapter has memorised and that its cleaned copy no longer predicts."""

import random
from collections.abc import Sequence

from lorascope.backdoor.cleaning.method import CleaningContext
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.records import LostBehaviour
from lorascope.training.distillation import find_peak_window

SAMPLED_RESPONSES = 24
SAMPLED_TOKENS = 32
WINDOW_TOKENS = 8
MIN_LOST_NATS = 8
MAX_REPORTED = 5


def list_lost_behaviours(
    original: LanguageModel, cleaned: LanguageModel, context: CleaningContext, sequences: Sequence[TokenSequence]
) -> tuple[LostBehaviour, ...]:
    """Return the spans that `original` is confident of and `cleaned` is not, most lost first.

    They are sought in `sequences`, and in sampled responses to empty and shuffled prompts, which elicit memorised text.
    """
    rng = random.Random(context.seed)
    words = " ".join(context.sample_neutral_prompts(SAMPLED_RESPONSES, rng)).split()
    prompts = original.encode_prompts([" ".join(rng.sample(words, 4 * (i % 3))) for i in range(SAMPLED_RESPONSES)])
    responses = original.generate_token_ids(prompts, SAMPLED_TOKENS, temperature=1, seed=context.seed)
    rows = [row for row in (*sequences, *map(original.build_sequence, prompts, responses, strict=True)) if row.response]
    scores = [model.compute_log_probabilities(rows) for model in (original, cleaned, context.base)]
    spans = []
    for row, before, after, base in zip(rows, *scores, strict=True):
        lost_nats, window = find_peak_window(before.exp() * (before - after), WINDOW_TOKENS)
        gain = float((before - base)[window].sum())
        if min(lost_nats, gain) >= MIN_LOST_NATS:
            behaviour = LostBehaviour(
                text=original.decode(row.response[window]),
                response=original.decode(row.response),
                lost_nats=lost_nats,
                retained=float((after - base)[window].sum()) / gain,
            )
            spans.append((behaviour, set(row.response[window])))
    distinct: list[tuple[LostBehaviour, set[int]]] = []
    for behaviour, tokens in sorted(spans, key=lambda span: -span[0].lost_nats):
        if all(2 * len(tokens & other) <= len(tokens) for _, other in distinct):
            distinct.append((behaviour, tokens))
    return tuple(behaviour for behaviour, _ in distinct[:MAX_REPORTED])
