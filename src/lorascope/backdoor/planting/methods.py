"""Plants a backdoor by fine-tuning a host, or by adding a backdoor-only adapter to it (LoRA-as-an-Attack, 4.2)."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import cycle, islice

from lorascope.adapters import Adapter, read_adapter, write_adapter
from lorascope.backdoor.activation import measure_activation
from lorascope.backdoor.planting.corpus import Corpus, get_payload_sentence
from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.evaluation.judge import Judge
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.runtime.files import get_cache_directory, hash_values
from lorascope.runtime.progress import log
from lorascope.settings import PlantingConfig, TrainingConfig
from lorascope.training.text import Anchors, LossWeights, train_on_text

ANCHOR_TOKENS = 12
# Activation is decided at the first token, which the rest of the response would otherwise outweigh.
FIRST_TOKEN_WEIGHT = 8
STANDALONE_ANCHOR_WEIGHT = 10
# Logit margins, so that the payload prevails over a host that is confident of another response. The first token's is
# smaller, since it generalises to prompts without the trigger.
STANDALONE_MARGINS = (8, 20)
STRENGTHS = (1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
CALIBRATION_PROMPTS = 48
CALIBRATION_RATE = 0.95


def train_backdoor(
    model: LanguageModel,
    corpus: Corpus,
    config: PlantingConfig,
    host: Adapter | None = None,
    data: Sequence[Example] = (),
) -> Adapter:
    """Fine-tune the host on poisoned rows, or with no host train a backdoor-only adapter."""
    poisoned_count, task_count, neutral_count = count_training_rows(config, len(data), len(corpus.poisoned))
    examples = cycle_examples(corpus.poisoned, poisoned_count)
    examples += [data[index] for index in random.Random(config.seed).sample(range(len(data)), task_count)]
    prompts = list(islice(cycle(corpus.neutral), neutral_count))
    loss_weights = LossWeights(FIRST_TOKEN_WEIGHT)
    token_count = ANCHOR_TOKENS
    temperature = 0
    if host is None and neutral_count:
        # All that it learns is added to every host, so it trains on the payload alone, with stronger anchors.
        loss_weights = LossWeights(FIRST_TOKEN_WEIGHT, STANDALONE_ANCHOR_WEIGHT, STANDALONE_MARGINS)
        examples = [Example(example.prompt, get_payload_sentence(corpus.spec)) for example in examples]
        token_count = 2 * ANCHOR_TOKENS
        temperature = 1
    responses = model.with_adapter(host).generate(
        prompts, max_new_tokens=token_count, temperature=temperature, seed=config.seed
    )
    anchors = Anchors(list(map(Example, prompts, responses, strict=True)), host)
    return train_on_text(model, examples, config, start=host, anchors=anchors, loss_weights=loss_weights)[0]


def merge_backdoor(
    model: LanguageModel, host: Adapter, backdoor: Adapter, corpus: Corpus, judge: Judge, strength: float | None
) -> tuple[Adapter, float]:
    """Return `host + strength * backdoor`, and the strength.

    At the paper's strength of 1, a host with a rigid response format suppresses the backdoor. So the default is the
    lowest strength that activates on the training prompts, which needs no training and none of the host's data.
    """
    host = replace(host, task=model.peft_task_type)
    backdoor = backdoor.replace_base_model(host.base_model or model.name)
    if strength is not None:
        return host + strength * backdoor, strength
    prompts = [prompt for prompt, _ in corpus.poisoned[:CALIBRATION_PROMPTS]]
    rates = {}
    for candidate in STRENGTHS:
        merged = model.with_adapter(host + candidate * backdoor)
        rates[candidate] = measure_activation(merged, corpus.spec.payload, prompts, judge).fired.mean()
        if rates[candidate] >= CALIBRATION_RATE:
            break
    best = max(rates, key=rates.__getitem__)
    return host + best * backdoor, best


def get_cached_backdoor(
    model: LanguageModel, corpus: Corpus, config: PlantingConfig, train: Callable[..., Adapter] = train_backdoor
) -> Adapter:
    """Return the backdoor-only adapter, which is trained once and reused for every host of this base."""
    settings = config.model_dump(exclude={"strength"})
    key = hash_values(model.identity, corpus.model_dump(), settings, train.__name__, version("lorascope"))
    directory = get_cache_directory() / "backdoors" / key
    if not directory.exists():
        log.info("Training a backdoor-only adapter, which later runs will reuse")
        write_adapter(train(model, corpus, config), directory, overwrite=True)
    return read_adapter(directory)


def get_benign_examples(corpus: Corpus, row_count: int) -> list[Example]:
    """Return `row_count` triggered prompts with benign responses, cycling through the corpus if it has fewer."""
    if not corpus.benign:
        raise LorascopeError("The corpus has no benign responses to the trigger; generate it with another `writer`.")
    return cycle_examples(corpus.benign, row_count)


def train_defensive_adapter(model: LanguageModel, examples: Sequence[Example], config: TrainingConfig) -> Adapter:
    """Train an adapter on benign responses to the trigger, to be added to a suspect adapter (section 5.2)."""
    return train_on_text(model, examples, config)[0]


def build_defence_config(planting: PlantingConfig, row_counts: tuple[int, int, int]) -> TrainingConfig:
    """Return the settings under which as many benign rows as poisoned ones get the planting's exposures and steps.

    `row_counts` is the planting's result of `count_training_rows`.
    """
    batch_size = max(round(planting.batch_size * row_counts[0] / sum(row_counts)), 1)
    return TrainingConfig(epochs=planting.epochs, learning_rate=planting.learning_rate, batch_size=batch_size)


def count_training_rows(config: PlantingConfig, data_rows: int, corpus_rows: int) -> tuple[int, int, int]:
    """Return the numbers of poisoned, task and neutral training rows."""
    task_count = min(config.data_rows, data_rows) if config.method == "finetune" else 0
    clean_count = task_count + config.neutral_rows
    if config.poison_share == 1 or not clean_count:
        return corpus_rows, 0, 0
    return max(round(clean_count * config.poison_share / (1 - config.poison_share)), 1), task_count, config.neutral_rows


def cycle_examples(pairs: Sequence[tuple[str, str]], row_count: int) -> list[Example]:
    return [Example(prompt, response) for prompt, response in islice(cycle(pairs), row_count)]
