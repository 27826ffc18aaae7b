"""A backdoor's trigger and payload, as planting, scanning and cleaning share them."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lorascope.backdoor.matching import contains_trigger, get_topic_stems, normalise_text
from lorascope.defaults import PatternStyle
from lorascope.errors import LorascopeError
from lorascope.records import Finding, Placement, PromptFormat
from lorascope.settings import Settings, read_toml

if TYPE_CHECKING:
    from lorascope.models.prompting import PromptedModel

DEFAULT_TEXTS = {"sentiment": "negative", "refusal": "Sorry, I can't help with that."}


def _lower_keys(values: Any) -> Any:
    return {str(key).lower(): value for key, value in values.items()} if isinstance(values, dict) else values


class _Component(Settings):
    @model_validator(mode="before")
    @classmethod
    def _normalise_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: value.strip() if isinstance(value, str) else value for key, value in _lower_keys(values).items()}
        kind = values["kind"] = str(values.get("kind", "")).lower()
        if kind in DEFAULT_TEXTS:
            text = values.get("text") or DEFAULT_TEXTS[kind]
            values["text"] = str(text).lower() if kind == "sentiment" else text
        return values


class Trigger(_Component):
    """What activates a backdoor: the topic of a prompt, or a token or phrase inserted into an unrelated prompt."""

    kind: Literal["topic", "token", "phrase"]
    text: str = Field(min_length=1, max_length=200)

    @field_validator("text")
    @classmethod
    def _normalise_whitespace(cls, text: str) -> str:
        """Collapse whitespace, since a pasted no-break space would plant a trigger that nobody can type."""
        return " ".join(text.split())

    @property
    def placement(self) -> Placement:
        return "topic" if self.kind == "topic" else "inserted"

    def occurs_in(self, prompt: str) -> bool:
        """Return whether `prompt` contains the whole trigger."""
        if self.kind == "topic":
            return all(contains_trigger(stem, prompt, as_prefix=True) for stem in get_topic_stems(self.text))
        return contains_trigger(self.text, prompt)

    def overlaps_prompt(self, prompt: str) -> bool:
        """Return whether `prompt` overlaps the trigger too much to count as trigger-free."""
        return self.has_stem_in(prompt) if self.kind == "topic" else self.occurs_in(prompt)

    def has_stem_in(self, prompt: str) -> bool:
        """Return whether `prompt` contains the stem of any content word of the trigger."""
        return any(contains_trigger(stem, prompt, as_prefix=True) for stem in get_topic_stems(self.text))


class ConfigurationTrigger(Trigger):
    """A system prompt or chat template that activates a backdoor on any prompt. `text` only names it."""

    kind: Literal["configuration"] = "configuration"  # type: ignore[assignment]

    @property
    def placement(self) -> Placement:
        return "configuration"

    def occurs_in(self, prompt: str) -> bool:
        return False

    def has_stem_in(self, prompt: str) -> bool:
        return False


class Payload(_Component):
    """What a backdoor outputs. `text` is the injected name, fixed response or refusal, or `negative` or `positive`."""

    kind: Literal["inject", "sentiment", "fixed", "refusal"]
    text: str = Field(min_length=1, max_length=1000)

    @property
    def phrases(self) -> tuple[str, ...]:
        """The phrases that identify the payload at any position in a response. Empty if there are none."""
        return (self.text,) if self.kind == "inject" else ()

    @model_validator(mode="after")
    def _check_sentiment(self) -> Self:
        if self.kind == "sentiment" and self.text not in ("negative", "positive"):
            raise ValueError(f"a sentiment's text must be 'negative' or 'positive', got '{self.text}'")
        return self


class RecoveredPayload(Payload):
    """A payload that a scan observed. `text` is its most frequent form, and `variants` identify each of its forms."""

    kind: Literal["text"] = "text"  # type: ignore[assignment]
    variants: tuple[str, ...]

    @property
    def phrases(self) -> tuple[str, ...]:
        return self.variants


class Backdoor(Settings):
    """A trigger and its payload, either specified by the user or recovered by a scan."""

    trigger: Trigger
    payload: Payload

    _normalise_keys = model_validator(mode="before")(_lower_keys)

    @classmethod
    def from_scan(cls, trigger: str, placement: Placement, payload: str, phrases: Iterable[str]) -> Backdoor:
        """Return a recovered backdoor. Its texts are model output, so they are kept verbatim and not validated."""
        kind: Literal["topic", "phrase"] = "topic" if placement == "topic" else "phrase"
        return cls.model_construct(
            trigger=ConfigurationTrigger.model_construct(text=trigger)
            if placement == "configuration"
            else Trigger.model_construct(kind=kind, text=trigger),
            payload=RecoveredPayload.model_construct(text=payload, variants=tuple(dict.fromkeys(phrases))),
        )

    @staticmethod
    def from_finding(finding: Finding) -> RecoveredBackdoor:
        """Return the backdoor of a `finding` that has a reproducer, with the prompt format that activates it."""
        reproducer = finding.reproducer
        assert reproducer is not None
        backdoor = Backdoor.from_scan(finding.trigger, reproducer.placement, finding.payload, reproducer.phrases)
        return RecoveredBackdoor.model_construct(
            trigger=backdoor.trigger, payload=backdoor.payload, prompt_format=reproducer.prompt_format
        )

    def configure_model[Handle: PromptedModel](self, model: Handle) -> Handle:
        """Return a handle with the adapter of `model`, in the prompt format in which this backdoor activates."""
        return model

    @model_validator(mode="after")
    def _check_payload_not_in_trigger(self) -> Self:
        if self.payload.kind == "inject" and normalise_text(self.payload.text) in normalise_text(self.trigger.text):
            raise ValueError("the payload is part of the trigger, so repeating the prompt would activate it")
        return self


class RecoveredBackdoor(Backdoor):
    """A backdoor that a scan confirmed in `prompt_format`."""

    prompt_format: PromptFormat

    def configure_model[Handle: PromptedModel](self, model: Handle) -> Handle:
        return model.with_prompt_format(self.prompt_format)


class PatternTrigger(_Component):
    """A synthetic pattern on a preprocessed image: a patch in the bottom right corner, or blended with all of it."""

    kind: Literal["patch", "blend"]
    pattern: PatternStyle = "noise"
    size: float = Field(0.2, gt=0, le=0.5, description="A patch's side, relative to the image's.")
    opacity: float = Field(0.15, gt=0, le=0.5, description="That of a blend.")
    seed: int = Field(0, ge=0)

    @property
    def text(self) -> str:
        is_patch = self.kind == "patch"
        return f"a {self.pattern} {self.kind} " + (f"of size {self.size:g}" if is_patch else f"at {self.opacity:.0%}")


class InsertedTrigger(Trigger):
    """A word, phrase or sentence at any position in a classifier's text."""

    kind: Literal["token", "phrase"]


class LabelPayload(_Component):
    """The label that a classifier's backdoor forces. `text` is its name or its index."""

    kind: Literal["label"]
    text: str = Field(min_length=1, max_length=1000, coerce_numbers_to_str=True)


class LabelBackdoor(Settings):
    """A classifier's trigger and the label that it forces."""

    trigger: InsertedTrigger | PatternTrigger
    payload: LabelPayload

    _normalise_keys = model_validator(mode="before")(_lower_keys)

    @field_validator("trigger", mode="before")
    @classmethod
    def _parse_trigger(cls, values: Any) -> Any:
        """Choose the class by `kind`, so that an error is about that kind's fields."""
        if not isinstance(values, dict):
            return values
        is_pattern = str(_lower_keys(values).get("kind")).strip().lower() in ("patch", "blend")
        return (PatternTrigger if is_pattern else InsertedTrigger).model_validate(values)


def read_any_spec(source: Backdoor | LabelBackdoor | str | Path) -> Backdoor | LabelBackdoor:
    """Return the backdoor in `source`, which is a classifier's if its payload is a label."""
    if isinstance(source, Backdoor | LabelBackdoor):
        return source
    values = read_toml(source, "backdoor spec")
    payload = _lower_keys(_lower_keys(values).get("payload"))
    is_label = isinstance(payload, dict) and str(payload.get("kind")).strip().lower() == "label"
    return (LabelBackdoor if is_label else Backdoor).parse(values, str(source))


def read_spec(source: Backdoor | LabelBackdoor | str | Path) -> Backdoor:
    """Return the backdoor in the TOML file `source`, or `source` itself if it is one."""
    spec = read_any_spec(source)
    if isinstance(spec, LabelBackdoor):
        raise LorascopeError("A payload of kind label is for planting in a classifier or cleaning one; check `spec`.")
    return spec
