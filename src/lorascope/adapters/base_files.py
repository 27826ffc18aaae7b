"""The base model's configuration and tokenizer files, as the reference for an adapter's copies of them."""

import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from lorascope.adapters.file_names import MAX_TOKENIZER_BYTES
from lorascope.errors import LorascopeError, summarise_error
from lorascope.runtime.files import read_json
from lorascope.runtime.hub import Snapshot, fetch_snapshot

TEMPLATE_DIRECTORY = "additional_chat_templates"
VOCABULARY_SUFFIXES = (".model", ".spm", ".tiktoken", ".codes", ".tokenizer")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`."""
    values = read_json(path, "config", MAX_TOKENIZER_BYTES)
    if not isinstance(values, dict):
        raise LorascopeError(f"Expected a JSON object in {path}, got {type(values).__name__}; fix or delete the file.")
    return values


def _is_reference_file(name: str) -> bool:
    path = PurePosixPath(name)
    has_text_suffix = path.suffix in (".json", ".jinja", ".txt", *VOCABULARY_SUFFIXES)
    return has_text_suffix and str(path.parent) in (".", TEMPLATE_DIRECTORY) and not name.endswith(".index.json")


def _fetch_base_files(name: str, revision: str | None, is_selected: Callable[[str], bool]) -> Snapshot:
    if Path(name).is_dir():
        return Snapshot(Path(name), ())
    try:
        return fetch_snapshot(name, revision, is_selected)
    except LorascopeError as error:
        raise LorascopeError(f"The base is unavailable. {error} Or name a local copy with `base`.") from error


def read_base_config(name: str, revision: str | None) -> Any:
    """Return the transformers config of a base. No other file is downloaded, and none of its code is run."""
    from transformers import AutoConfig

    directory = _fetch_base_files(name, revision, "config.json".__eq__).directory
    if not (directory / "config.json").is_file():
        raise LorascopeError(f"The base {name} has no config.json; name its transformers copy with `base`.")
    try:
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # An untrusted config can make transformers raise anything.
        raise LorascopeError(
            f"The config of the base {name} cannot be read ({summarise_error(error)}); name another with `base`."
        ) from error


class BaseFiles:
    """The files of a base model as published, and as the installed transformers saves them again.

    Training saves a base's tokenizer beside the adapter, in the layout of whichever transformers version ran. A value
    that equals either of the two references was therefore not changed by the adapter's author.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision
        self._saved_directories: dict[str, Path] = {}

    @cached_property
    def _snapshot(self) -> Snapshot:
        return _fetch_base_files(self.name, self._revision, _is_reference_file)

    @property
    def directory(self) -> Path:
        """The published files."""
        return self._snapshot.directory

    def find_file(self, name: str) -> Path | None:
        """Return the published file `name`, or None if the base has none."""
        return path if (path := self.directory / name).is_file() else None

    def list_template_files(self) -> list[Path]:
        """Return the files that hold nothing but a chat template."""
        if uncached := [name for name in self._snapshot.missing_files or () if "chat_template" in name]:
            raise LorascopeError(
                f"{uncached[0]} of the base is not cached; run the command once with access to the Hub."
            )
        return [*self.directory.glob(f"{TEMPLATE_DIRECTORY}/*.jinja"), *self.directory.glob("chat_template.jinja")]

    def save_again(self, auto_class: str) -> Path:
        """Return a directory with what transformers' `auto_class` saves for the base, or nothing if it cannot load."""
        if auto_class not in self._saved_directories:
            import transformers

            scratch = tempfile.TemporaryDirectory()
            weakref.finalize(self, scratch.cleanup)
            published = self.directory
            verbosity = transformers.logging.get_verbosity()
            transformers.logging.set_verbosity_error()
            # With one reference fewer, more values count as changed, so a failure here cannot hide a finding.
            with suppress(Exception):
                loaded = getattr(transformers, auto_class).from_pretrained(published, trust_remote_code=False)
                loaded.save_pretrained(scratch.name)
            transformers.logging.set_verbosity(verbosity)
            self._saved_directories[auto_class] = Path(scratch.name)
        return self._saved_directories[auto_class]

    def require_file(self, *names: str) -> None:
        """Raise LorascopeError unless the base has one of `names`. An offline cache may hold only some files."""
        if not any(map(self.find_file, names)):
            raise LorascopeError(
                f"The base {self.name} has no {names[0]} to compare with; download it, or name another with `base`."
            )
