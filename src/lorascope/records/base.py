"""The fields that all run records share."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    # A command uses few of the records, so each builds its validator on first use.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class Estimate(FrozenModel):
    """A measured value with its 95% interval and sample size."""

    value: float
    low: float
    high: float
    n: int


class Skipped(FrozenModel):
    """An unused input or a check that did not run, and the reason."""

    what: str
    why: str


class Illustration(FrozenModel):
    caption: str
    jpeg_base64: str


class Run(FrozenModel):
    """A run's provenance: `models` maps names to revisions, and `inputs` maps roles to SHA-256 digests."""

    lorascope: str
    started: str
    seconds: float
    seed: int | None
    settings: dict[str, Any]
    models: dict[str, str | None]
    inputs: dict[str, str]
    hardware: dict[str, str]
    libraries: dict[str, str]
    peak_memory_mb: int | None


class Record(FrozenModel):
    format_version: Literal[1] = 1
    command: str
    run: Run
    skipped: tuple[Skipped, ...] = ()

    @property
    def exit_status(self) -> int:
        """The process exit status: 0 for success, 1 for findings, 2 for an incomplete check."""
        return 0
