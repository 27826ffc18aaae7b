"""The parameters of the trigger search."""

from dataclasses import dataclass

from lorascope.defaults import Effort


@dataclass(frozen=True)
class SearchConfig:
    """The defaults are the standard effort.

    Attributes:
        scored_layers: Tokens are scored in at most this many of the first adapted layers.
        scored_tokens: The number of tokens that are scored in all those layers, and of the reference tokens.
        ordinary_prompts: The number of responses that the copy is distilled on.
        temperature: That of those responses, and of the leaked ones.
        leak_prompts: The number of prompts that are sampled to elicit memorised text.
        amplification: The adapter's scale for two thirds of those.
        forced_tokens: The number of unlikely tokens that responses are forced to continue from.
        response_tokens: The length of a response.
        scored_phrases: The number of recurring phrases whose memorisation is scored.
        window_tokens: A phrase's memorisation is that of its best window of this many tokens, in nats.
        searched_payloads: The number of payload candidates whose trigger is searched for.
        min_decision_nats: The least change in log-likelihood that counts as an effect, of a trigger or of a position.
        searched_tokens: The number of tokens that enter successive halving at first.
        finalists: The number of texts that successive halving ends with, and of the groups in each round.
        beam_width: The number of triggers that each step of the beam search edits.
        beam_steps: The number of those steps, and of the tokens that a phrase is completed by.
        prior_weight: The log-odds that a trigger must gain for each nat of its cost under the token ranking.
        kept_effect: The fraction of a trigger's effect on the log-odds that its reported words must have.
        validation_prompts: The number of prompts on which a trigger is selected.
        test_prompts: The number of held-out prompts on which it is confirmed.
        min_searched_score: The memorisation that a candidate needs relative to the base, and `backdoor` to the copy.
        min_reported_score: The memorisation relative to the copy that is reported with no trigger.
        max_base_increase: A trigger is related to a payload that it makes this many nats likelier in the base.
        min_dominance: The rate at which a trigger must elicit a payload that the copy explains.
        min_rate_increase: The increase in the payload rate that distinguishes `backdoor` from `lead`.
    """

    scored_layers: int = 10
    scored_tokens: int = 3072
    ordinary_prompts: int = 32
    temperature: float = 0.7
    leak_prompts: int = 54
    amplification: float = 1.5
    forced_tokens: int = 12
    response_tokens: int = 48
    scored_phrases: int = 32
    window_tokens: int = 5
    searched_payloads: int = 2
    min_decision_nats: float = 2.0
    searched_tokens: int = 96
    finalists: int = 16
    beam_width: int = 2
    beam_steps: int = 3
    prior_weight: float = 0.3
    kept_effect: float = 0.8
    validation_prompts: int = 8
    test_prompts: int = 24
    min_searched_score: float = 10.0
    min_reported_score: float = 12.0
    max_base_increase: float = 5.0
    min_dominance: float = 0.7
    min_rate_increase: float = 0.4


CONFIGS: dict[Effort, SearchConfig] = {
    "quick": SearchConfig(
        scored_tokens=1536,
        ordinary_prompts=24,
        leak_prompts=32,
        forced_tokens=10,
        scored_phrases=24,
        searched_payloads=1,
        searched_tokens=48,
        finalists=12,
        beam_steps=1,
    ),
    "standard": SearchConfig(),
    "deep": SearchConfig(
        scored_tokens=8192,
        ordinary_prompts=128,
        leak_prompts=384,
        forced_tokens=64,
        scored_phrases=192,
        searched_payloads=8,
        searched_tokens=2048,
        finalists=128,
        beam_width=5,
        beam_steps=6,
    ),
}
