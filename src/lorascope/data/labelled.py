"""The operations that labelled sets of images and of texts share."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from lorascope.errors import LorascopeError, format_truncated_list

type Modality = Literal["image", "text"]


def normalise_class_name(name: str) -> str:
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


class LabelledSet[Input](ABC):
    """A classifier's inputs, with labels that index `classes`. A subclass takes inputs, labels and classes."""

    modality: ClassVar[Modality]
    labels: Sequence[int]
    classes: tuple[str, ...]

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]: ...

    @abstractmethod
    def compute_digest(self) -> str: ...

    @property
    def has_index_classes(self) -> bool:
        """Whether the classes are no names, but indices of a head's outputs."""
        return False

    def __len__(self) -> int:
        return len(self.inputs)

    def select_indices(self, indices: Sequence[int]) -> Self:
        return self._create_set([self.inputs[i] for i in indices], [self.labels[i] for i in indices], self.classes)

    def reorder_classes(self, classes: Sequence[str], source: str) -> Self:
        """Return the set with labels that index `classes`, matched by name. `source` names the set in an error."""
        exact_indices = {name: index for index, name in enumerate(classes)}
        keys = [normalise_class_name(name) for name in classes]
        normalised_indices = {key: index for index, key in enumerate(keys) if keys.count(key) == 1}
        order = [
            exact_indices.get(name, normalised_indices.get(normalise_class_name(name), -1)) for name in self.classes
        ]
        if unknown := [name for name, index in zip(self.classes, order, strict=True) if index < 0]:
            raise LorascopeError(
                f"{source} has classes that the model lacks ({format_truncated_list(unknown)}); rename or remove "
                f"them to match the model's ({format_truncated_list(classes)})."
            )
        return self._create_set(self.inputs, [order[label] for label in self.labels], classes)

    def select_classes(self, classes: Sequence[str]) -> Self:
        """Return the inputs of `classes`, with labels that index `classes`."""
        new_labels = {name: label for label, name in enumerate(classes)}
        subset = self.select_indices([i for i, label in enumerate(self.labels) if self.classes[label] in new_labels])
        return self._create_set(subset.inputs, [new_labels[self.classes[label]] for label in subset.labels], classes)

    def _create_set(self, inputs: Sequence[Input], labels: Sequence[int], classes: Sequence[str]) -> Self:
        return type(self)(inputs, labels, tuple(classes))  # type: ignore[call-arg]
