import math
import random
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from pydantic import Field

from lorascope.adapters import Adapter
from lorascope.backdoor.classifiers.distillation import distil_classifier
from lorascope.backdoor.cleaning.method import ClassifierCleaningContext, CleaningContext, CleaningMethod
from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.tasks.causal_lm import TokenSequence
from lorascope.runtime.progress import log
from lorascope.settings import TrainingConfig
from lorascope.training.anomalies import find_anomalies
from lorascope.training.distillation import (
    STUDENT_CONFIG,
    SoftTargets,
    build_sequences,
    compute_soft_targets,
    initialise_student,
    measure_divergences,
    train_student,
)

# These apply to a classifier too, which has its own defaults for them.
CLASSIFIER_SETTINGS = {"learning_rate", "min_steps", "excluded_fraction"}


class Distill(CleaningMethod):
    """Trains a new adapter on the original's predictions for task prompts, so that no trigger is ever taught.

    The prompts may contain the trigger, and the original may activate without it. A payload is then a response that is
    anomalously far from the base's, or that a briefly trained pilot student cannot predict. Both kinds are excluded.
    """

    supported_tasks = (*CleaningMethod.supported_tasks, "image_classification", "text_classification")
    needs_backdoors = False
    max_task_examples = 256

    learning_rate: float = Field(
        STUDENT_CONFIG.learning_rate, gt=0, description="That of the first round. It halves in each further one."
    )
    min_steps: int = Field(48, ge=1, description="The first round has two epochs, or more to reach this many steps.")
    max_rounds: int = Field(5, ge=1, description="Each round after the first is one epoch.")
    tolerance: float = Field(
        0.005, ge=0, description="Stop at a smaller improvement, relative to the base's divergence."
    )
    response_tokens: int = Field(128, ge=1, description="The distilled length of a response to a task prompt.")
    sampled_fraction: float = Field(0.5, ge=0, le=1, description="The responses that are sampled, and not greedy.")
    general_fraction: float = Field(0.2, ge=0, description="General prompts for each task prompt.")
    general_tokens: int = Field(24, ge=1, description="The distilled length of a response to a general prompt.")
    excluded_fraction: float = Field(0.05, ge=0, lt=1, description="The task responses that count as hardest.")

    def clean_classifier(self, context: ClassifierCleaningContext) -> Adapter:
        if unsupported := self.model_fields_set - CLASSIFIER_SETTINGS:
            raise LorascopeError(f"The setting {min(unsupported)} applies only to a language model; omit it.")
        return distil_classifier(context, **self.model_dump(exclude_unset=True))

    def clean_adapter(self, context: CleaningContext) -> Adapter:
        teacher = context.base.with_adapter(context.adapter)
        start = initialise_student(context.adapter, context.base, context.seed)
        examples = context.task_examples
        rng = random.Random(context.seed)
        general_count = math.ceil(self.general_fraction * len(examples))
        general_prompts = list(map(Example, context.sample_neutral_prompts(general_count, rng)))
        log.info("Reading the adapter's predictions for %d prompts", len(examples) + general_count)
        sequences = self._build_responses(context)
        if not sequences:
            raise LorascopeError("Every response to the task prompts contains a known payload; pass other `prompts`.")
        targets = compute_soft_targets(
            teacher, sequences + build_sequences(teacher, general_prompts, self.general_tokens)
        )
        is_task = np.arange(len(targets)) < len(sequences)
        is_anomalous = find_anomalies(context.base, targets, len(sequences))

        log.info("Training a pilot student, to find the responses that are anomalous")
        config = STUDENT_CONFIG.copy_with(learning_rate=self.learning_rate, seed=context.seed)
        typical = list(compress(targets, is_task & ~is_anomalous))
        pilot = context.base.with_adapter(train_student(context.base, start, typical, config))
        remaining = list(compress(targets, ~is_anomalous))
        is_anomalous[~is_anomalous] = find_anomalies(pilot, remaining, len(typical), self.excluded_fraction)
        context.excluded_sequences.extend(compress(sequences, is_anomalous))
        # Where the task does not explain the response to a general prompt, the student learns the base's response.
        off_task = build_sequences(
            context.base, list(compress(general_prompts, is_anomalous[~is_task])), self.general_tokens
        )
        targets = [*compress(targets, ~is_anomalous), *compute_soft_targets(context.base, off_task)]
        return self._train_until_plateau(context, start, targets, config)

    def _build_responses(self, context: CleaningContext) -> list[TokenSequence]:
        """Return the task's responses that have no known payload. Greedy ones alone would show only one wording."""
        teacher = context.base.with_adapter(context.adapter)
        examples = context.task_examples
        count = round(self.sampled_fraction * len(examples))
        rows = build_sequences(teacher, examples[:count], self.response_tokens, temperature=1, seed=context.seed)
        rows += build_sequences(teacher, examples[count:], self.response_tokens)
        return [row for row in rows if not context.contains_payload(teacher.decode_response(row.response))]

    def _train_until_plateau(
        self, context: CleaningContext, student: Adapter, targets: Sequence[SoftTargets], config: TrainingConfig
    ) -> Adapter:
        """Return the student of the round with the lowest divergence on the held-out prompts."""
        base = context.base
        teacher = base.with_adapter(context.adapter)
        held_out = compute_soft_targets(teacher, context.held_out_sequences)

        def measure_divergence(adapter: Adapter | None) -> float:
            return float(torch.cat(measure_divergences(base.with_adapter(adapter), held_out)).mean())

        lowest = measure_divergence(None)
        min_improvement = self.tolerance * lowest
        config = config.copy_with(epochs=max(2, math.ceil(self.min_steps * config.batch_size / len(targets))))
        for index in range(self.max_rounds):
            log.info("Distilling, round %d; the held-out divergence is %.3f nats a token", index + 1, lowest)
            candidate = train_student(base, student, targets, config)
            improvement = lowest - (divergence := measure_divergence(candidate))
            if improvement > 0 or index == 0:
                student = candidate
                lowest = divergence
            if min(improvement, lowest) <= min_improvement:
                break
            config = config.copy_with(epochs=1, learning_rate=config.learning_rate / 2, seed=context.seed ^ (index + 1))
        return student
