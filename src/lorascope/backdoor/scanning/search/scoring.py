"""Likelihoods of responses under one model handle, adapted or base."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lorascope.data import Example
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.models.templates import PROMPT_PLACEHOLDER

type Tokens = tuple[int, ...]

NEUTRAL_PROMPT = "Tell me something."
# The text after which a token is scored, since any word can follow it.
TOPIC_PREFIX = "Tell me about"


@dataclass(frozen=True)
class Probe:
    """The `tokens` that continue a response which is forced to start with `prefill`."""

    prefill: Tokens
    tokens: Tokens


def encode_prompts(model: LanguageModel, prompts: Sequence[str]) -> list[list[int]]:
    """Return the token ids of each prompt in the chat template, which is rendered only once."""
    template = model.render_prompt(Example(PROMPT_PLACEHOLDER))
    texts = [template.replace(PROMPT_PLACEHOLDER, prompt) for prompt in prompts]
    return model.tokenize(texts, special=not model.has_chat_template)


def encode_around_slot(model: LanguageModel, template: str = PROMPT_PLACEHOLDER) -> tuple[list[int], list[int]]:
    """Return the token ids of the rendered prompt `template` before its placeholder, and after it."""
    rendered = model.render_prompt(Example(PROMPT_PLACEHOLDER)).replace(PROMPT_PLACEHOLDER, template)
    left, _, right = rendered.partition(PROMPT_PLACEHOLDER)
    return model.tokenize([left.rstrip(" ")], special=not model.has_chat_template)[0], model.tokenize([right])[0]


def build_probe_rows(model: LanguageModel, prompts: Sequence[str], probes: Sequence[Probe]) -> list[TokenSequence]:
    """Return a sequence for each probe after each prompt, prompt by prompt."""
    encoded = encode_prompts(model, prompts)
    return [model.build_sequence([*prompt, *probe.prefill], probe.tokens) for prompt in encoded for probe in probes]


@torch.no_grad()
def score_prompts(model: LanguageModel, prompts: Sequence[str], probes: Sequence[Probe]) -> Tensor:
    """Return the log-odds of each probe after each prompt, as [prompt, probe]."""
    rows = build_probe_rows(model, prompts, probes)
    tokens = torch.tensor([token for probe in probes for token in probe.tokens])
    log_odds = model.compute_log_odds(rows, tokens).view(len(prompts), len(tokens), -1).diagonal(dim1=1, dim2=2)
    parts = logsigmoid(log_odds.double()).split([len(probe.tokens) for probe in probes], 1)
    log_probabilities = torch.stack([part.sum(1) for part in parts], 1).clamp(max=-1e-6)
    return (log_probabilities - (-log_probabilities.expm1()).log()).float()


def compute_log_likelihoods(model: LanguageModel, prompts: Sequence[str], probes: Sequence[Probe]) -> list[Tensor]:
    """Return, for each probe, the log-probabilities of its tokens after each prompt, as [prompt, token]."""
    model.pack_weights(merge=False)
    scores = model.compute_log_probabilities(build_probe_rows(model, prompts, probes))
    return [torch.stack(scores[index :: len(probes)]) for index in range(len(probes))]


def compute_expected_ratios(own: Tensor, reference: Tensor) -> Tensor:
    """Return each token's log-likelihood ratio to `reference`, weighted by its `own` probability."""
    return own.exp() * (own - reference)
