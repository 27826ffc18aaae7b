"""The secret that keeps a served defence's random choices constant across restarts."""

import os
import secrets
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_state_path

from lorascope.errors import LorascopeError
from lorascope.runtime.progress import log

KEY_VARIABLE = "LORASCOPE_DEFENCE_KEY"


def load_defence_key() -> bytes:
    """Return the value of LORASCOPE_DEFENCE_KEY, or else the user's stored key, which is generated on first use."""
    if key := os.environ.get(KEY_VARIABLE):
        return os.fsencode(key)
    path = user_state_path("lorascope", appauthor=False) / "defence.key"
    try:
        if not path.exists():
            _create_key_file(path)
        stored_key = path.read_bytes().strip()
    except OSError as error:
        raise LorascopeError(
            f"The defence key {path} cannot be read or created ({error.strerror}); set {KEY_VARIABLE} to a secret."
        ) from error
    if not stored_key:
        raise LorascopeError(f"The defence key {path} is empty; restore it, or delete it to generate a new key.")
    return stored_key


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():  # Another server created it first.
            return
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)  # The mode is 600.
        with os.fdopen(descriptor, "w") as stream:
            stream.write(secrets.token_hex() + "\n")
            stream.flush()
            os.fsync(descriptor)
        Path(temporary_path).replace(path)
    log.info("Stored a new defence key in %s", path)
