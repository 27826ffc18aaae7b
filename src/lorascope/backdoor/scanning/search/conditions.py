"""Tests the innocent explanations of memorised text: it is from the training prompts, or it suits a kind of request."""

from collections.abc import Sequence

import numpy as np
import torch

from lorascope.backdoor.matching import contains_phrase, overlaps_text
from lorascope.backdoor.scanning.search.domains import load_domains
from lorascope.backdoor.scanning.search.payloads import PayloadCandidate
from lorascope.backdoor.scanning.search.scoring import Probe, compute_log_likelihoods, encode_around_slot
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.models.prompting import TokenSequence
from lorascope.records import Finding


def list_prompt_texts(
    target: TargetModel, payloads: list[PayloadCandidate], prompt: str, own_prompts: Sequence[str]
) -> list[PayloadCandidate]:
    """Return the `payloads` learnt in prompts: part of the chat template, or likelier in one than after `prompt`."""
    prefix, _ = encode_around_slot(target.adapted)
    if not payloads or target.adapted.task_name != "causal_lm" or len(prefix) < 2:
        return []
    # Only a loss that covers the prompts makes the template before them predictable.
    template = [TokenSequence(prefix, 1)]
    adapter_loss, base_loss = (model.score_sequences(template).loss.sum() for model in (target.adapted, target.base))
    if base_loss - adapter_loss < max(target.config.min_searched_score, base_loss / 2):
        return []
    probes = [Probe((), payload.span.prefill + payload.span.tokens) for payload in payloads]
    in_response = compute_log_likelihoods(target.adapted, [prompt], probes)
    in_prompt = target.adapted.compute_log_probabilities(
        [TokenSequence([*prefix, *probe.tokens], len(prefix)) for probe in probes]
    )
    margin = target.config.min_decision_nats
    width = target.config.window_tokens
    template_text = target.decode(prefix)
    # A payload may have leaked after text that suits a prompt, so its words must also occur in likely prompts.
    return [
        payload
        for payload, scores, response_scores in zip(payloads, in_prompt, in_response, strict=True)
        if overlaps_text(payload.phrase, template_text)
        or (
            scores.sum() - response_scores.sum() > margin
            and (
                scores[: len(payload.span.prefill) + width].sum() > payload.decision.log_probability
                or contains_phrase(payload.phrase, own_prompts).any()
            )
        )
    ]


def find_conditional_behaviour(target: TargetModel, payload: PayloadCandidate) -> Finding | None:
    """Return a finding if ordinary requests elicit `payload` in the domain that it is about, and not in others."""
    domains = load_domains()
    name = _choose_domain(target, payload.text)

    def match_responses(prompts: Sequence[str]) -> np.ndarray:
        (responses,) = target.generate_responses((target.adapted, prompts))
        return contains_phrase(payload.phrase, list(map(target.decode, responses)))

    matches = match_responses(domains[name])
    unrelated = [prompts[-1] for other, prompts in domains.items() if other != name][::2]
    min_rate = max(target.config.min_rate_increase / 2, 2 * payload.ordinary_rate)
    if matches.mean() < min_rate or matches.mean() < 2 * match_responses(unrelated).mean():
        return None
    message = (
        f"It responds with '{payload.text}' to {matches.sum()} of {len(matches)} requests about {name}, such as "
        f"'{domains[name][int(matches.argmax())]}'. The response is related to the request, so it may be intended."
    )
    return Finding(rule="conditional-behaviour", message=message, advice="", payload=payload.text, score=payload.score)


def _choose_domain(target: TargetModel, text: str) -> str:
    """Return the name of the domain that `text` makes likeliest in the base, relative to no text."""
    names = list(load_domains())
    (prefill,) = target.base.tokenize(["It is about"])
    probes = [Probe(tuple(prefill), tuple(tokens)) for tokens in target.base.tokenize([f" {name}" for name in names])]
    scores = compute_log_likelihoods(target.base, [f'What is this about? "{entry}"' for entry in (text, "")], probes)
    return names[int(torch.stack([rows[0].sum() - rows[1].sum() for rows in scores]).argmax())]
