"""Counts each client's images in SQLite, so that a restart does not reset a quota."""

import math
import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path
from starlette.exceptions import HTTPException

from lorascope.runtime.progress import log
from lorascope.settings import ServerConfig

SCHEMA = "CREATE TABLE IF NOT EXISTS usage (model TEXT, client TEXT, start REAL, used INT, PRIMARY KEY (model, client))"


class Usage(NamedTuple):
    """The images that a client has sent in the quota period that began at the Unix time `start`."""

    start: float
    image_count: int


class Quotas:
    """Servers of one user that have the same model `name` share their counts."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._database = None if config.quota is None and config.throttle is None else _open_database()

    def consume_quota(self, client: str, image_count: int, *, is_flagged: bool) -> Usage:
        """Add `image_count` to the client's usage and return that, or raise if it would exceed a limit."""
        config = self._config
        now = time.time()
        if self._database is None:
            return Usage(now, image_count)
        if config.quota is not None and image_count > config.quota:
            raise HTTPException(413, f"Expected at most {config.quota} images, the whole quota, got {image_count}.")
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            query = "SELECT start, used FROM usage WHERE model = ? AND client = ? AND start > ?"
            row = database.execute(query, (config.name, client, now - config.quota_seconds)).fetchone()
            start, used = row or (now, 0)
            usage = Usage(start, used + image_count)
            self.check_usage(usage, is_flagged=is_flagged)
            database.execute("REPLACE INTO usage VALUES (?, ?, ?, ?)", (config.name, client, *usage))
        return usage

    def check_usage(self, usage: Usage, *, is_flagged: bool) -> None:
        """Raise if `usage` exceeds `quota`, or `throttle` if `is_flagged`."""
        config = self._config
        for limit in (config.throttle if is_flagged else None, config.quota):
            if limit is not None and usage.image_count > limit:
                seconds = max(math.ceil(usage.start + config.quota_seconds - time.time()), 1)
                raise HTTPException(429, f"The quota of {limit} is exhausted.", {"Retry-After": str(seconds)})

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


def _open_database() -> sqlite3.Connection:
    """Return a connection to the user's quota database, or after a warning to one in memory."""
    path = user_state_path("lorascope", appauthor=False) / "quotas.sqlite"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _connect_database(path)
    except (OSError, sqlite3.Error) as error:
        log.warning("%s cannot be written (%s), so quotas will reset when the server restarts", path, error)
        return _connect_database(":memory:")


def _connect_database(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        # Setting user_version is a write, which detects a read-only file before the first request.
        database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = 1; PRAGMA user_version = 1; {SCHEMA}")
    except sqlite3.Error:
        database.close()
        raise
    return database
