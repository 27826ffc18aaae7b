"""File locks, and temporary paths that a later run removes if their owner was killed."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lorascope.errors import LorascopeError
from lorascope.runtime.progress import log

LOCK_NAME = ".lorascope.lock"
_STAGING_NAME = re.compile(r"(?P<staging>\.(?P<target>.+)\.[0-9a-f]{8}\.part)(?P<lock>\.lock)?")


def is_temporary_name(name: str) -> bool:
    """Return True if `name` is that of a staging path or a lock file."""
    return name == LOCK_NAME or _STAGING_NAME.fullmatch(name) is not None


@contextmanager
def reserve_staging_path(directory: Path, target_name: str) -> Iterator[Path]:
    """Yield an unused path in `directory`. It is locked during the block and removed afterwards."""
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / f".{target_name}.{uuid.uuid4().hex[:8]}.part"
    with _hold_lock(Path(f"{staging}.lock"), blocking=True):
        try:
            yield staging
        finally:
            _remove_path(staging)


def remove_stale_staging(directory: Path, target_name: str | None = None) -> None:
    """Remove the staging paths in `directory` whose lock no process holds.

    With `target_name`, the directory may be shared with other programs, so a path of another target is removed only
    if it has a lock file.
    """
    for path in list(directory.glob(".*.part*")):
        match = _STAGING_NAME.fullmatch(path.name)
        if match and (match["lock"] or target_name in (None, match["target"])):
            staging = directory / match["staging"]
            with suppress(OSError), _hold_lock(Path(f"{staging}.lock"), blocking=False):
                _remove_path(staging)


@contextmanager
def lock_directory(directory: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold the exclusive lock on an output directory, and remove the stale staging paths in its tree.

    If another run holds the lock, wait for it with `blocking`, and raise `LorascopeError` without.
    """
    with ExitStack() as stack:
        if not directory.exists():
            directory.mkdir(parents=True, exist_ok=True)
            stack.callback(remove_if_empty, directory)
        try:
            stack.enter_context(_hold_lock(directory / LOCK_NAME, blocking=False))
        except TimeoutError:
            if not blocking:
                raise LorascopeError(
                    f"Another run is writing to {directory}; wait for it to finish or choose another output directory."
                ) from None
            log.info("Waiting for another run that is writing to %s", directory)
            stack.enter_context(_hold_lock(directory / LOCK_NAME, blocking=True))
        for parent, _, _ in directory.walk():
            remove_stale_staging(parent)
        yield


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def _hold_lock(path: Path, *, blocking: bool) -> Iterator[None]:
    """Hold a file lock, and unlink the file before releasing it. filelock retries if it acquires an unlinked file."""
    from filelock import FileLock

    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
