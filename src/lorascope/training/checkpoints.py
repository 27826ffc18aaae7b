"""Stores a long job's state in the cache, so that the same job resumes after an interruption."""

import io
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from lorascope.errors import LorascopeError, summarise_error
from lorascope.runtime.files import get_cache_directory, hash_values
from lorascope.runtime.output import write_file
from lorascope.runtime.progress import log
from lorascope.runtime.staging import is_temporary_name, remove_stale_staging

RETENTION_SECONDS = 14 * 24 * 3600
# Limits the fraction of time spent saving, which matters where steps are short, as on a GPU.
MAX_SAVING_FRACTION = 0.05

_retained_paths: ContextVar[list[Path] | None] = ContextVar("retained_paths", default=None)


@contextmanager
def retain_checkpoints() -> Iterator[None]:
    """Keep the checkpoints of jobs that finish in the block until it succeeds, so a failed write repeats no work."""
    paths: list[Path] = []
    with _retained_paths.set(paths):
        yield
    for path in paths:
        path.unlink(missing_ok=True)


def get_checkpoint_path(*key: object) -> Path:
    """Return the checkpoint file of the job with `key`, and delete files older than `RETENTION_SECONDS`."""
    (directory := get_cache_directory() / "unfinished").mkdir(exist_ok=True)
    remove_stale_staging(directory)
    for path in directory.iterdir():
        with suppress(FileNotFoundError):  # Another run may be finishing.
            if not is_temporary_name(path.name) and time.time() - path.stat().st_mtime > RETENTION_SECONDS:
                path.unlink()
    return directory / hash_values(version("lorascope"), key)


class Checkpoint:
    """`key` is everything that determines the result. `state` may hold tensors, plain values and `classes`."""

    def __init__(self, *key: object, classes: Sequence[type] = ()) -> None:
        self._path = get_checkpoint_path(*key)
        self._next_save_time = 0.0
        self.state = _load_state(self._path, classes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None and (retained_paths := _retained_paths.get()) is not None:
            retained_paths.append(self._path)
        elif failure is None or issubclass(failure, LorascopeError):
            self._path.unlink(missing_ok=True)

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._next_save_time

    def save(self, **changes: Any) -> None:
        start = time.perf_counter()
        self.state |= changes
        torch.save(self.state, buffer := io.BytesIO())
        try:
            write_file(self._path, buffer.getvalue())
        except OSError as error:  # The output may be on a disk that has space.
            log.warning("The checkpoint could not be saved in %s (%s)", self._path.parent, error.strerror)
        self._next_save_time = start + (time.perf_counter() - start) / MAX_SAVING_FRACTION

    def run_step[Result](self, name: str, compute_result: Callable[[], Result]) -> Result:
        """Return the result saved under `name`, computing and saving it first if there is none."""
        if name not in self.state:
            self.save(**{name: compute_result()})
        return self.state[name]


def _load_state(path: Path, classes: Sequence[type]) -> dict[str, Any]:
    """Return the saved state, or an empty one if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load verifies no checksum.
                raise zipfile.BadZipFile(f"{member} has a wrong checksum")
        with torch.serialization.safe_globals(list(classes)):
            state = dict(torch.load(path, map_location="cpu", weights_only=True))
    except FileNotFoundError:
        return {}
    except Exception as error:  # Unpickling raises almost anything on a damaged file.
        log.warning("Starting afresh, because the checkpoint %s is damaged (%s)", path, summarise_error(error))
        return {}
    log.info("Resuming where an earlier run stopped")
    return state
