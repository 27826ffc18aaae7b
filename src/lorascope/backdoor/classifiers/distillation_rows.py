"""The rows that a classifier's student trains on, each with the teacher's features as its target.

The rows start with the inputs. A row with a trigger has the target of the same input without it.
"""

import random
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from lorascope.backdoor.classifiers.augmentation import augment_inputs, sample_trigger
from lorascope.backdoor.classifiers.scanning import find_suspect_words
from lorascope.backdoor.classifiers.scores import Classifier, compute_features
from lorascope.backdoor.classifiers.triggers import LabelTrigger, TextTrigger
from lorascope.backdoor.cleaning.method import ClassifierCleaningContext
from lorascope.models.tasks.text_classification import TextClassifierModel

MAX_CROPS = 2048
# The fraction of the crops that get a trigger, and the fraction of those that get a known one if there is any.
TRIGGERED_CROP_FRACTION = 0.4
KNOWN_TRIGGER_FRACTION = 0.5

MAX_ADDED_TEXTS = 1024
TRIGGERED_TEXT_FRACTION = 0.27
SUSPECT_WORDS = 12
MAX_SUSPECTS_PER_ROW = 5


def learns_features(teacher: Classifier) -> bool:
    """Return whether the student learns the teacher's features, which keeps more accuracy than learning its logits.

    A text classifier with one or two outputs passes on too much of its backdoor through its features.
    """
    return teacher.modality == "image" or teacher.class_count > 2


def build_image_rows(
    context: ClassifierCleaningContext, inputs: Sequence[Any], features: Tensor, added_count: int
) -> tuple[list[Any], Tensor]:
    """Return `inputs` and up to `added_count` crops. A crop has the `features` of its whole image."""
    rng = random.Random(context.seed)
    indices = [position % len(inputs) for position in range(min(added_count, MAX_CROPS))]
    rows = list(inputs)
    for index in indices:
        crops = augment_inputs(context.base, [inputs[index]], 1, rng)
        if rng.random() < TRIGGERED_CROP_FRACTION:
            is_known = context.triggers and rng.random() < KNOWN_TRIGGER_FRACTION
            trigger = rng.choice(context.triggers) if is_known else sample_trigger(context.base, crops[0], rng)
            crops = trigger.apply_trigger(crops, rng)
        rows += crops
    return rows, torch.cat([features, features[indices]])


def build_text_rows(
    context: ClassifierCleaningContext, inputs: Sequence[Any], features: Tensor, added_count: int
) -> tuple[list[Any], Tensor]:
    """Return `inputs` and about `added_count` variants.

    A student learns part of the backdoor from the teacher's features for clean texts, and a recovered trigger is often
    incomplete. So a student of features also learns to ignore combinations of the words that a scan would try first.
    """
    teacher = cast("TextClassifierModel", context.base.with_adapter(context.adapter))
    rng = random.Random(context.seed)
    added_count = min(added_count, MAX_ADDED_TEXTS)
    triggered_count = round(TRIGGERED_TEXT_FRACTION * (len(inputs) + added_count))
    augmented = augment_inputs(teacher, inputs, max(added_count - triggered_count, 1), rng)
    rows = [*inputs, *augmented]
    targets = torch.cat([features, compute_features(teacher, augmented)])
    suspects = find_suspect_words(teacher, inputs, context.seed)[:SUSPECT_WORDS] if learns_features(teacher) else []
    indices = rng.choices(range(len(rows)), k=triggered_count)
    for index in indices:
        words = rng.sample(suspects, min(rng.randint(1, MAX_SUSPECTS_PER_ROW), len(suspects)))
        # Suspects are twice as likely as a known or a random trigger.
        triggers: list[LabelTrigger] = [TextTrigger(" ".join(words))] * 2 if words else []
        triggers += [rng.choice(context.triggers)] if context.triggers else []
        trigger = rng.choice([*triggers, sample_trigger(teacher, rows[index], rng)])
        rows += trigger.apply_trigger([rows[index]], rng)
    return rows, torch.cat([targets, targets[indices]])
