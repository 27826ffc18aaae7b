"""The `ModelTask` interface, and the lookup of the task that runs a base model."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lorascope.adapters import Adapter, Vocabulary
from lorascope.errors import LorascopeError
from lorascope.models.loading import load_config
from lorascope.models.model import Model
from lorascope.records.recorder import Loaded
from lorascope.registries import MODEL_TASKS
from lorascope.settings import Compute, TrainingConfig

if TYPE_CHECKING:
    from lorascope.models.tasks.causal_lm import LanguageModel

# The names of a table's prompt column and response column. None detects a column.
type Columns = tuple[str | None, str | None]


class ModelTask[TaskModel: Model, Examples](ABC):
    """A kind of base model, with its data and metrics. Register a subclass in `MODEL_TASKS`.

    `train` and `evaluate` dispatch on the class of the loaded model. One that derives from neither `LanguageModel` nor
    `VisionModel` also registers with `training.trainers.train_adapter` and `evaluation.task_metrics.measure_task`.

    Attributes:
        name: The registry key, which is also the `task_name` of its models.
        model_class: The class that `load_model` returns.
        metrics: The metrics that a caller may choose.
        training_config: The defaults of `train`.
    """

    name: ClassVar[str]
    model_class: type[TaskModel]
    metrics: ClassVar[tuple[str, ...]]
    training_config: ClassVar[TrainingConfig] = TrainingConfig()

    @abstractmethod
    def matches_adapter(self, base_config: Any, adapter: Adapter | None) -> bool:
        """Return whether this task runs an adapter on a base.

        Args:
            base_config: The base's transformers config.
            adapter: The adapter, or None for the base alone. Its declared `task_type` is unreliable.
        """

    @abstractmethod
    def load_model(
        self, name: str, revision: str | None = None, compute: Compute | None = None, adapter: Adapter | None = None
    ) -> TaskModel:
        """Load a base model.

        Args:
            name: A directory or a Hub id.
            revision: The Hub revision.
            compute: The device and the precision.
            adapter: An adapter that the base must be able to run, such as one that adds tokens. It is not applied.

        Returns:
            A handle on the base alone. Call `with_adapter` for one with an adapter.
        """

    @abstractmethod
    def read_examples(self, source: str | Path, columns: Columns = (None, None)) -> Loaded[Examples]:
        """Read labelled examples.

        Args:
            source: A path or the id of a Hub data set.
            columns: The columns to read from a table.

        Returns:
            A sequence or an `ImageSet`, with its digest and the parts of `source` that were skipped.
        """

    @abstractmethod
    def default_metric(self, examples: Examples) -> str:
        """Return the member of `metrics` that suits `examples`, which come from `read_examples`."""


def find_model_task(name: str, revision: str | None = None, adapter: Adapter | None = None) -> ModelTask[Any, Any]:
    """Return the first registered task that matches `adapter` and the base `name`. Only the base's config is read."""
    config = load_config(name, revision)
    for task_class in MODEL_TASKS.values():
        task = task_class()
        if task.matches_adapter(config, adapter):
            return task
    raise LorascopeError(
        f"{name} is a {config.model_type} model, which lorascope cannot run; use a model for one of these tasks: "
        f"{', '.join(MODEL_TASKS)}."
    )


def require_task(name: str, revision: str | None, *expected: str) -> ModelTask[Any, Any]:
    """Return the task of the base `name`, and raise unless its name is one of `expected`."""
    task = find_model_task(name, revision)
    if task.name not in expected:
        raise LorascopeError(
            f"Expected a model for {' or '.join(expected)}, but {name} is for {task.name}; check `base`."
        )
    return task


def load_language_model(
    name: str, revision: str | None, compute: Compute | None, vocabulary: Vocabulary | None = None
) -> LanguageModel:
    """Return a handle on a base that generates text, extended with the tokens of `vocabulary`."""
    task_names = [task.name for task in MODEL_TASKS.values() if task.model_class.generates_text]
    return require_task(name, revision, *task_names).model_class(name, revision, compute, vocabulary=vocabulary)
