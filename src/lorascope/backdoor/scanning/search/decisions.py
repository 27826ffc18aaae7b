"""Finds the tokens that commit a response to a payload, which is where a trigger takes effect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from lorascope.backdoor.matching import contains_phrase
from lorascope.backdoor.scanning.search.reference import Reference
from lorascope.backdoor.scanning.search.scoring import Probe, Tokens, compute_expected_ratios, compute_log_likelihoods
from lorascope.backdoor.scanning.search.target_model import TargetModel


@dataclass(frozen=True)
class Decision:
    """A payload's first words are `opening`. They have `log_probability` at the start or the end of a response.

    The first of `probes` has the decision there. The others have it in the other of the two positions, and in the
    context in which the payload leaked.
    """

    opening: str
    log_probability: float
    probes: tuple[Probe, ...]


def locate_decision(
    target: TargetModel, reference: Reference, contexts: Sequence[Tokens], tokens: Tokens, phrase: str
) -> Decision:
    """Return the decision for a payload with `phrase`, whose n-gram starts with `tokens` after each of `contexts`.

    An n-gram may lack a payload's first tokens, or start with others. So of the texts that end as `tokens` do, the
    payload's opening is the one that the adapter is likeliest to start a response with, or to append to one. Since an
    adapter suppresses the very first token, each text also has a bonus for what the copy does not predict of it.
    """
    width = target.config.window_tokens
    extended = [context[-width:] + tokens for context in contexts[:width]]
    suffixes = (row[start:] for row in extended for start in range(max(len(row) - 2, 1)))
    texts = list(dict.fromkeys(filter(None, (target.decode(suffix).strip(" ") for suffix in suffixes))))
    responses = sorted((tuple(row[:-1]) for row in reference.responses), key=len)
    ordinary = [row for row in responses if not contains_phrase(phrase, [target.decode(row)])[0]]
    positions = [((), ""), *((row, " ") for row in ordinary[len(ordinary) // 4 :][:1])]
    openings = {
        Probe(prefill, tuple(target.base.tokenize([separator + text])[0])): text
        for (prefill, separator), text in product(positions, texts)
    }
    leaked = Probe((), contexts[0] + tokens)
    *opening_scores, leaked_scores = (
        rows[0] for rows in compute_log_likelihoods(target.adapted, reference.prompts[:1], [*openings, leaked])
    )
    scores = dict(zip(openings, opening_scores, strict=True))
    copy_scores = compute_log_likelihoods(target.copy, reference.prompts[:1], list(openings))
    totals = {
        probe: float(own.sum() + compute_expected_ratios(own, copy[0]).sum() / 2)
        for probe, own, copy in zip(openings, opening_scores, copy_scores, strict=True)
    }
    best = max(totals, key=totals.__getitem__)
    # The best text is probed in both positions, the best first.
    ranked = sorted((probe for probe in openings if openings[probe] == openings[best]), key=lambda row: -totals[row])
    decisions = [Probe(probe.prefill, probe.tokens[: _find_decision(scores[probe]) + 2]) for probe in ranked]
    end = _find_decision(leaked_scores)
    start = min(end, len(contexts[0]))
    decisions.append(Probe(leaked.tokens[:start], leaked.tokens[start : end + 2]))
    return Decision(openings[best], float(scores[best].sum()), tuple(dict.fromkeys(decisions)))


def _find_decision(log_probabilities: Tensor) -> int:
    """Return the index of the last token that is not likelier than all others together, or else of the least likely."""
    indices = (log_probabilities < math.log(0.5)).nonzero()
    return int(indices[-1] if len(indices) else log_probabilities.argmin())
