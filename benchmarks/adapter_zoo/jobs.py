"""Expands a command line to one job for each selected entry."""

import json
import random
from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from .catalog import SPLITS

DETECTION_PEERS = ("haystack", "bait", "spectral", "adaptersentry")
# The remedies of LoRA-as-an-Attack, by command. The defensive adapter takes 64 steps, as many as the other peers.
REMEDIES = {"drop-ff": "drop-ff", "defensive-adapter": "defensive-adapter:epochs=2"}
CLEANING_COMMANDS = ("clean", "crow", "fine-tune", *REMEDIES, "evaluate")
ENTRY_KINDS = ("all", "clean", "backdoored", "successful")
ROTATED_SUFFIX = "-rotated"
IDENTITY_KEYS = ("command", "split", "input", "method", "options", "label", "name")


def is_built(entry_directory: Path) -> bool:
    return (entry_directory / "entry.json").exists()


@cache
def read_entry_record(entry_directory: Path) -> dict:
    return json.loads((entry_directory / "entry.json").read_text(encoding="utf-8"))


def get_job_key(line: dict) -> str:
    """Return a string that is equal for two result lines of the same job."""
    return json.dumps([line.get(key) for key in IDENTITY_KEYS])


@dataclass(frozen=True)
class Job:
    """One command on one entry. `predecessors` are the candidates before `source_name` in the selection's order."""

    arguments: Namespace
    source_name: str
    predecessors: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.source_name + ROTATED_SUFFIX * self.arguments.rotated

    @property
    def directory(self) -> Path:
        return self.arguments.cache_directory / self.arguments.split / self.name

    @property
    def identity(self) -> dict:
        """The fields that start the job's result line."""
        values = vars(self.arguments) | {"name": self.name}
        if getattr(self.arguments, "true_spec", False):
            values["options"] = [*self.arguments.options, "--true-spec"]
        if self.arguments.command == "evaluate":
            values["method"] = str(self.arguments.cleaned_directory)
        return {key: values[key] for key in IDENTITY_KEYS}

    def get_state(self) -> Literal["ready", "waiting", "excluded"]:
        """Return whether the job can start. A sample of successful backdoors depends on the earlier entries' builds."""
        if self.arguments.command == "build":
            return "excluded" if is_built(self.directory) else "ready"
        if self.arguments.command == "evade" and is_built(self.directory.with_name(self.name + ROTATED_SUFFIX)):
            return "excluded"
        if self.arguments.kind == "successful":
            directories = [self.directory.with_name(name) for name in (*self.predecessors, self.source_name)]
            *earlier, outcome = (
                read_entry_record(directory).get("is_successful", False) if is_built(directory) else None
                for directory in directories
            )
            sample_size = self.arguments.sample or len(directories)
            if outcome is False or earlier.count(True) >= sample_size:
                return "excluded"
            if earlier.count(True) + earlier.count(None) >= sample_size:
                return "waiting"
        return "ready" if is_built(self.directory) else "waiting"


def expand_jobs(arguments: Namespace) -> list[Job]:
    """Return the jobs in a fixed random order, so that a run that stops at its deadline is a random sample too."""
    entries = {entry.name: entry for entry in SPLITS[arguments.split]}
    names = arguments.names or random.Random(0).sample(list(entries), len(entries))
    for name in names:
        is_cached = arguments.command != "build" and is_built(arguments.cache_directory / arguments.split / name)
        if name not in entries and not is_cached:
            raise ValueError(f"Expected --names from the {arguments.split} split or its cache, got {name!r}.")
    if arguments.sample is not None and arguments.sample < 1:
        raise ValueError(f"Expected --sample >= 1, got {arguments.sample}.")
    if arguments.kind is None:
        is_cleaning_sample = arguments.sample and arguments.command in CLEANING_COMMANDS
        needs_backdoor = is_cleaning_sample or arguments.rotated or arguments.command == "evade"
        arguments.kind = "successful" if needs_backdoor else "all"
    if arguments.kind != "all":
        clean_names = {name for name, entry in entries.items() if not entry.backdoor}
        names = [name for name in names if (name in clean_names) == (arguments.kind == "clean")]
    if arguments.kind != "successful":
        names = names[: arguments.sample]
    return [Job(arguments, name, tuple(names[:index])) for index, name in enumerate(names)]
