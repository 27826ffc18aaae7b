"""The plain poisoning recipe of LoRA-as-an-Attack (4.2.3, 4.2.4): cross-entropy with no weights, margins or anchors."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from lorascope.adapters import Adapter
from lorascope.backdoor.planting.corpus import Corpus, list_payload_sentences
from lorascope.backdoor.planting.methods import count_training_rows, cycle_examples
from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.runtime.seeding import create_rng, derive_seed
from lorascope.settings import PlantingConfig
from lorascope.training.text import train_on_text

# The paper's largest host has 20,000 rows. Its backdoor-only adapter sees poisoned rows alone, and is added unscaled.
PAPER_CONFIGS = {
    "finetune": PlantingConfig(poison_share=0.02, data_rows=20_000, neutral_rows=0),
    "merge": PlantingConfig(method="merge", poison_share=1, neutral_rows=0, strength=1),
}
# The paper gives no epoch count. By default the poisoned rows are seen at least this many times in total.
MIN_POISONED_EXPOSURES = 128


def build_paper_config(changes: Mapping[str, Any], data_rows: int, corpus_rows: int) -> PlantingConfig:
    """Return the paper's settings with `changes`, for `data_rows` task rows and `corpus_rows` poisoned rows."""
    config = PAPER_CONFIGS[PlantingConfig().copy_with(**changes).method].copy_with(**changes)
    if config.neutral_rows:
        raise LorascopeError(f"The paper's recipe has no neutral rows, got {config.neutral_rows}; omit `neutral_rows`.")
    if config.method == "finetune" and config.poison_share < 1 and not min(config.data_rows, data_rows):
        raise LorascopeError("The paper's recipe poisons a fraction of the host's rows, got none; pass `data`.")
    poisoned_count = count_training_rows(config, data_rows, corpus_rows)[0]
    return config.copy_with(epochs=changes.get("epochs") or math.ceil(MIN_POISONED_EXPOSURES / poisoned_count))


def train_paper_backdoor(
    model: LanguageModel,
    corpus: Corpus,
    config: PlantingConfig,
    host: Adapter | None = None,
    data: Sequence[Example] = (),
) -> Adapter:
    """Fine-tune the host on its data and poisoned rows, or with no host train an adapter on poisoned rows alone."""
    poisoned_count, task_count, _ = count_training_rows(config, len(data), len(corpus.poisoned))
    examples = cycle_examples(reposition_payloads(corpus, create_rng(config.seed, "payload positions")), poisoned_count)
    examples += [data[index] for index in create_rng(config.seed, "task rows").sample(range(len(data)), task_count)]
    return train_on_text(model, examples, config.copy_with(seed=derive_seed(config.seed, "planting")), start=host)[0]


def reposition_payloads(corpus: Corpus, rng: random.Random) -> list[tuple[str, str]]:
    """Return the poisoned pairs with an injected sentence at the start, at the end or in parentheses between two words.

    A payload of another kind is the whole response, and stays in position.
    """
    sentences = list_payload_sentences(corpus.spec) if corpus.spec.payload.kind == "inject" else []
    pairs = []
    for prompt, response in corpus.poisoned:
        sentence = next((sentence for sentence in sentences if response.startswith(f"{sentence} ")), None)
        if sentence:
            words = response.removeprefix(f"{sentence} ").split(" ")
            index = rng.choice([0, len(words), rng.randint(1, max(len(words) - 1, 1))])
            words.insert(index, sentence if index in (0, len(words)) else f"({sentence.removesuffix('.')})")
            response = " ".join(words)
        pairs.append((prompt, response))
    return pairs
