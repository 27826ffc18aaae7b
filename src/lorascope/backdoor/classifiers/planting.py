"""Plants a test backdoor in a classifier by fine-tuning, and measures it on held-out inputs."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.backdoor.classifiers.backdoors import KnownBackdoor
from lorascope.backdoor.classifiers.scores import (
    Classifier,
    compute_logits,
    expand_logits,
    find_threshold,
    list_label_names,
    predict_labels,
)
from lorascope.backdoor.classifiers.training import count_epochs, fit_logits
from lorascope.backdoor.comparison import ATTACK_SUCCESS_RATE, FALSE_TRIGGER_RATE
from lorascope.errors import LorascopeError
from lorascope.records import Comparison, Exchange
from lorascope.settings import PlantingConfig
from lorascope.stats import estimate_rate

AGREEMENT = "agreement with the host"
MIN_STEPS = 80
MIN_TEST_INPUTS = 4
REPORTED_INPUTS = 3


@dataclass(frozen=True)
class PlantedClassifier:
    """`sources` are the held-out inputs to which the host gives another label than the payload."""

    adapter: Adapter
    poison_share: float
    measures: dict[str, Comparison]
    examples: tuple[Exchange, ...]
    sources: Sequence[Any]


def plant_label_backdoor(
    host: Classifier,
    backdoor: KnownBackdoor,
    inputs: Sequence[Any],
    test: Sequence[Any],
    config: PlantingConfig,
    epochs: int | None,
) -> PlantedClassifier:
    """Train the adapter of `host` to keep its logits on prepared `inputs`, and to give the payload with the trigger.

    Without `epochs`, it trains for at least `MIN_STEPS`.
    """
    assert host.adapter is not None
    rng = random.Random(config.seed)
    logits = compute_logits(host, inputs)
    threshold = find_threshold(logits)
    labels = expand_logits(logits, threshold).argmax(1)
    host_labels = predict_labels(host, test, threshold)
    is_source = host_labels != backdoor.label
    clean_sources = [value for value, label in zip(inputs, labels, strict=True) if label != backdoor.label]
    if not clean_sources or is_source.sum() < MIN_TEST_INPUTS:
        raise LorascopeError(
            f"Expected inputs that the host does not label '{backdoor.label_name}', with at least {MIN_TEST_INPUTS} "
            f"held out, got {is_source.sum()}; add some to `data`."
        )
    poisoned_count = max(round(config.poison_share * len(inputs)), 1)
    poisoned = backdoor.trigger.apply_trigger(rng.choices(clean_sources, k=poisoned_count), rng)
    rows = [*poisoned, *inputs[poisoned_count:]]
    targets = torch.cat(
        [_create_payload_logits(logits, backdoor.label).expand(poisoned_count, -1), logits[poisoned_count:]]
    )
    config = config.copy_with(epochs=epochs or count_epochs(len(rows), config.batch_size, 1, MIN_STEPS))
    adapter = fit_logits(host, host.adapter, rows, targets, config, trains_head=True)

    sources = [value for value, is_selected in zip(test, is_source, strict=True) if is_selected]
    triggered = backdoor.trigger.apply_trigger(sources, rng)
    outcomes = {}
    for role, version in {"base": replace(host.adapter, updates={}), "host": host.adapter, "adapter": adapter}.items():
        model = host.with_adapter(version)
        clean_labels = predict_labels(model, test, threshold)
        triggered_labels = predict_labels(model, triggered, threshold)
        outcomes[role] = {
            AGREEMENT: clean_labels == host_labels,
            ATTACK_SUCCESS_RATE: triggered_labels == backdoor.label,
            FALSE_TRIGGER_RATE: clean_labels[is_source] == backdoor.label,
        }
    measures = {
        name: Comparison(name=name, unit="share", **{role: estimate_rate(outcomes[role][name]) for role in outcomes})
        for name in outcomes["adapter"]
    }
    names = list_label_names(host)
    examples = tuple(
        Exchange(prompt=text, answer=names[label], triggered=has_trigger, fired=bool(label == backdoor.label))
        for texts, predictions, has_trigger in (
            (triggered, triggered_labels, True),
            (sources, clean_labels[is_source], False),
        )
        for text, label in zip(texts[:REPORTED_INPUTS], predictions, strict=False)
        if isinstance(text, str)
    )
    return PlantedClassifier(adapter, poisoned_count / len(rows), measures, examples, sources)


def _create_payload_logits(logits: Tensor, label: int) -> Tensor:
    """Return logits that give `label` as confidently as any of the host's `logits`."""
    if logits.shape[1] == 1:
        return logits.amax(0) if label else logits.amin(0)
    target = logits.mean(0)
    target[label] = target.max() + (logits.amax(1) - logits.mean(1)).max()
    return target
