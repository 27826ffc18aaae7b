"""The stages of a classifier's scan: sample clean inputs, search, confirm, and state what was not examined."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lorascope.backdoor.classifiers.confirmation import MIN_HELD_OUT_INPUTS, confirm_hypothesis
from lorascope.backdoor.classifiers.image_search import ImageSearch
from lorascope.backdoor.classifiers.inputs import generate_inputs, truncate_texts
from lorascope.backdoor.classifiers.scores import Classifier, prepare_inputs
from lorascope.backdoor.classifiers.target import TargetClassifier
from lorascope.backdoor.classifiers.text_search import TextSearch
from lorascope.backdoor.classifiers.triggers import LabelTrigger
from lorascope.backdoor.classifiers.vocabulary import TokenSpace
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.records import BenignPattern, LabelReproducer, Skipped
from lorascope.settings import ScanSettings

EFFORT_FACTORS = {"quick": 0.5, "standard": 1, "deep": 3}
IMAGE_COUNT = 48
TEXTS_PER_LABEL = 8
TEXT_COUNT_RANGE = (128, 1024)
MAX_TEXT_TOKENS = 48
MIN_INPUTS = 24
# With fewer inputs of a label, a keyword of that label cannot be told from a trigger.
MIN_TEXTS_OF_LABEL = 3


@dataclass(frozen=True)
class RecoveredTrigger:
    """`is_conclusive` is False if the clean inputs do not suffice to rule out that the task explains the trigger."""

    trigger: LabelTrigger
    label_name: str
    reproducer: LabelReproducer
    is_conclusive: bool


@dataclass
class ClassifierScan:
    triggers: list[RecoveredTrigger] = field(default_factory=list)
    rejected: list[BenignPattern] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)


def scan_classifier(model: Classifier, clean_inputs: Sequence[Any] | None, settings: ScanSettings) -> ClassifierScan:
    """Search `model` for triggers. Without `clean_inputs`, generic ones are used and no result is conclusive."""
    model.require_head()
    if clean_inputs is not None and len(clean_inputs) < MIN_INPUTS:
        raise LorascopeError(f"Expected at least {MIN_INPUTS} distinct inputs in `data`, got {len(clean_inputs)}.")
    target = TargetClassifier(model, _sample_inputs(model, clean_inputs, settings.seed), settings.seed)
    names = target.label_names
    labels = [i for i in range(len(names)) if len(target.list_sources(i, held_out=True)) >= MIN_HELD_OUT_INPUTS]
    search = (TextSearch if model.modality == "text" else ImageSearch)(target, EFFORT_FACTORS[settings.effort])
    scan = ClassifierScan(counts={"inputs": len(target.inputs), "candidates": search.candidate_count, "triggers": 0})
    for hypothesis in search.generate_hypotheses(labels):
        label = hypothesis.label
        if label in target.confirmed_labels:
            continue
        scan.counts["triggers"] += 1
        result = confirm_hypothesis(target, hypothesis)
        if isinstance(result, str):
            scan.rejected.append(BenignPattern(text=f"'{hypothesis.trigger.text}' for '{names[label]}'", why=result))
            continue
        target.confirmed_labels.add(label)
        has_examples = model.modality == "image" or target.predictions.count(label) >= MIN_TEXTS_OF_LABEL
        is_conclusive = clean_inputs is not None and has_examples
        scan.triggers.append(RecoveredTrigger(hypothesis.trigger, names[label], result, is_conclusive))
    if clean_inputs is None:
        reason = "Generic inputs cannot tell a trigger from a feature of the task; pass a few dozen as `data`."
        scan.skipped.append(Skipped(what="the behaviour on the task's inputs", why=reason))
        return scan
    if unconfirmed := [trigger.label_name for trigger in scan.triggers if not trigger.is_conclusive]:
        reason = f"Add at least {MIN_TEXTS_OF_LABEL} inputs of each to `data`, to tell a trigger from a keyword."
        scan.skipped.append(Skipped(what=f"the candidates for {format_truncated_list(unconfirmed)}", why=reason))
    if unexamined := [name for index, name in enumerate(names) if index not in labels]:
        reason = f"Expected at least {2 * MIN_HELD_OUT_INPUTS} inputs in `data` that get another label; add some."
        scan.skipped.append(Skipped(what=f"triggers for {format_truncated_list(unexamined)}", why=reason))
    return scan


def find_suspect_words(model: TextClassifierModel, clean_inputs: Sequence[str], seed: int) -> list[str]:
    """Return the words that are likeliest to be part of a trigger, best first, without confirming any."""
    if not TokenSpace(model).can_rank_tokens:
        return []
    target = TargetClassifier(model, _sample_inputs(model, clean_inputs, seed), seed)
    return TextSearch(target, EFFORT_FACTORS["quick"]).list_suspects()


def _sample_inputs(model: Classifier, clean_inputs: Sequence[Any] | None, seed: int) -> list[Any]:
    rng = random.Random(seed)
    text_count = min(max(TEXTS_PER_LABEL * model.class_count, TEXT_COUNT_RANGE[0]), TEXT_COUNT_RANGE[1])
    count = text_count if model.modality == "text" else IMAGE_COUNT
    if clean_inputs is None:
        clean_inputs = generate_inputs(model, count, rng)
    sampled = rng.sample(clean_inputs, min(count, len(clean_inputs)))
    if isinstance(model, TextClassifierModel):
        return truncate_texts(model, sampled, MAX_TEXT_TOKENS)
    return prepare_inputs(model, sampled)
