"""Resolves a path or a Hub id to the files of one adapter, or of several."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import CONFIG_NAME, WEIGHT_NAMES
from lorascope.adapters.file_types import detect_file_type
from lorascope.adapters.format import AdapterFormat
from lorascope.adapters.modelfile import MODELFILE_NAME, find_modelfile
from lorascope.errors import LorascopeError, summarise_error
from lorascope.registries import FORMATS
from lorascope.runtime.hub import fetch_snapshot, parse_hub_id
from lorascope.runtime.walking import walk_directory

_FULL_MODEL_NAME = re.compile(r"(diffusion_pytorch_)?model([.-].*)?\.safetensors")
_UNSUPPORTED_TYPES = {
    "gguf": "is a GGUF model, a control vector or a legacy GGML file, and not a GGUF LoRA adapter; give the output of "
    "llama.cpp's convert_lora_to_gguf.py.",
    "lfs-pointer": "is a Git LFS pointer and not the weights; run 'git lfs pull' in its directory.",
}


@dataclass(frozen=True)
class Location:
    """A weights file, and the format that reads it."""

    weights: Path
    format: AdapterFormat

    @property
    def directory(self) -> Path:
        return self.weights.parent

    @property
    def input_paths(self) -> list[Path]:
        """What an output must not overlap: the directory, or for a single-file adapter only its files."""
        if (self.directory / CONFIG_NAME).is_file():
            return [self.directory]
        return [path for path in (self.weights, find_modelfile(self.weights)) if path]

    def read_adapter(self) -> Adapter:
        return self.format.read_adapter(self.weights)


@dataclass(frozen=True)
class AdapterSource:
    """Files on this machine that should hold an adapter.

    Attributes:
        name: The path or Hub id to show to the user.
        path: A directory, or a file in one.
        root: The directory that the user named or downloaded. Everything under it is untrusted.
        repository: The Hub repository, for a download.
        missing_files: Files of the repository that are not cached, or None if its file list is unknown.
        excluded: Subdirectories and files that are examined as adapters of their own.
    """

    name: str
    path: Path
    root: Path
    repository: str | None = None
    missing_files: tuple[Path, ...] | None = ()
    excluded: tuple[Path, ...] = ()

    @property
    def directory(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def has_config(self) -> bool:
        return (self.directory / CONFIG_NAME).is_file()


def resolve_source(source: str | Path, is_selected: Callable[[PurePosixPath], bool] = bool) -> AdapterSource:
    """Return the local files of a path, or of a Hub id of the form `owner/name[@revision][:subdirectory]`.

    Args:
        source: The path or Hub id. `owner/name/subdirectory` is accepted too, and so is a single-file adapter in
            place of the subdirectory.
        is_selected: Chooses the files to download, by their paths relative to the subdirectory.
    """
    resolved = _fetch_source(source, is_selected)
    if not resolved.path.exists():
        raise LorascopeError(f"{source} has no adapter files in the Hub or its cache; check the name and your network.")
    return resolved


def _fetch_source(source: str | Path, is_selected: Callable[[PurePosixPath], bool]) -> AdapterSource:
    path = Path(source).expanduser()
    if path.exists():
        return AdapterSource(str(source), path, path if path.is_dir() else path.parent)
    owner, _, remainder = str(source).partition("/")
    hub_id = parse_hub_id(source) or parse_hub_id(f"{owner}/{remainder.replace('/', ':', 1)}")
    subdirectory = PurePosixPath(hub_id["part"] or "" if hub_id else "")
    if not hub_id or subdirectory.is_absolute() or ".." in subdirectory.parts:
        raise LorascopeError(f"There is no adapter at {source}; give a directory, a weights file in one, or a Hub id.")

    if subdirectory.name in (CONFIG_NAME, *WEIGHT_NAMES):
        raise LorascopeError(f"{source} names one file of a PEFT adapter; give its repository or subdirectory.")

    def is_needed(name: str) -> bool:
        file = PurePosixPath(name)
        if subdirectory.suffix and file in (subdirectory, subdirectory.with_name(MODELFILE_NAME)):
            return True
        return subdirectory in file.parents and is_selected(file.relative_to(subdirectory))

    snapshot = fetch_snapshot(hub_id["repo"], hub_id["revision"], is_needed)
    path = snapshot.directory / subdirectory
    missing_files = (
        None if snapshot.missing_files is None else tuple(map(snapshot.directory.joinpath, snapshot.missing_files))
    )
    return AdapterSource(str(source), path, snapshot.directory, hub_id["repo"], missing_files)


def find_format(path: Path) -> AdapterFormat | None:
    """Return the first format that matches the file `path`, or None."""
    formats = (format_class() for format_class in FORMATS.values())
    return next((format for format in formats if format.matches_source(path)), None)


def match_format(path: Path, base: str | None = None) -> Location | None:
    """Return the location of the file `path`, to be read for `base`, or None if no format matches it."""
    format = find_format(path)
    return Location(path, format.bind_source(path, base)) if format else None


def _is_single_file_adapter(path: Path) -> bool:
    try:
        return path.is_file() and find_format(path) is not None
    except OSError, LorascopeError:
        return False  # The file checks report it.


def find_adapters(source: AdapterSource) -> list[AdapterSource]:
    """Return `source` itself, or for a directory of adapters each of them and then the files that belong to none."""
    if source.has_config or not source.path.is_dir():
        return [source]
    paths: list[Path] = []
    for path, _ in walk_directory(source.path):
        if not any(map(path.is_relative_to, paths)):
            if path.with_name(CONFIG_NAME).is_file():
                paths.append(path.parent)
            elif _is_single_file_adapter(path):
                paths.append(path)
    # A single-file adapter that is the only one under its directory owns the directory's other files.
    adapter_counts = Counter(parent for path in paths for parent in path.parents)
    paths = [path.parent if path.is_file() and adapter_counts[path.parent] == 1 else path for path in paths]
    if paths == [source.path]:
        return [source]
    modelfiles = [modelfile for path in paths if path.is_file() and (modelfile := find_modelfile(path))]

    def format_name(path: Path) -> str:
        separator = ":" if source.repository and source.path == source.root else "/"
        return source.name.rstrip("/") + separator + path.relative_to(source.path).as_posix()

    adapters = [replace(source, name=format_name(path), path=path) for path in paths]
    return [*adapters, replace(source, excluded=(*paths, *modelfiles))]


def _fetch_readable_files(source: str | Path) -> AdapterSource:
    """Fetch what readers open. Beside an adapter config, a GGUF or safetensors file is often a whole merged model."""

    def is_readable(path: PurePosixPath, needs_config: bool) -> bool:
        formats = [format for format in FORMATS.values() if CONFIG_NAME in format.file_patterns or not needs_config]
        patterns = ["run.json", *(pattern for format in formats for pattern in format.file_patterns)]
        # A dual-LoRA pair keeps its other adapter in second/.
        is_in_directory = str(path.parent) in (".", "second")
        return is_in_directory and any(map(path.match, patterns)) and not _FULL_MODEL_NAME.fullmatch(path.name)

    resolved = _fetch_source(source, lambda path: is_readable(path, needs_config=True))
    if resolved.path.exists() and resolved.has_config:
        return resolved
    return resolve_source(source, lambda path: is_readable(path, needs_config=False))


def _require_complete_safetensors(path: Path) -> None:
    if path.is_file() and detect_file_type(path) == "safetensors":
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise LorascopeError(f"{path} is damaged ({summarise_error(error)}); download it again.") from error


def locate_weights(source: str | Path | AdapterSource, base: str | None = None) -> Location:
    """Return the weights file that a loader would take from `source`. Only the files that readers open are fetched.

    Args:
        source: A directory, a weights file, a Hub id, or files that are already resolved.
        base: The base that the user named, for a format that needs its config.
    """
    if not isinstance(source, AdapterSource):
        source = _fetch_readable_files(source)
    directory = source.directory
    if source.path.is_file() and source.path.name != CONFIG_NAME:
        candidates = [source.path]
    elif source.has_config:
        candidates = [path for name in WEIGHT_NAMES if (path := directory / name).is_file()][:1]
    else:
        candidates = list(filter(_is_single_file_adapter, sorted(directory.iterdir())))
    if len(candidates) > 1:
        raise LorascopeError(f"{source.name} holds several adapters; name one, such as {candidates[0]}.")
    if candidates and (location := match_format(candidates[0], base)):
        return location
    if source.path.is_file() and (reason := _UNSUPPORTED_TYPES.get(detect_file_type(source.path))):
        raise LorascopeError(f"{source.name} {reason}")
    if source.has_config:
        raise LorascopeError(f"{source.name} has no {WEIGHT_NAMES[0]} that can be read; download the adapter again.")
    for path in [source.path] if source.path.is_file() else sorted(directory.glob("*.safetensors")):
        _require_complete_safetensors(path)
    nested = sorted(config.parent for config in directory.glob(f"*/{CONFIG_NAME}"))
    remedy = f"did you mean {nested[-1]}?" if nested else "give the directory that PEFT saved."
    raise LorascopeError(
        f"{source.name} has no {CONFIG_NAME}, and is in no other supported format ({', '.join(FORMATS)}); {remedy}"
    )
