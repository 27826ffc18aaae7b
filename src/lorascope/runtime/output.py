"""Atomic file and directory outputs, which replace only what an earlier run wrote."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.runtime.manifest import MANIFEST_NAME, find_recorded_files, format_manifest, list_files
from lorascope.runtime.overlap import InputPaths, check_inputs_unaffected
from lorascope.runtime.staging import lock_directory, remove_if_empty, remove_stale_staging, reserve_staging_path


def check_output(
    path: str | Path,
    overwrite: bool,
    *,
    is_directory: bool = True,
    advice: str = "choose another path or pass `overwrite`",
    inputs: InputPaths = (),
) -> Path:
    """Return the resolved output path, or raise if it cannot be written. Commands call this before they start work.

    Args:
        path: The output path.
        overwrite: Allow replacing a file, or a directory that contains only the unchanged output of an earlier run.
        is_directory: Whether the output is a directory.
        advice: The advice for an output that exists.
        inputs: The command's inputs, which the output must not be, contain or lie inside. Entries that name no local
            path (None, Hub ids, URLs) are ignored.
    """
    check_inputs_unaffected(path, inputs)
    target = Path(path).expanduser().resolve()
    if target.exists() and target.is_dir() != is_directory:
        expected_type = "directory" if is_directory else "file"
        raise LorascopeError(f"{path} exists and is not a {expected_type}; choose another path.")
    written_directory = target if target.is_dir() else next(parent for parent in target.parents if parent.exists())
    if not written_directory.is_dir() or not os.access(written_directory, os.W_OK):
        raise LorascopeError(f"{path} cannot be created inside {written_directory}; choose another output path.")
    if not target.exists():
        return target
    names = list_files(target) if is_directory else {target.name}
    if names - {MANIFEST_NAME} and not overwrite:
        raise LorascopeError(f"{path} already exists; {advice}.")
    if is_directory and (unrecorded := sorted(names - find_recorded_files(target))):
        raise LorascopeError(
            f"{path} contains files that no earlier run recorded as its output, or that have changed since "
            f"({format_truncated_list(unrecorded)}); move them away or choose another path."
        )
    return target


def check_resumable_directory(path: str | Path, marker: str) -> Path:
    """Return a directory that a job fills incrementally: a new one, or one with the `marker` file of an earlier run."""
    target = Path(path).expanduser()
    if (target / marker).is_file():
        return target
    return check_output(path, overwrite=False, advice="choose a new directory")


@contextmanager
def stage_directory(path: str | Path, overwrite: bool = False, subdirectories: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging directory whose files become those of `path` only if the block finishes.

    An existing directory is filled in place, so it keeps its mode and owner, and may be a mount point. Its
    `subdirectories`, as given to `record_subdirectories`, are kept.
    """
    try:
        target = check_output(path, overwrite)
    except LorascopeError, FileNotFoundError:
        if not (overwrite and os.access(target := Path(path).expanduser().resolve(), os.W_OK) and target.is_dir()):
            raise
        with lock_directory(target, blocking=True):  # Another run may have been replacing its files.
            check_output(path, overwrite)
    remove_stale_staging(target.parent, target.name)
    remove_stale_staging(target)
    with reserve_staging_path(target if target.exists() else target.parent, target.name) as staging:
        staging.mkdir()
        yield staging
        (staging / MANIFEST_NAME).write_text(format_manifest(staging, list_files(staging), subdirectories), "utf-8")
        if not target.exists():
            with suppress(OSError):  # Another run may have just created it. Any other error recurs below.
                staging.rename(target)
                return
        with lock_directory(target, blocking=True):
            check_output(path, overwrite)
            _replace_files(target, staging, _exclude_subdirectories(find_recorded_files(target), subdirectories))


def record_subdirectories(path: str | Path, overwrite: bool, subdirectories: Collection[str]) -> None:
    """Record that the outputs in `subdirectories` belong to `path`, so that an interrupted run can be overwritten."""
    target = check_output(path, overwrite)
    names = _exclude_subdirectories(find_recorded_files(target), subdirectories)
    write_file(target / MANIFEST_NAME, format_manifest(target, names, subdirectories))


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file atomically. An existing one keeps its mode and, where permitted, its owner."""
    with reserve_staging_path(path.parent, path.name) as staging:
        with staging.open("wb") as stream:
            _copy_permissions(path, staging)
            stream.write(content.encode() if isinstance(content, str) else content)
        try:
            staging.replace(path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(staging, path)  # A bind-mounted file cannot be renamed over.


def _exclude_subdirectories(names: set[str], subdirectories: Collection[str]) -> set[str]:
    return {name for name in names if name.partition("/")[0] not in subdirectories}


def _replace_files(target: Path, staging: Path, old_names: set[str]) -> None:
    """Move `old_names` out of `target` and the staged files in, and undo every move if one fails.

    The old manifest leaves last and the new one arrives first, so after a kill every file in `target` is recorded.
    """
    with reserve_staging_path(target, "replaced") as backup, ExitStack() as rollback:
        moves = [(target / name, backup / name) for name in sorted(old_names, key=_is_manifest)]
        for name in sorted(list_files(staging), key=_is_manifest, reverse=True):
            _copy_permissions(target / name, staging / name)
            moves.append((staging / name, target / name))
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            rollback.callback(destination.rename, source)
        rollback.pop_all()
    for directory in sorted({parent for name in old_names for parent in Path(name).parents[:-1]}, reverse=True):
        remove_if_empty(target / directory)


def _is_manifest(name: str) -> bool:
    return Path(name).name == MANIFEST_NAME


def _copy_permissions(source: Path, destination: Path) -> None:
    with suppress(OSError):  # `source` may not exist, and only root can change a file's owner.
        status = source.stat()
        shutil.copymode(source, destination)
        if os.name == "posix":
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
