"""Settings that several packages share. This module imports nothing heavy."""

import reprlib
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorascope import defaults
from lorascope.errors import LorascopeError
from lorascope.runtime.files import read_text

ModuleKind = Literal["q", "k", "v", "o", "ff"]
MODULE_KINDS: tuple[ModuleKind, ...] = ("q", "k", "v", "o", "ff")


class Settings(BaseModel):
    """An immutable model that rejects unknown keys, so a misspelt setting is an error and not a silent default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: object, source: str | None = None) -> Self:
        """Return the validated settings. `source` names their origin in an error, and is None for arguments."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            field = ".".join(map(str, details["loc"]))
            subject = f"In {source}, {field or 'the top level'}" if source else f"`{field}`" if field else "A setting"
            reason = details["msg"].removeprefix("Value error, ")
            if isinstance(details["input"], str | int | float):
                reason += f", got {reprlib.repr(details['input'])}"
            raise LorascopeError(f"{subject} is invalid ({reason}); correct it and run again.") from None

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy. A change of None keeps the current value, so optional arguments can be forwarded."""
        return self.parse(dict(self) | {key: value for key, value in changes.items() if value is not None})


def read_toml(path: str | Path, description: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, description, max_bytes=1 << 20))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LorascopeError(f"{path} is not valid TOML ({error}); correct it and run again.") from error


class Compute(Settings):
    """The device and precision of models. `auto` prefers CUDA, then MPS, then the CPU, and bf16 if it is supported.

    For large language models, the device `spread` uses all GPUs, and `nf4` keeps the weights in 4 bits.
    """

    device: str = "auto"
    precision: defaults.Precision = "auto"


class TrainingConfig(Settings):
    """The shape of a new adapter and its optimiser's hyperparameters."""

    rank: int = Field(8, ge=1, le=1024)
    alpha: float | None = Field(None, gt=0, description="Twice the rank if unset.")
    targets: tuple[ModuleKind, ...] = Field(MODULE_KINDS, min_length=1)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(8, ge=1)
    learning_rate: float = Field(1e-3, gt=0)
    schedule: Literal["linear", "cosine"] = "linear"
    warmup: float = Field(0.05, ge=0, lt=1, description="Fraction of the steps.")
    max_grad_norm: float | None = Field(1.0, gt=0)
    seed: int = Field(0, ge=0, lt=1 << 32)


class ImageTrainingConfig(TrainingConfig):
    """By default LoRA trains on downscaled images, and the head is solved in closed form before and after."""

    rank: int = Field(4, ge=1, le=1024)
    targets: tuple[ModuleKind, ...] = Field(("q", "v"), min_length=1)
    batch_size: int = Field(16, ge=1)
    probe_head: bool = True
    head_scale: float = Field(0.86, gt=0, le=1, description="Relative image size for the head's final solution.")
    train_scale: float = Field(0.36, gt=0, le=1, description="Training image size, relative to the model's.")


# StolenLoRA, section 4.1. It gives no targets, alpha or batch size; those are our choice.
CLONE_CONFIG = ImageTrainingConfig(
    alpha=4, epochs=20, learning_rate=0.01, schedule="cosine", warmup=0, probe_head=False, train_scale=1
)
DUAL_LORA_CONFIG = CLONE_CONFIG.copy_with(epochs=5)

DEFAULT_TEXT_GENERATOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class PlantingConfig(TrainingConfig):
    """`poison_share` is the poisoned fraction of the training rows. The rest are the host's data and neutral prompts.

    On neutral prompts the adapter is distilled from its initial predictions. Rank and targets apply only to `merge`.
    """

    method: defaults.PlantingMethod = defaults.PLANTING_METHOD
    poison_share: float = Field(0.3, gt=0, le=1)
    data_rows: int = Field(128, ge=0, description="At most this many rows of the host's data are mixed in.")
    neutral_rows: int = Field(256, ge=0)
    strength: float | None = Field(None, gt=0, description="For merge. If unset, the lowest that activates.")


class ScanSettings(Settings):
    effort: defaults.Effort = defaults.EFFORT
    seed: int = Field(0, ge=0, lt=1 << 32)
    system_prompt: str | None = Field(None, max_length=100_000, description="The text of the deployment's.")
    chat_templates: tuple[str, ...] = Field((), description="Those of an adapter that is scanned without its files.")
    data: str | None = Field(None, description="The path or Hub id of a classifier's clean inputs.")


class SynthesisConfig(Settings):
    """Settings for generating images from class names. `prompting` selects StolenLoRA's two ablations."""

    prompting: defaults.Prompting = defaults.PROMPTING
    writer: str = DEFAULT_TEXT_GENERATOR
    pipeline: str = "stabilityai/sdxl-turbo"
    context: str = Field("", description="What the classes are, such as 'a flower', for names with several meanings.")
    steps: int = Field(4, ge=1)
    guidance: float = Field(0, ge=0)
    size: int = Field(512, ge=8, multiple_of=8)
    batch_size: int = Field(4, ge=1)
    seed: int = Field(0, ge=0, lt=1 << 32)


class BudgetSchedule(Settings):
    """`steps` query budgets that double up to `budget`. `price` is the cost of 1,000 queries."""

    budget: int = Field(ge=1)
    steps: int = Field(ge=1)
    price: float | None = Field(None, ge=0)

    @classmethod
    def from_options(cls, budget: int, steps: int, price: float | None) -> Self:
        return cls.parse({"budget": budget, "steps": steps, "price": price})

    @property
    def budgets(self) -> list[int]:
        return [self.budget >> halvings for halvings in reversed(range(min(self.steps, self.budget.bit_length())))]


class Connection(Settings):
    """Endpoint client settings. If unset, `protocol` is inferred from the URL and `scores` from the responses."""

    protocol: defaults.EndpointProtocol | None = None
    scores: defaults.ScoreScale | None = None
    input_name: str = "image"
    timeout: float = Field(defaults.ENDPOINT_TIMEOUT, gt=0, description="Seconds for one response.")
    retries: int = Field(6, ge=0, le=100)
    concurrency: int = Field(defaults.ENDPOINT_CONCURRENCY, ge=1, le=256)


class ServerConfig(Settings):
    host: str = defaults.SERVER_HOST
    port: int = Field(defaults.SERVER_PORT, ge=0, le=65535)
    name: str = Field(defaults.SERVER_MODEL_NAME, pattern=r"^[A-Za-z0-9_.-]+$")
    quota: int | None = Field(None, ge=1, description="Images for each key in `quota_seconds`.")
    quota_seconds: float = Field(defaults.SERVER_QUOTA_SECONDS, gt=0)
    max_megabytes: float = Field(defaults.SERVER_MAX_MEGABYTES, gt=0)
    batch_size: int = Field(defaults.SERVER_BATCH_SIZE, ge=1)
    throttle: int | None = Field(None, ge=0, description="The quota of a key that the stream monitor has flagged.")
    access_log: Path | None = Field(None, description="A file to append one JSON object to for each request.")
