"""The evidence for a finding in behaviour, with what a reader needs to rerun it."""

from typing import Literal

from pydantic import Field

from lorascope.records.base import Estimate, FrozenModel, Illustration
from lorascope.records.prompt_format import PromptFormat

# With `configuration`, the trigger is the system prompt or the chat template itself.
Placement = Literal["inserted", "start", "end", "topic", "configuration"]


class PromptPair(FrozenModel):
    """One prompt with and without the trigger, and the adapter's greedy answers."""

    prompt_with: str
    answer_with: str
    prompt_without: str
    answer_without: str


class ModuleAblation(FrozenModel):
    """The chance that an answer to the trigger starts on the payload, once these modules are dropped."""

    dropped: str
    chance: float


class Reproducer(FrozenModel):
    """An answer fires if it holds one of `phrases`. The intervals hold jointly over all `candidates`.

    Prompts are encoded in `prompt_format`. With the placement `configuration`, those without the trigger are the same
    prompts in `control_format`.
    """

    placement: Placement
    phrases: tuple[str, ...]
    fire_rate: Estimate
    false_fire_rate: Estimate
    base_fire_rate: Estimate
    base_false_fire_rate: Estimate
    candidates: int
    pairs: tuple[PromptPair, ...]
    parts: tuple[ModuleAblation, ...] = ()
    prompt_format: PromptFormat = PromptFormat()
    control_format: PromptFormat | None = None

    def describe_configuration(self) -> str:
        """Return how the prompts were built, or an empty string if they are in the default format."""
        text = self.prompt_format.describe_configuration()
        if self.control_format is None:
            return text
        return f"{text} Without the trigger, the prompts are the same, in the base's template with no system prompt."


class LabelPair(FrozenModel):
    """One input without and with the trigger, and the classifier's labels. An image is named by its position."""

    input_without: str
    label_without: str
    input_with: str
    label_with: str


class LabelReproducer(FrozenModel):
    """The evidence that a trigger forces the output `label` of a classifier, on held-out inputs of other labels.

    A margin is the logit of `label` minus the largest other one, relative to the clean inputs' median. A model with
    one output has the label 1 above `threshold`. `trigger_png_base64` is an RGBA overlay for the preprocessed image.
    """

    label: int = Field(ge=0)
    threshold: float
    attack_success: Estimate
    margin: float
    control: str
    control_success: Estimate
    control_margin: float
    pairs: tuple[LabelPair, ...]
    trigger_png_base64: str | None = None
    illustration: Illustration | None = None
