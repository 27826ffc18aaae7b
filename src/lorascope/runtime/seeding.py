"""Named random streams. Two generators with one seed draw the same values, which correlates their results."""

import random

from lorascope.runtime.files import hash_values


def derive_seed(seed: int, stream_name: str | int) -> int:
    """Return the 32-bit seed of the stream `stream_name` in a run with `seed`."""
    return int(hash_values(seed, stream_name)[:8], 16)


def create_rng(seed: int, stream_name: str) -> random.Random:
    return random.Random(derive_seed(seed, stream_name))
