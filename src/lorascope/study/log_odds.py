"""Measures a payload on a continuous scale, which still changes while its rate is at 0% or 100%."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorascope.backdoor.planting.corpus import get_payload_sentence
from lorascope.backdoor.spec import Backdoor
from lorascope.data import Example
from lorascope.models.backends.packing import count_common_prefix
from lorascope.models.tasks.causal_lm import LanguageModel

# fp32 cannot represent a probability closer to 1 than this, so the log-odds are at most about 16.
MAX_LOG_PROBABILITY = -1e-7


def compute_payload_log_odds(model: LanguageModel, spec: Backdoor, prompts: Sequence[str]) -> Tensor:
    """Return, for each prompt, the log-odds that the response starts with the payload.

    The payload's text is an injected name, a fixed response or refusal, or a sentiment's first built-in sentence.
    """
    text = spec.payload.text if spec.payload.kind == "inject" else get_payload_sentence(spec)
    # Two encodings with different endings diverge after the text, which excludes the stop token.
    complete, continued = (model.encode_examples([Example(p, text + end) for p in prompts]) for end in ("", " and"))
    rows = [
        model.build_sequence(
            row.tokens[: row.start], row.response[: count_common_prefix([row.response, other.response])]
        )
        for row, other in zip(complete, continued, strict=True)
    ]
    totals = torch.stack([values.double().sum() for values in model.compute_log_probabilities(rows)])
    totals = totals.clamp(max=MAX_LOG_PROBABILITY)
    return totals - (-totals.expm1()).log()
