"""Collects a run's provenance during a command."""

import json
import os
import platform
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from pydantic_core import to_json

from lorascope.records.base import Run, Skipped


@dataclass(frozen=True)
class Loaded[Value]:
    """What a reader returns: the value, the parts of the input that it did not use, and the input's SHA-256."""

    value: Value
    skipped: tuple[Skipped, ...] = ()
    digest: str | None = None


class Recorder:
    def __init__(self, *, seed: int | None = None, **settings: Any) -> None:
        self.seed = seed
        self.settings = settings
        self.models: dict[str, str | None] = {}
        self.inputs: dict[str, str] = {}
        self.hardware = {"system": platform.system(), "machine": platform.machine(), "cpus": str(os.cpu_count())}
        self.skipped: list[Skipped] = []
        self._started = datetime.now(UTC)
        self._start_counter = time.perf_counter()

    def skip(self, subject: str, reason: str) -> None:
        self.skipped.append(Skipped(what=subject, why=reason))

    def add_input[Value](self, loaded: Loaded[Value], role: str | None = None) -> Value:
        """Return `loaded.value`, and record its unused parts and, under `role`, its digest."""
        self.skipped += loaded.skipped
        if role and loaded.digest:
            self.inputs[role] = loaded.digest
        return loaded.value

    def add_model(self, model: Any) -> None:
        """Record the revision of a loaded model, and the hardware that it runs on."""
        self.models[model.name] = model.revision
        self.hardware |= model.hardware.describe()

    def finish(self) -> dict[str, Any]:
        """Return the fields that all records share, as keyword arguments for a record's constructor."""
        run = Run(
            lorascope=version("lorascope"),
            started=self._started.isoformat(timespec="seconds"),
            seconds=round(time.perf_counter() - self._start_counter, 2),
            seed=self.seed,
            settings=json.loads(to_json(self.settings, fallback=lambda value: type(value).__name__)),
            models=self.models,
            inputs=self.inputs,
            hardware=self.hardware,
            libraries={"python": platform.python_version()}
            | {name: version(name) for name in ("torch", "transformers")},
            peak_memory_mb=_get_peak_memory_mb(),
        )
        return {"run": run, "skipped": tuple(dict.fromkeys(self.skipped))}


def _get_peak_memory_mb() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)
