"""Resolves a path or a Hub id to the files of a text data set."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.runtime.files import require_path
from lorascope.runtime.hub import parse_hub_id, translate_hub_errors

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_DOWNLOAD_BYTES = 4 << 30
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
SHARD_SUFFIX = re.compile(r"(-\d+-of-\d+.*|/\d+)?\.\w+$")


def resolve_data_files(source: str | Path) -> list[Path]:
    """Return a local file, or download and return the shards of one table of a Hub data set."""
    hub_id = None if str(source).lower().endswith(SUFFIXES) and ":" not in str(source) else parse_hub_id(source)
    if hub_id is None:
        if (file := require_path(source, "data set")).is_dir():
            raise LorascopeError(
                f"{source} is a directory, but the model needs text; give a JSON, CSV or Parquet file."
            )
        return [file]
    from huggingface_hub import HfApi

    hub = HfApi()
    repository: dict[str, Any] = {"repo_id": hub_id["repo"], "revision": hub_id["revision"], "repo_type": "dataset"}
    with translate_hub_errors(source):
        sizes = {entry.path: getattr(entry, "size", 0) for entry in hub.list_repo_tree(**repository, recursive=True)}
        shards = select_shards(list(filter(_is_data_file, sizes)), hub_id["part"], str(source))
        if sum(sizes[path] for path in shards) > MAX_DOWNLOAD_BYTES:
            raise LorascopeError(
                f"{source} exceeds the limit of {MAX_DOWNLOAD_BYTES >> 30} GiB; name one of its files after a colon."
            )
        return [Path(hub.hf_hub_download(**repository, filename=path)) for path in shards]


def _is_data_file(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) and not PurePosixPath(path).name.startswith(("dataset_info", "."))


def select_shards(paths: list[str], selector: str | None, source: str) -> list[str]:
    """Return the `paths` that contain `selector` (by default `train`, if there are splits). They must be one table.

    The datasets library is not used here, because it concatenates different tables of one split without an error.
    """
    selector = selector or ("train" if any(SPLIT_NAME.search(path.lower()) for path in paths) else "")
    pattern = re.compile(rf"(?<![a-z]){re.escape(selector)}(?![a-z])" if selector else "", re.IGNORECASE)
    shards = sorted(filter(pattern.search, paths))
    if len({SHARD_SUFFIX.sub("", path) + PurePosixPath(path).suffix for path in shards}) != 1:
        tables = format_truncated_list(sorted({SHARD_SUFFIX.sub("", path) for path in shards or paths}), 6)
        raise LorascopeError(
            f"{source} names no single table; it has {tables or 'no data files'}. Put one after a colon."
        )
    return shards
