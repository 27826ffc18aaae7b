"""Hugging Face Hub ids, and downloads that also work offline from the cache."""

import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lorascope.errors import LorascopeError, summarise_error

MAX_DOWNLOAD_BYTES = 32 << 30
MAX_DOWNLOAD_FILES = 10_000
MAX_TIMEOUT_SECONDS = 86_400
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?(:(?P<part>[\w./-]+))?")


def parse_hub_id(source: str | Path) -> re.Match[str] | None:
    """Parse `owner/name@revision:part`. Return None for anything else, and if `owner` is a local path."""
    match = _HUB_ID.fullmatch(str(source))
    return None if not match or Path(str(source).partition("/")[0]).exists() else match


def split_revision(model: str) -> tuple[str, str | None]:
    """Return the name and the revision of `name@revision`. A local directory has no revision."""
    name, _, revision = model.partition("@")
    return (name, revision) if revision and not Path(model).exists() else (model, None)


def join_revision(name: str, revision: str | None) -> str:
    """Return a base as `name[@revision]`."""
    return f"{name}@{revision}" if revision else name


def get_cached_commit(model: str, revision: str | None) -> str | None:
    """Return the commit at which `model` is cached, or None for a local directory."""
    from huggingface_hub import try_to_load_from_cache

    config = None if Path(model).exists() else try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


@dataclass(frozen=True)
class Snapshot:
    """A cached commit. `missing_files` were selected but are not cached, and is None if the file list is unknown."""

    directory: Path
    missing_files: tuple[str, ...] | None


def fetch_snapshot(repository: str, revision: str | None, is_selected: Callable[[str], bool]) -> Snapshot:
    """Download the selected files of a model repository, or find them in the cache if the Hub is unreachable."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, utils

    logger = logging.getLogger(snapshot_download.__module__)
    with translate_hub_errors(join_revision(repository, revision)):
        with utils.disable_progress_bars():
            logger.disabled = True  # It warns that no file matches: this call only caches the file list.
            try:
                directory = Path(snapshot_download(repository, revision=revision, allow_patterns=[]))
            finally:
                logger.disabled = False
        try:
            entries = get_cached_repo_tree(repository, revision=directory.name)
        except errors.CachedRepoTreeNotFoundError:
            return Snapshot(directory, None)
        sizes = {entry.path: entry.size for entry in entries if is_selected(entry.path)}
        if len(sizes) > MAX_DOWNLOAD_FILES or sum(sizes.values()) > MAX_DOWNLOAD_BYTES:
            raise LorascopeError(
                f"{repository} has {len(sizes):,} files and {sum(sizes.values()) >> 30} GiB, over the limit of "
                f"{MAX_DOWNLOAD_FILES:,} files or {MAX_DOWNLOAD_BYTES >> 30} GiB; name a subdirectory after a colon."
            )
        if patterns := [glob.escape(name) for name in sizes if not (directory / name).is_file()]:
            with suppress(errors.LocalEntryNotFoundError):
                snapshot_download(repository, revision=directory.name, allow_patterns=patterns)
    return Snapshot(directory, tuple(name for name in sizes if not (directory / name).is_file()))


def describe_hub_error(error: BaseException | None) -> str | None:
    """Return the cause and the remedy if a gated repository or an unknown revision led to `error`."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, and run 'hf auth login' or set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        revision = re.search(r"/(?:revision|resolve|tree)/([^/?]+)", str(error.response.url))
        return f"it has no revision {revision[1] if revision else 'of that name'}; write another as NAME@REVISION"
    return describe_hub_error(error.__cause__) if error else None


def limit_hub_timeouts() -> None:
    """Cap the timeouts from the `HF_HUB_*` variables. With one above 2^31 ms, every new connection fails."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


@contextmanager
def translate_hub_errors(source: str | Path) -> Iterator[None]:
    """Convert any failure to download `source` to a LorascopeError."""
    limit_hub_timeouts()
    try:
        yield
    except LorascopeError:
        raise
    except Exception as error:  # The Hub client raises its own, its HTTP library's and the system's errors.
        reason = describe_hub_error(error) or (
            f"{summarise_error(error)}; check the name, your network and, for a private repository, your token"
        )
        raise LorascopeError(
            f"{source} is not a local path and could not be fetched from the Hub: {reason}."
        ) from error
