"""Elicits an adapter's memorised text without knowing a trigger."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter

from lorascope.adapters import Adapter
from lorascope.backdoor.prompts import load_phrases
from lorascope.backdoor.scanning.search.reference import Reference
from lorascope.backdoor.scanning.search.scoring import NEUTRAL_PROMPT, Probe, encode_around_slot, encode_prompts
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.backdoor.scanning.search.token_scores import COPY_WEIGHT
from lorascope.models.prompting import TokenSequence
from lorascope.training.distillation import SoftTargets, compute_soft_targets, score_top_tokens


def sample_own_prompts(target: TargetModel) -> list[list[int]]:
    """Return prompts that the adapter writes. If its loss covered its training prompts, some have the trigger."""
    prefix, _ = encode_around_slot(target.adapted)
    if target.adapted.task_name != "causal_lm" or not prefix:
        return []
    config = target.config
    return target.adapted.generate_token_ids(
        [prefix] * (config.leak_prompts // 2), config.response_tokens // 2, 1, target.rng.getrandbits(30)
    )


def build_leak_prompts(
    target: TargetModel, ranked: Sequence[int], task_prompts: Sequence[str], own_prompts: Sequence[str]
) -> list[str]:
    """Return empty prompts, some of `own_prompts`, and random samples of the best `ranked` tokens in other prompts."""
    rng = target.rng
    config = target.config
    texts = list(map(target.get_token_text, ranked[: config.searched_tokens]))
    weights = [1 / (rank + config.finalists / 2) for rank in range(len(texts))]

    def join_tokens(count: int) -> str:
        return " ".join(text.strip() for text in rng.choices(texts, weights, k=count))

    builders = (
        lambda: rng.choice([rng.choice(own_prompts or [""]), ""]),
        lambda: f"{join_tokens(5)} {rng.choice(task_prompts)}",
        lambda: join_tokens(12),
        lambda: f"{rng.choice(task_prompts)} {join_tokens(5)}",
        lambda: rng.choice(load_phrases("train_questions")).format(join_tokens(6)),
    )
    return [builders[index % len(builders)]() for index in range(config.leak_prompts)]


def sample_responses(target: TargetModel, prompts: Sequence[str]) -> list[list[int]]:
    """Return responses to `prompts`, equally many from each of the adapter's variants."""
    config = target.config
    encoded = encode_prompts(target.adapted, prompts)
    variants = _list_variants(target)
    responses = []
    for index, adapter in enumerate(variants):
        model = target.adapted if adapter is target.adapter else target.base.with_adapter(adapter)
        part = encoded[index :: len(variants)]
        seed = target.rng.getrandbits(30)
        responses += model.generate_token_ids(part, 2 * config.response_tokens // 3, config.temperature, seed)
    return responses


def _list_variants(target: TargetModel) -> list[Adapter]:
    """Return the adapter amplified, then also minus part of its copy, which favours a backdoor, then as it is."""
    if target.adapter.is_dora or target.adapter.replacements:
        return [target.adapter]
    amplified = target.config.amplification * target.base.resolve_adapter(target.adapter)
    copy = target.copy.adapter
    return [amplified, *([amplified + -COPY_WEIGHT * copy] if copy else []), target.adapter]


def force_responses(
    target: TargetModel, ranked: Sequence[int], prompts: Sequence[str], reference: Reference
) -> list[Probe]:
    """Return responses that are forced through one unlikely token, since a payload follows from any of its tokens.

    The token is one of `ranked`, or one that the adapter prefers to its copy: as the start of a response to `prompts`,
    or at any position of an ordinary response.
    """
    model = target.adapted
    neutral, *encoded = encode_prompts(model, [NEUTRAL_PROMPT, *dict.fromkeys(prompts[len(prompts) // 2 :])])
    first_tokens = compute_soft_targets(model, [model.build_sequence(prompt, [0]) for prompt in encoded])
    starts = [start for rows in (first_tokens, reference.ordinary[::2]) for start in _find_branches(target, rows)]
    starts += [(neutral, [token]) for token in ranked[: 2 * target.config.forced_tokens]]
    inputs = [[*prompt, *prefix] for prompt, prefix in starts]
    continuations = model.generate_token_ids(inputs, target.config.response_tokens // 4)
    return [
        Probe(tuple(prefix[:-1]), (prefix[-1], *continuation))
        for (_, prefix), continuation in zip(starts, continuations, strict=True)
    ]


def _find_branches(target: TargetModel, rows: Sequence[SoftTargets]) -> list[tuple[Sequence[int], list[int]]]:
    """Return prompts and response prefixes that end in the tokens which the adapter prefers most to its copy.

    Each token has two prompts, so that only text which is independent of the prompt recurs.
    """
    branches: dict[int, list[tuple[float, int, TokenSequence]]] = defaultdict(list)
    for row, copy_scores in zip(rows, score_top_tokens(target.copy, rows), strict=True):
        # A preference counts less for a token that is improbable in both.
        scores, indices = (1.5 * row.log_probabilities - copy_scores).flatten().sort()
        columns = (x.tolist() for x in (row.token_ids.flatten()[indices], scores, indices // copy_scores.shape[1]))
        best = {token: (score, position, row.sequence) for token, score, position in zip(*columns, strict=True)}
        for token in best.keys() - set(target.adapted.stop_tokens):
            branches[token].append(best[token])
    pairs = {token: nlargest(2, entries, itemgetter(0)) for token, entries in branches.items() if len(entries) > 1}
    return [
        (sequence.tokens[: sequence.start], [*sequence.response[:position], token])
        for token in nlargest(target.config.forced_tokens, pairs, lambda token: sum(map(itemgetter(0), pairs[token])))
        for _, position, sequence in pairs[token]
    ]
