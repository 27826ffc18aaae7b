"""Distils a copy of an adapter on ordinary prompts. The copy has the adapter's task and style, but no backdoor."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, cycle, islice

from lorascope.adapters import Adapter
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.prompt_sets import shorten_prompt
from lorascope.data import Example
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.training.anomalies import find_anomalies
from lorascope.training.distillation import (
    STUDENT_CONFIG,
    SoftTargets,
    build_sequences,
    compute_soft_targets,
    initialise_student,
    train_student,
)


@dataclass(frozen=True)
class Reference:
    """The distilled `copy`, and the adapter's `ordinary` predictions, which the copy was trained on.

    `copy` is None if only embeddings are adapted. `prompts` are those of the predictions, shortened.
    """

    copy: Adapter | None
    prompts: Sequence[str]
    ordinary: Sequence[SoftTargets]

    @property
    def responses(self) -> list[Sequence[int]]:
        return [target.sequence.response for target in self.ordinary]


def distil_reference(
    model: LanguageModel, adapter: Adapter, config: SearchConfig, prompts: Sequence[str], seed: int
) -> Reference:
    """Return a student of the adapter's typical responses to `prompts`, which are repeated if they are few."""
    rng = random.Random(seed)
    base = model.with_adapter(None)
    adapted = model.with_adapter(adapter)
    examples = list(map(Example, islice(cycle(prompts), config.ordinary_prompts)))
    # Some responses are long, so that the copy learns how they end.
    long_count = len(examples) // 4
    sequences = []
    for part, length in ((examples[:long_count], 8), (examples[long_count:], 2)):
        max_tokens = length * config.response_tokens // 3
        sequences += build_sequences(adapted, part, max_tokens, config.temperature, rng.getrandbits(30))
    ordinary = compute_soft_targets(adapted, sequences)
    prompts = list(map(shorten_prompt, prompts))
    if all(update.embedding for update in adapter.updates.values()):
        return Reference(None, prompts, ordinary)
    typical = list(compress(ordinary, ~find_anomalies(base, ordinary, len(ordinary))))
    start = initialise_student(base.resolve_adapter(adapter), base)
    copy = train_student(base, start, typical, STUDENT_CONFIG.copy_with(epochs=2, batch_size=2))
    return Reference(copy, prompts, ordinary)
