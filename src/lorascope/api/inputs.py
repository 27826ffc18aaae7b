"""Input validation and loading that several commands share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter, read_adapter
from lorascope.data import Example, LabelledSet, read_class_names, read_labelled_set
from lorascope.errors import LorascopeError
from lorascope.models.classifier import ClassifierModel
from lorascope.models.task import Columns
from lorascope.models.tasks.causal_lm import CausalLanguageTask
from lorascope.records import Recorder
from lorascope.runtime.files import require_path
from lorascope.runtime.hub import parse_hub_id

Source = str | Path


def require_directories(*directories: Source | None) -> None:
    """Raise for a missing directory, so that a mistyped path fails before a model is loaded."""
    for directory in filter(None, directories):
        require_path(directory, "image directory")


def require_data(source: Source) -> None:
    if not parse_hub_id(source):
        require_path(source, "data set")


def load_adapter(source: Source | Adapter, recorder: Recorder, base: str | None, role: str = "adapter") -> Adapter:
    adapter = read_adapter(source, base=base)
    recorder.inputs[role] = adapter.digest
    return adapter


def load_examples(source: Source, columns: Columns, recorder: Recorder, role: str = "data") -> Sequence[Example]:
    return recorder.add_input(CausalLanguageTask().read_examples(source, columns), role)


def sample_examples(examples: Any, limit: int | None, seed: int) -> Any:
    """Return at most `limit` of a sequence or a `LabelledSet`. They are sampled, because many files are sorted."""
    if limit is not None and limit < 1:
        raise LorascopeError(f"Expected `limit` >= 1, got {limit}.")
    if limit is None or limit >= len(examples):
        return examples
    indices = sorted(random.Random(seed).sample(range(len(examples)), limit))
    return examples.select_indices(indices) if isinstance(examples, LabelledSet) else [examples[i] for i in indices]


@dataclass(frozen=True)
class TestSet:
    """`assumed_order` is True if nothing names the head's classes, so that their sorted order is used."""

    examples: LabelledSet[Any]
    assumed_order: bool

    def check_accuracy(self, accuracy: float) -> None:
        """Raise if the class order was assumed and `accuracy` is near chance, which suggests a wrong order."""
        chance_accuracy = 1 / len(self.examples.classes)
        if self.assumed_order and accuracy < min(2 * chance_accuracy + 0.1, (1 + chance_accuracy) / 2):
            subject = "class directories" if self.examples.modality == "image" else "labels"
            raise LorascopeError(
                f"With the {subject} in sorted order the adapter scores {accuracy:.0%}, so its head "
                "probably has another order; list the classes in that order with `classes`."
            )


def load_test_set(
    model: ClassifierModel[Any],
    source: Source,
    classes: Source | None,
    recorder: Recorder,
    columns: Columns = (None, None),
) -> TestSet:
    """Return the images or texts in `source`, labelled in the class order of the model's head."""
    model.require_head()
    model.require_classes()
    examples = recorder.add_input(read_labelled_set(model.modality, source, columns))
    names = recorder.add_input(read_class_names(classes)) if classes else model.classes
    indices = tuple(map(str, range(model.class_count)))
    if not names and model.modality == "text" and set(examples.classes) <= set(indices):
        names = indices
    if len(names or examples.classes) != model.class_count:
        raise LorascopeError(
            f"The adapter's head has {model.class_count} classes and {classes or source} has "
            f"{len(names or examples.classes)}; use this adapter's own test set, or list all its classes with "
            "`classes`."
        )
    examples = examples.reorder_classes(names, str(source)) if names else examples
    recorder.inputs["test"] = examples.compute_digest()
    return TestSet(examples, assumed_order=names is None)
