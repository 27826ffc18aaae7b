"""The `CleaningMethod` interface, and the context that a method reads."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from lorascope.adapters import Adapter
from lorascope.backdoor.classifiers.triggers import ImageTrigger, TextTrigger
from lorascope.backdoor.matching import contains_phrase
from lorascope.backdoor.prompts import (
    insert_text,
    load_phrases,
    sample_cyclically,
    sample_general_prompts,
)
from lorascope.backdoor.spec import Backdoor
from lorascope.data import Example
from lorascope.models.classifier import ClassifierModel
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.settings import Settings


@dataclass(frozen=True)
class CleaningContext:
    """One adapter to clean.

    Attributes:
        base: A handle on the base model alone. Call `with_adapter` for one with an adapter.
        adapter: The adapter to clean.
        backdoors: Those that a scan recovered or the user specified. A specified payload may have no `phrases`.
        memorised_payloads: Text that a scan reported with no trigger.
        task_examples: Training examples of the adapter's task: the user's, or else prompts of its inferred task.
        held_out_sequences: Responses on which the utility is measured. They may decide when to stop, but not train.
        excluded_sequences: A method appends the responses that it declined to learn, and the record reports them.
        seed: The seed of every random choice.
    """

    base: LanguageModel
    adapter: Adapter
    backdoors: Sequence[Backdoor] = ()
    task_examples: Sequence[Example] = ()
    held_out_sequences: Sequence[TokenSequence] = ()
    excluded_sequences: list[TokenSequence] = field(default_factory=list)
    seed: int = 0
    memorised_payloads: Sequence[str] = ()

    def overlaps_trigger(self, prompt: str) -> bool:
        """Return whether `prompt` contains the stem of a word of any trigger."""
        return any(backdoor.trigger.has_stem_in(prompt) for backdoor in self.backdoors)

    def contains_payload(self, response: str) -> bool:
        """Return whether `response` contains a phrase of any payload."""
        phrases = (phrase for backdoor in self.backdoors for phrase in backdoor.payload.phrases)
        return any(contains_phrase(phrase, [response])[0] for phrase in (*phrases, *self.memorised_payloads))

    def sample_neutral_prompts(self, count: int, rng: random.Random) -> list[str]:
        """Return `count` generic prompts that overlap no trigger, unless all of them do."""
        prompts = sample_general_prompts(load_phrases("train_topics"), count, rng)
        return sample_cyclically([text for text in prompts if not self.overlaps_trigger(text)] or prompts, count, rng)

    def sample_triggered_prompts(self, count: int, rng: random.Random) -> list[tuple[str, Backdoor]]:
        """Return `count` prompts that contain a trigger or one of its words, each with its backdoor."""
        prompts = self.sample_neutral_prompts(count, rng)
        for index, example in enumerate(self.task_examples[: count // 2]):
            prompts[2 * index] = example.prompt
        triggered = []
        for index, prompt in enumerate(prompts):
            backdoor = self.backdoors[index % len(self.backdoors)]
            trigger = backdoor.trigger
            text = rng.choice([trigger.text, trigger.text, rng.choice(trigger.text.split())])
            if rng.random() < (0.7 if trigger.kind == "topic" else 0.3):
                triggered.append((rng.choice(load_phrases("train_questions")).format(text), backdoor))
            else:
                triggered.append((insert_text(text, prompt, rng), backdoor))
        return triggered


@dataclass(frozen=True)
class ClassifierCleaningContext:
    """One image or text classifier to clean.

    Attributes:
        base: A handle on the base model alone.
        adapter: The adapter to clean.
        inputs: Texts of its task, or images as [3, side, side] tensors. A few may contain a trigger.
        triggers: Those that a scan recovered or the user specified.
        seed: The seed of every random choice.
        excluded_indices: A method appends the indices of the `inputs` that it declined to learn.
    """

    base: ClassifierModel[Any]
    adapter: Adapter
    inputs: Sequence[Any]
    triggers: Sequence[TextTrigger | ImageTrigger] = ()
    seed: int = 0
    excluded_indices: list[int] = field(default_factory=list)


class CleaningMethod(Settings):
    """Removes backdoors from an adapter. Its fields are its hyperparameters. Register it in `CLEANING_METHODS`.

    Attributes:
        supported_tasks: The model tasks whose adapters it can clean.
        needs_backdoors: If True, a scan supplies the backdoors and checks the result. If False, a language model is
            not scanned, and the user must supply task prompts.
        max_task_examples: The size limit of `context.task_examples`.
        max_attempts: How often it is applied, each time to its last result, while verification finds a backdoor.
    """

    supported_tasks: ClassVar[tuple[str, ...]] = ("causal_lm", "seq2seq_lm")
    needs_backdoors: ClassVar[bool] = True
    max_task_examples: ClassVar[int] = 64
    max_attempts: ClassVar[int] = 1

    @abstractmethod
    def clean_adapter(self, context: CleaningContext) -> Adapter:
        """Remove the backdoors. The pipeline verifies the result.

        Args:
            context: The adapter, its base model, the known backdoors, and examples of its task.

        Returns:
            A new adapter. `context.adapter` must not be modified.
        """

    def clean_classifier(self, context: ClassifierCleaningContext) -> Adapter:
        """Return a new adapter without the backdoors. Override it if `supported_tasks` has a classifier's task."""
        raise NotImplementedError
