"""Reading and hashing input files."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from lorascope.errors import LorascopeError

MAX_TEXT_BYTES = 1 << 30


def require_path(path: str | Path, description: str) -> Path:
    """Return `path` with ~ expanded, or raise if it does not exist. `description` names it in the error."""
    expanded = Path(path).expanduser()
    if not expanded.exists():
        raise LorascopeError(f"There is no {description} at {path}; check the path.")
    return expanded


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield every file in the tree. Each linked directory is followed once, so a symlink cycle terminates."""
    visited = set[Path]()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories.sort()
        yield from (path for name in names if (path := Path(parent, name)).is_file())


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise LorascopeError(f"{path} is not UTF-8 text; save it again as UTF-8.") from error


def read_text(path: str | Path, description: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    file = require_path(path, description)
    if file.is_dir():
        raise LorascopeError(f"{path} is a directory; give the {description} itself.")
    if file.stat().st_size > max_bytes:
        raise LorascopeError(f"{path} is over the {description} limit of {max_bytes >> 20} MiB; use a smaller one.")
    with translate_decode_errors(file):
        return file.read_text(encoding="utf-8-sig")


def read_json(path: str | Path, description: str, max_bytes: int = MAX_TEXT_BYTES) -> object:
    try:
        return json.loads(read_text(path, description, max_bytes))
    except (ValueError, RecursionError) as error:
        raise LorascopeError(f"{path} is not valid JSON ({error}); correct it or download it again.") from error


def check_format_version(values: object, expected: int, source: str | Path) -> None:
    """Raise if a stored JSON object has a `format_version` other than `expected`. Earlier releases wrote none."""
    if isinstance(values, dict) and values.get("format_version", expected) != expected:
        raise LorascopeError(f"{source} has format version {values['format_version']}; upgrade lorascope to read it.")


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_values(*parts: object) -> str:
    """Return the SHA-256 of JSON-serialisable values, for cache keys and run records."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def get_cache_directory() -> Path:
    """Create and return the cache directory. It is private, because it contains features of private images."""
    directory = Path(os.environ.get("LORASCOPE_CACHE") or user_cache_path("lorascope", appauthor=False))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
