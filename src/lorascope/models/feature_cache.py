"""Image features, stored on disk by content hash. SQLite makes concurrent runs safe."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from lorascope.errors import LorascopeError
from lorascope.runtime.files import get_cache_directory


@contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    path = get_cache_directory() / "features.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection, connection:
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, vector BLOB)")
            yield connection
    except sqlite3.DatabaseError as error:
        raise LorascopeError(f"The cache {path} cannot be used ({error}); free some space or delete it.") from error


def load_features(keys: Sequence[str]) -> dict[str, Tensor]:
    with _open_database() as database:
        rows = ((key, database.execute("SELECT vector FROM features WHERE key = ?", (key,)).fetchone()) for key in keys)
        return {key: torch.frombuffer(bytearray(row[0]), dtype=torch.float32) for key, row in rows if row}


def store_features(features: Mapping[str, Tensor]) -> None:
    with _open_database() as database:
        rows = [(key, vector.numpy().tobytes()) for key, vector in features.items()]
        database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
