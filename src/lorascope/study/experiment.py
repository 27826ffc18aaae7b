"""The interface between a study and an audit: the jobs that produce a measurement, and how to read it."""

import gc
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from lorascope.errors import LorascopeError
from lorascope.models.loading import count_parameters
from lorascope.records import Estimate, Illustration, Recorder, Unit
from lorascope.runtime.files import hash_values
from lorascope.runtime.fingerprints import compute_code_fingerprint, compute_model_fingerprint
from lorascope.settings import Compute, Settings
from lorascope.stats import Sample
from lorascope.study.plan import Fields

SAMPLES_NAME = "samples.json"


@dataclass(frozen=True)
class Job:
    """A unit of work whose output directory is named by the hash of its inputs, so that cells can share it.

    `dependencies` are the output directories of the jobs that must finish first. `check_requirements` raises if
    this machine cannot run it.
    """

    title: str
    directory: Path
    flops: float
    write_output: Callable[[Path], None]
    dependencies: frozenset[Path]
    check_requirements: Callable[[], object] | None = None


@dataclass(frozen=True)
class Measurement:
    """Measurements with equal `items` were made on the same test items, and are compared in pairs.

    `limits` are the values of a model that guesses and of a perfect one, if the measure has them.
    """

    estimate: Estimate
    unit: Unit
    sample: Sample | None = None
    items: object = None
    limits: tuple[float, float] | None = None
    is_signed: bool = False


class ExperimentSetup(Settings):
    """The keys of `[setup]` that every kind of study has."""

    base: str
    parameters: float | None = Field(None, gt=0, description="For the cost estimate, if the base is unavailable.")

    def count_base_parameters(self) -> float:
        return self.parameters or count_parameters(self.base)


class Experiment(ABC):
    """Expands the cells of one kind of study to jobs. `inputs` and `models` collect what those jobs read."""

    def __init__(self, data: Path, work: Path, compute: Compute, recorder: Recorder) -> None:
        self.data_directory = data
        self.work_directory = work
        self.compute = compute
        self.recorder = recorder
        self.inputs: set[Path] = set()
        self.models: set[str] = set()
        self.resolves_models = True
        self.seeds: tuple[int, ...] = (0,)
        self._code_fingerprint = compute_code_fingerprint()
        self._get_model_fingerprint = cache(compute_model_fingerprint)

    @abstractmethod
    def plan_jobs(self, fields: Fields, measure: str) -> list[Job]:
        """Return a cell's jobs in dependency order, or [] if `measure` does not apply. The last one measures it."""

    @abstractmethod
    def read_measurement(self, fields: Fields, measure: str, directory: Path) -> Measurement:
        """Return the measurement in `directory`, which is the output of the last job of `plan_jobs`."""

    @abstractmethod
    def describe_measure(self, measure: str) -> tuple[str, Unit]:
        """Return the column heading and the unit of `measure`, or raise if it is unknown."""

    def get_notes(self) -> list[str]:
        return []

    def build_illustrations(self, cells: Mapping[Path, Fields]) -> list[Illustration]:
        return []

    def create_job(self, title: str, inputs: list[Any], flops: float, write_output: Callable[[Path], None]) -> Job:
        """Return a job that is keyed by the first word of `title` and by `inputs`, which may include other jobs."""
        key = self.compute_key(
            title.split()[0], [item.directory.name if isinstance(item, Job) else item for item in inputs]
        )
        parents = [item for item in inputs if isinstance(item, Job)]
        dependencies = frozenset(path for parent in parents for path in (parent.directory, *parent.dependencies))
        return Job(title, self.work_directory / key[:24], flops, write_output, dependencies)

    def expand_seeds(self, fields: Fields) -> list[Fields]:
        """Return a cell's fields for each of `seeds`. A cell that sets `seed` keeps it."""
        return [{"seed": seed} | fields for seed in self.seeds]

    def measure_cell(self, fields: Fields, measure: str) -> list[Measurement]:
        """Return a finished cell's measurement for each of `seeds`, or [] if `measure` does not apply."""
        return [
            self.read_measurement(seed_fields, measure, jobs[-1].directory)
            for seed_fields in self.expand_seeds(fields)
            if (jobs := self.plan_jobs(seed_fields, measure))
        ]

    def compute_key(self, *parts: object) -> str:
        """Return the digest of `parts`, lorascope's code and the precision."""
        return hash_values(self._code_fingerprint, self.compute.precision, parts)

    def identify_model(self, name: str, config_name: str = "config.json") -> tuple[str, str | None]:
        """Return the name and fingerprint of a model for a job's key, and add the model to `models`."""
        self.models.add(name)
        return name, self._get_model_fingerprint(name, config_name) if self.resolves_models else None

    def identify_served_model(self, name: str, endpoint: str | None) -> tuple[str, str | None]:
        """Return the name and URL of a model behind `endpoint`, or without one the result of `identify_model`."""
        return (name, endpoint) if endpoint else self.identify_model(name)

    def add_data_path(self, name: str) -> Path:
        """Return the path of a data file or directory, and add it to `inputs`."""
        self.inputs.add(self.data_directory / name)
        return self.data_directory / name


def look_up[Named](table: Mapping[str, Named], name: str, noun: str) -> Named:
    if name not in table:
        raise LorascopeError(
            f"The study uses the {noun} '{name}', which is not defined; choose from {', '.join(table)}."
        )
    return table[name]


def release_memory() -> None:
    """Free models that only reference cycles keep alive, and return their memory to the device."""
    gc.collect()
    torch.cuda.empty_cache()


def save_samples(directory: Path, samples: Mapping[str, Sample]) -> None:
    (directory / SAMPLES_NAME).write_text(json.dumps({name: asdict(sample) for name, sample in samples.items()}))


def load_sample(directory: Path, name: str) -> Sample:
    return Sample(**look_up(json.loads((directory / SAMPLES_NAME).read_text()), name, "measure"))
