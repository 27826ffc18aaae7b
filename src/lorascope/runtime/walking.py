"""Lists an untrusted directory tree, and reports what it cannot list."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lorascope.errors import LorascopeError

MAX_ENTRY_COUNT = 100_000


def walk_directory(root: Path, excluded: Collection[Path] = ()) -> Iterator[tuple[Path, OSError | None]]:
    """Yield each entry that is not a directory, and each directory that cannot be listed with its error.

    A directory's files come before its subdirectories. Linked directories are followed, each once. Git's object
    stores are left out: they hold copies of the checked-out files.
    """
    pending = [root]
    visited = {path.resolve() for path in excluded}
    entry_count = 0
    while pending:
        directory = pending.pop()
        if directory.resolve() in visited or _is_git_store(directory):
            continue
        visited.add(directory.resolve())
        try:
            entries = sorted(directory.iterdir())
        except OSError as error:
            yield directory, error
            continue
        entry_count += len(entries)
        if entry_count > MAX_ENTRY_COUNT:
            raise LorascopeError(f"{root} has over {MAX_ENTRY_COUNT:,} entries; name the adapters' own directories.")
        pending += [path for path in reversed(entries) if path.is_dir()]
        yield from ((path, None) for path in entries if not path.is_dir() and path not in excluded)


def _is_git_store(directory: Path) -> bool:
    is_in_repository = directory.parent.name == ".git" and (directory.parent / "HEAD").is_file()
    return is_in_repository and directory.name in ("objects", "lfs")
