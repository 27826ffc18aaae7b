"""The resumable directory in which a synthesiser stores its settings and one row for each generated input."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from lorascope.data import Modality
from lorascope.errors import LorascopeError
from lorascope.models.text_generators import TextGenerator
from lorascope.runtime.files import check_format_version, read_json, read_text
from lorascope.runtime.output import check_resumable_directory, write_file
from lorascope.runtime.seeding import derive_seed
from lorascope.runtime.staging import lock_directory
from lorascope.settings import SynthesisConfig

PLAN_NAME = "synth.json"
PROMPTS_NAME = "metadata.jsonl"
FORMAT_VERSION = 1
PROMPTS_PER_SAVE = 128


def read_synthesis_config(directory: str | Path) -> SynthesisConfig | None:
    """Return the settings that `directory` was started with, or None for a new directory."""
    path = Path(directory).expanduser() / PLAN_NAME
    plan = _read_plan(path) if path.is_file() else {}
    settings = {key: value for key, value in plan.items() if key not in ("classes", "modality")}
    return SynthesisConfig.parse(settings, str(path)) if plan else None


def _read_plan(path: Path) -> dict[str, Any]:
    """Return the class names and settings in a synth.json."""
    plan = read_json(path, "synthesis plan")
    check_format_version(plan, FORMAT_VERSION, path)
    return {key: value for key, value in plan.items() if key != "format_version"} if isinstance(plan, dict) else {}


class RowSynthesiser(ABC):
    """Row k has a generated `text` for class k mod C.

    While another run writes to the directory, this one waits if `blocking` is set, and otherwise raises.
    """

    modality: ClassVar[Modality]
    name = "synthetic"
    size: int | None = None

    def __init__(
        self,
        classes: Sequence[str],
        directory: str | Path,
        config: SynthesisConfig,
        text_generator: TextGenerator,
        *,
        blocking: bool = True,
    ) -> None:
        self._classes = tuple(classes)
        self._config = config
        self._text_generator = text_generator
        self._blocking = blocking
        self._plan = {"classes": list(classes), **config.model_dump(exclude={"batch_size"})}
        if self.modality != "image":  # The plans of images predate this key.
            self._plan["modality"] = self.modality
        self.directory = check_resumable_directory(directory, PLAN_NAME)
        self.rows = self._read_rows()
        self.generated_count = 0

    @abstractmethod
    def _generate_rows(self, indices: range) -> list[dict[str, Any]]: ...

    def write_prompts(self, count: int) -> None:
        with lock_directory(self.directory, blocking=self._blocking):
            self.rows = self._read_rows()
            self._extend_rows(count)

    def _read_rows(self) -> list[dict[str, Any]]:
        """Return the saved rows, which another run may have extended. Raise if the saved settings differ."""
        if (path := self.directory / PLAN_NAME).exists() and _read_plan(path) != self._plan:
            raise LorascopeError(f"{path} has other classes or settings; repeat them or use a new directory.")
        text = read_text(path, "prompt list") if (path := self.directory / PROMPTS_NAME).exists() else ""
        try:
            return [json.loads(line) for line in text.splitlines() if line.strip()]
        except ValueError as error:
            raise LorascopeError(f"{path} is not valid JSON Lines; restore it or use a new directory.") from error

    def _extend_rows(self, count: int) -> None:
        write_file(self.directory / PLAN_NAME, json.dumps({"format_version": FORMAT_VERSION, **self._plan}, indent=2))
        while len(self.rows) < count:
            self.rows += self._generate_rows(range(len(self.rows), min(len(self.rows) + PROMPTS_PER_SAVE, count)))
            write_file(self.directory / PROMPTS_NAME, "".join(json.dumps(row) + "\n" for row in self.rows))

    def _list_class_names(self, indices: range) -> list[str]:
        return [self._classes[index % len(self._classes)] for index in indices]

    def _derive_seed(self, index: int) -> int:
        return derive_seed(self._config.seed, index)
