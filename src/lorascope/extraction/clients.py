"""Identifies the API key behind each query, without holding the key."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lorascope.data import ClassifierInput

ANONYMOUS_CLIENT = "anonymous"
FINGERPRINT_LENGTH = 16

# Keyed by object identity, so that a defence may pass any subset of a batch to the stage before it.
_clients_by_input: ContextVar[Mapping[int, str]] = ContextVar("clients_by_input")


def fingerprint_key(api_key: str) -> str:
    """Return the name of `api_key` in evidence, logs and metrics: the first 16 hex digits of its SHA-256."""
    return hashlib.sha256(api_key.encode()).hexdigest()[:FINGERPRINT_LENGTH]


@contextmanager
def tag_clients(inputs: Sequence[ClassifierInput], clients: Sequence[str]) -> Iterator[None]:
    """Attribute each of `inputs` to the corresponding entry of `clients`, for the queries in the block."""
    with _clients_by_input.set(dict(zip(map(id, inputs), clients, strict=True))):
        yield


def get_clients(inputs: Sequence[ClassifierInput]) -> list[str]:
    """Return the client of each input. An input with no tag belongs to ANONYMOUS_CLIENT."""
    clients = _clients_by_input.get({})
    return [clients.get(id(value), ANONYMOUS_CLIENT) for value in inputs]
