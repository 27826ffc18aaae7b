"""The manifest in an output directory, which records the files that a run wrote there.

A manifest is untrusted. Its entries are compared with the directory's listing, and are never opened as paths.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from lorascope.errors import LorascopeError
from lorascope.runtime.files import hash_file, read_json
from lorascope.runtime.legacy_output import MAX_METADATA_BYTES, identify_legacy_output
from lorascope.runtime.staging import is_temporary_name

MANIFEST_NAME = ".lorascope-output.json"


class Manifest(BaseModel):
    """`files` maps relative paths to SHA-256 digests. Each of `subdirectories` has a manifest of its own."""

    format_version: Literal[1] = 1
    files: dict[str, str]
    subdirectories: tuple[str, ...] = ()


def list_files(directory: Path) -> set[str]:
    """Return the relative path of every file and symlink in the tree, except staging paths and locks."""
    found = set[str]()
    for parent, directory_names, names in directory.walk():
        directory_names[:] = [name for name in directory_names if not is_temporary_name(name)]
        found.update((parent / name).relative_to(directory).as_posix() for name in names if not is_temporary_name(name))
    return found


def format_manifest(directory: Path, names: Iterable[str], subdirectories: Iterable[str] = ()) -> str:
    """Return the JSON manifest of the files `names` in `directory`."""
    files = {name: hash_file(directory / name) for name in sorted(names) if name != MANIFEST_NAME}
    return Manifest(files=files, subdirectories=tuple(subdirectories)).model_dump_json(indent=2) + "\n"


def find_recorded_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that an earlier run wrote in `directory`, and that are unchanged."""
    names = {name for name in list_files(directory) if (directory / name).is_file(follow_symlinks=False)}
    if manifest := _read_manifest(directory):
        digests = manifest.files
        recorded = {name for name in names & digests.keys() if hash_file(directory / name) == digests[name]}
        recorded.add(MANIFEST_NAME)
        subdirectories = manifest.subdirectories
    else:
        recorded, subdirectories = identify_legacy_output(directory, names)
    for child in {name.partition("/")[0] for name in names if "/" in name}.intersection(subdirectories):
        recorded |= {f"{child}/{name}" for name in find_recorded_files(directory / child)}
    return recorded


def is_output_intact(directory: Path) -> bool:
    """Return True if `directory` has a manifest, and every file in the manifest is present and unchanged."""
    manifest = _read_manifest(directory)
    return manifest is not None and manifest.files.keys() <= find_recorded_files(directory)


def _read_manifest(directory: Path) -> Manifest | None:
    path = directory / MANIFEST_NAME
    if not path.is_file(follow_symlinks=False):
        return None
    try:
        return Manifest.model_validate(read_json(path, "manifest", MAX_METADATA_BYTES))
    except LorascopeError, ValidationError:
        return None
