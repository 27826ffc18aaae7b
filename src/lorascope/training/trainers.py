"""Dispatches training on the class of the model."""

from functools import singledispatch
from typing import Any

from lorascope.adapters import Adapter
from lorascope.errors import LorascopeError
from lorascope.models.model import Model
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.settings import TrainingConfig
from lorascope.training.classifiers import train_on_labelled_text
from lorascope.training.images import train_on_images
from lorascope.training.text import train_on_text


@singledispatch
def train_adapter(model: Model, examples: Any, config: TrainingConfig) -> tuple[Adapter, list[float]]:
    """Return a new adapter trained on the `examples` that the model's task reads, and each step's loss."""
    raise LorascopeError(f"The task {model.task_name} has no trainer; choose another `base`.")


train_adapter.register(LanguageModel, train_on_text)
train_adapter.register(VisionModel, train_on_images)
train_adapter.register(TextClassifierModel, train_on_labelled_text)
