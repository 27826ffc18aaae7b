"""Runs functions on a Ray cluster. Files are sent through Ray, so the nodes need no shared file system."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lorascope.errors import LorascopeError, import_extra, summarise_error
from lorascope.runtime.files import iterate_files

# File contents by path, relative to one directory.
FileBundle = Mapping[str, bytes]
MAX_RETRIES = 3


def pack_files(root: Path, paths: Iterable[Path]) -> FileBundle:
    """Return the contents of the files in `paths`, and of every file in the directories in `paths`."""
    files = (file for path in paths for file in (iterate_files(path) if path.is_dir() else [path]))
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


def unpack_files(bundle: FileBundle, root: Path) -> None:
    for name, content in bundle.items():
        if not (path := root / name).resolve().is_relative_to(root.resolve()):
            raise LorascopeError(f"A path from the cluster is outside its directory ({name}); check the workers.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@dataclass(frozen=True)
class Task[Key]:
    """A call of `function(*arguments)` on a worker. `key` identifies its result and stays on the driver."""

    key: Key
    function: Callable[..., Any]
    arguments: tuple[object, ...]


class Cluster:
    """Schedules tasks. Each reserves one GPU if the cluster has any, and otherwise the CPUs of the smallest node.

    Ray reuses worker processes, so module-level caches persist between tasks. It retries a task whose worker dies.
    """

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise LorascopeError("The Ray cluster has no node with a CPU for tasks; start a worker node.")
        gpu_nodes = [node for node in nodes if node.get("GPU")]
        cpu_count = max(min([node["CPU"] // node["GPU"] for node in gpu_nodes] or [node["CPU"] for node in nodes]), 1)
        self._slot_count = int(sum(node.get("GPU", 0) if gpu_nodes else node["CPU"] // cpu_count for node in nodes))
        remote = ray.remote(num_cpus=cpu_count, num_gpus=int(bool(gpu_nodes)), max_retries=MAX_RETRIES, max_calls=0)
        self._submit = remote(_run_on_worker).remote

    def store_object(self, value: object) -> Any:
        """Store `value` once, and return a reference that tasks can take as an argument."""
        return self._ray.put(value)

    def run_tasks[Key](self, next_task: Callable[[], Task[Key] | None]) -> Iterator[tuple[Key, Any]]:
        """Yield each task's key and its result, or the LorascopeError that ended it, in order of completion.

        `next_task` is called whenever a slot is free, and returns None if no task is ready. It is called again after
        each result has been consumed. Iteration ends when no task is ready and none is running.
        """
        running: dict[Any, Key] = {}
        while True:
            while len(running) < self._slot_count and (task := next_task()):
                running[self._submit(version("lorascope"), str(Path.cwd()), task.function, *task.arguments)] = task.key
            if not running:
                return
            (finished,), _ = self._ray.wait(list(running))
            try:
                result = self._ray.get(finished)
            except self._ray.exceptions.RayError as error:
                cause = summarise_error(getattr(error, "cause", error))
                result = LorascopeError(f"The cluster failed to run it ({cause}).")
            yield running.pop(finished), result


def _run_on_worker(expected_version: str, directory: str, function: Callable[..., Any], *arguments: object) -> Any:
    if (installed_version := version("lorascope")) != expected_version:
        return LorascopeError(f"A worker has lorascope {installed_version}; install {expected_version} on every node.")
    with suppress(OSError):  # If the node has the driver's working directory, relative model paths resolve alike.
        os.chdir(directory)
    try:
        return function(*arguments)
    except LorascopeError as error:
        return error


@contextmanager
def connect_cluster(address: str) -> Iterator[Cluster]:
    """Connect to Ray for the duration of the block. An existing connection is reused and left open."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    if owns_connection := not ray.is_initialized():
        try:
            ray.init(address, log_to_driver=False, logging_level="error")
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise LorascopeError(f"Ray at {address} cannot be reached ({summarise_error(error)}); check it.") from error
    try:
        yield Cluster(ray)
    finally:
        if owns_connection:
            ray.shutdown()
