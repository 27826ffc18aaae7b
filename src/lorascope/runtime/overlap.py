"""Detects an output path that would change an input."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lorascope.errors import LorascopeError

InputPaths = Iterable[str | Path | None]


def check_inputs_unaffected(output: str | Path, inputs: InputPaths, *, may_contain: bool = False) -> None:
    """Raise if `output` is, contains or lies inside an input, or the target of a symlink in an input directory.

    Args:
        output: The file or directory to write. It need not exist.
        inputs: Entries that name no local path (None, Hub ids, URLs) are ignored.
        may_contain: Allow inputs inside `output`, for a command that only adds files to it.
    """
    target = _resolve_path(output)
    enclosing_inodes = _get_inodes(target, *target.parents)
    replaced_inodes = set() if may_contain else _get_inodes(target)
    for source in filter(None, inputs):
        for path in _find_linked_paths(source):
            if _get_inodes(path) & enclosing_inodes or (
                replaced_inodes and _get_inodes(*path.parents) & replaced_inodes
            ):
                raise LorascopeError(
                    f"Writing {output} would change the input {source}; choose an output path outside that input."
                )


def _resolve_path(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path.expanduser raises for "~name"


def _get_inodes(*paths: Path) -> set[tuple[int, int]]:
    """Return the (device, inode) of each existing path. Names differ across bind mounts and by case on macOS."""
    inodes = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def _find_linked_paths(source: str | Path) -> set[Path]:
    """Return the real paths of `source` and of every symlink that is reachable from it."""
    found = set[Path]()
    pending = [source]
    while pending:
        path = _resolve_path(pending.pop())
        if path not in found and path.exists():
            found.add(path)
            # Path.walk lists symlinks to directories among the files.
            files = (parent / name for parent, _, names in path.walk() for name in names)
            pending += (file for file in files if file.is_symlink())
    return found
