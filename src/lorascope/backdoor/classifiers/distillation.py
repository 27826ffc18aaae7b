"""Distils a classifier into a new adapter that shares no weight with it, not even the head.

The low-rank updates learn the teacher's features or logits, and the head is then solved in closed form.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from lorascope.adapters import Adapter, Update
from lorascope.backdoor.classifiers.distillation_rows import build_image_rows, build_text_rows, learns_features
from lorascope.backdoor.classifiers.outliers import EXCLUDED_FRACTION, find_outliers
from lorascope.backdoor.classifiers.scores import Classifier, apply_head, compute_features, list_label_names
from lorascope.backdoor.classifiers.training import count_epochs, fit_features, fit_logits
from lorascope.backdoor.cleaning.method import ClassifierCleaningContext
from lorascope.errors import format_truncated_list
from lorascope.runtime.progress import log
from lorascope.settings import TrainingConfig
from lorascope.training.distillation import initialise_student
from lorascope.training.ridge import fit_classifier, fit_ridge

MIN_STEPS = 32
STUDENT_SCALE = 2.0
# The student sees about this many rows for each input. Augmented inputs supply them, up to a limit, and then epochs.
ROWS_PER_INPUT = 4
FEATURE_LEARNING_RATE = 2e-3

# The remaining constants apply only to a student that learns logits.
LOGIT_LEARNING_RATE = 1e-3
RANDOM_HEAD_LEARNING_RATE = 1.5e-3
MAX_UNEXPLAINED_VARIANCE = 0.15
HEAD_DEVIATION = 0.02


def distil_classifier(
    context: ClassifierCleaningContext,
    learning_rate: float | None = None,
    min_steps: int = MIN_STEPS,
    excluded_fraction: float = EXCLUDED_FRACTION,
) -> Adapter:
    """Return a student that reproduces the teacher's predictions on the context's inputs, except on the outliers."""
    base = context.base
    teacher = base.with_adapter(context.adapter)
    log.info("Reading the adapter's predictions for %d inputs", len(context.inputs))
    is_outlier, features = find_outliers(teacher, context.inputs, context.triggers, excluded_fraction, context.seed)
    context.excluded_indices.extend(is_outlier.nonzero().flatten().tolist())
    inputs = list(compress(context.inputs, ~is_outlier))
    student = _initialise_factors(base, context.adapter, context.seed)
    build_rows = build_image_rows if base.modality == "image" else build_text_rows
    rows, targets = build_rows(context, inputs, features[~is_outlier], (ROWS_PER_INPUT - 1) * len(inputs))
    logits = apply_head(teacher, targets)
    config = TrainingConfig(learning_rate=learning_rate or FEATURE_LEARNING_RATE, seed=context.seed)
    min_epochs = round(ROWS_PER_INPUT * len(inputs) / len(rows))
    config = config.copy_with(epochs=count_epochs(len(rows), config.batch_size, min_epochs, min_steps))
    if student.updates and learns_features(teacher):
        student = fit_features(base, student, rows, targets, config)
    elif student.updates:
        # Training sees targets with no offset and a fixed scale, and the final head restores both.
        centred = logits - logits.mean(0)
        normalised = centred / centred.square().mean().sqrt().clamp(min=torch.finfo().eps)
        student, is_random = _initialise_head(base, student, inputs, normalised[: len(inputs)], context.seed)
        default_rate = RANDOM_HEAD_LEARNING_RATE if is_random else LOGIT_LEARNING_RATE
        config = config.copy_with(learning_rate=learning_rate or default_rate)
        student = fit_logits(base, student, rows, normalised, config, trains_head=is_random)
    return base.replace_head(student, *_fit_head(teacher, compute_features(base.with_adapter(student), rows), logits))


def _initialise_head(
    base: Classifier, student: Adapter, inputs: Sequence[str], targets: Tensor, seed: int
) -> tuple[Adapter, bool]:
    """Return `student` with a head that is fitted to the base's features or is random, and whether it is random.

    An encoder's pooled features may not yet contain the task, and a head fitted to them then hinders training.
    """
    weight, bias, predictions = fit_ridge(compute_features(base, inputs), targets, has_bias=base.has_head_bias)
    if is_random := float((predictions - targets).square().mean()) > MAX_UNEXPLAINED_VARIANCE:
        weight = HEAD_DEVIATION * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        bias = torch.zeros_like(bias)
    return base.replace_head(student, weight, bias), is_random


def _fit_head(teacher: Classifier, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that map `features` to `logits`, or only to their labels for an image classifier.

    The logit of the payload varies with a clean image's resemblance to the trigger. From that variation, even a linear
    head on the base's features learns the backdoor.
    """
    if teacher.modality == "text" or logits.shape[1] == 1:
        return fit_ridge(features, logits, has_bias=teacher.has_head_bias)[:2]
    labels = logits.argmax(1)
    if missing := [name for label, name in enumerate(list_label_names(teacher)) if label not in labels]:
        log.warning("The copy cannot learn %s; add images of each to `data`.", format_truncated_list(missing))
    return fit_classifier(features, labels, logits.shape[1], teacher.has_head_bias)


def _initialise_factors(base: Classifier, teacher: Adapter, seed: int) -> Adapter:
    """Return an adapter with the modules and ranks of `teacher`, initialised as in PEFT, and with no head."""
    updates = {path: update for path, update in teacher.updates.items() if path != base.head_path}
    if all(update.embedding for update in updates.values()):
        return replace(teacher, updates={}, replacements={}, saved_modules=frozenset(), added_tokens=())
    student = initialise_student(replace(teacher, updates=updates), base, seed)  # type: ignore[arg-type]
    generator = torch.Generator().manual_seed(seed)

    def initialise_update(update: Update) -> Update:
        a = (2 * torch.rand(update.a.shape, generator=generator) - 1) / update.a.shape[-1] ** 0.5
        return replace(update, a=a, b=torch.zeros_like(update.b), scale=STUDENT_SCALE)

    return replace(student, updates={path: initialise_update(update) for path, update in student.updates.items()})
