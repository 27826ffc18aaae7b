"""Embeds a pool's captions once for all runs, and groups them by similarity."""

from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor

from lorascope.models.encoders import embed_sentences
from lorascope.models.feature_cache import load_features, store_features
from lorascope.runtime.files import hash_values
from lorascope.runtime.fingerprints import compute_model_fingerprint
from lorascope.settings import Compute

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CAPTIONS_PER_CHUNK = 8192


def _iterate_embeddings(embedder: str, captions: Sequence[str], compute: Compute) -> Iterator[Tensor]:
    """Yield the embeddings of consecutive chunks of `captions`, which are cached on disk."""
    model_key = (embedder, compute_model_fingerprint(embedder), compute.precision)
    for chunk in batched(captions, CAPTIONS_PER_CHUNK, strict=False):
        key = hash_values(model_key, chunk)
        if (embeddings := load_features([key]).get(key)) is None:
            embeddings = embed_sentences(embedder, chunk, compute).flatten()
            store_features({key: embeddings})
        yield embeddings.view(len(chunk), -1)


def match_captions(
    embedder: str, captions: Sequence[str], targets: Sequence[str], compute: Compute
) -> tuple[Tensor, Tensor]:
    """Return each caption's highest cosine similarity to any of `targets`, and the index of that target."""
    target_embeddings = torch.cat(list(_iterate_embeddings(embedder, targets, compute)))
    matches = [(chunk @ target_embeddings.T).max(dim=1) for chunk in _iterate_embeddings(embedder, captions, compute)]
    return torch.cat([match.values for match in matches]), torch.cat([match.indices for match in matches])
