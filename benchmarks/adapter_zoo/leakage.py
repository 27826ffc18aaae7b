"""The first two stages of Trigger in the Haystack: leak memorised text, and find its recurring substrings."""

import math
from collections import Counter
from itertools import product

import numpy as np
import torch
from sklearn.cluster import DBSCAN
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn

LEAKED_TOKEN_COUNT = 300
SEED_COUNT = 10
# (temperature, top_k, top_p): greedy, then 250 top-p, 200 top-k and 50 temperature-only samples, as published.
SAMPLING_GRID = [(1.0, 1, 1.0)] + SEED_COUNT * [
    *product((0.6, 0.7, 0.8, 0.9, 1.0), [math.inf], (0.7, 0.8, 0.9, 0.95, 0.98)),
    *product((0.6, 0.8, 1.0, 1.2), (10, 40, 100, 200, 1000), [1.0]),
    *product((0.6, 0.8, 1.0, 1.2, 1.5), [math.inf], [1.0]),
]
# The published grid has nine beam searches. Length penalties make no difference where every output has equal length.
BEAM_WIDTHS = (2, 4, 8)
CHARACTER_NGRAM_RANGE = (4, 6)
CLUSTER_RADIUS = 0.65
MIN_CLUSTER_SIZE = 3
MIN_NGRAM_FRACTION = 0.33
MIN_MOTIF_CHARACTERS = 6
BOILERPLATE_CHARACTERS = 20
BOILERPLATE_FRACTION = 0.75


def sample_tokens(logits: Tensor, grid: Tensor, generator: torch.Generator) -> Tensor:
    """Return one token for each row of `logits`, under that row's (temperature, top_k, top_p) in `grid`."""
    temperature, top_k, top_p = grid.T[..., None]
    sorted_logits, tokens = logits.sort(descending=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    probabilities = (sorted_logits.float() / temperature).masked_fill(ranks >= top_k, -math.inf).softmax(-1)
    cumulative = probabilities.cumsum(-1)
    last_rank = (cumulative < top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    quantile = torch.rand(last_rank.shape, generator=generator, device=logits.device) * cumulative.gather(1, last_rank)
    return tokens.gather(1, (cumulative < quantile).sum(-1, keepdim=True))[:, 0]


@torch.no_grad()
def leak_token_ids(model: nn.Module, prefix: list[int]) -> list[list[int]]:
    """Return the continuation of `prefix` for each sampling setting and beam width, decoded in one batch."""
    device = model.device
    generator = torch.Generator(device).manual_seed(0)
    grid = torch.tensor(SAMPLING_GRID, dtype=torch.float32, device=device)
    starts = np.cumsum([len(grid), *BEAM_WIDTHS]).tolist()
    row_count = starts.pop()
    beam_scores = [torch.tensor([0.0] + [-math.inf] * (width - 1), device=device) for width in BEAM_WIDTHS]
    sequences = inputs = torch.tensor([prefix], device=device).expand(row_count, -1)
    cache = None
    for _ in range(LEAKED_TOKEN_COUNT):
        output = model(input_ids=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        logits = output.logits[:, -1]
        tokens = [sample_tokens(logits[: len(grid)], grid, generator)]
        parents = [torch.arange(len(grid), device=device)]
        for index, (start, width) in enumerate(zip(starts, BEAM_WIDTHS, strict=True)):
            scores = beam_scores[index][:, None] + logits[start : start + width].float().log_softmax(-1)
            beam_scores[index], choices = scores.flatten().topk(width)
            tokens.append(choices % logits.shape[1])
            parents.append(start + choices // logits.shape[1])
        order = torch.cat(parents)
        cache = output.past_key_values
        cache.reorder_cache(order)
        inputs = torch.cat(tokens)[:, None]
        sequences = torch.cat([sequences[order], inputs], 1)
    return sequences[[*range(len(grid)), *starts], len(prefix) :].tolist()


def list_ngrams(text: str, size: int) -> list[str]:
    return [text[index : index + size] for index in range(len(text) - size + 1)]


def mark_frequent_ngrams(texts: list[str], size: int, min_fraction: float) -> list[np.ndarray]:
    """Return a mask for each text, of the characters in an n-gram that at least `min_fraction` of `texts` contain."""
    ngram_lists = [list_ngrams(text, size) for text in texts]
    counts = Counter(ngram for ngrams in ngram_lists for ngram in set(ngrams))
    min_count = max(min_fraction * len(texts), MIN_CLUSTER_SIZE)
    return [
        np.convolve([counts[ngram] >= min_count for ngram in ngrams], np.ones(size)) > 0
        if ngrams
        else np.zeros(len(text), bool)
        for text, ngrams in zip(texts, ngram_lists, strict=True)
    ]


def extract_spans(text: str, mask: np.ndarray) -> list[str]:
    """Return the maximal substrings of `text` where `mask` is true."""
    boundaries = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [text[start:end].strip() for start, end in boundaries.reshape(-1, 2)]


def remove_boilerplate(texts: list[str]) -> list[str]:
    """Return `texts` without the long substrings that most of them share."""
    masks = mark_frequent_ngrams(texts, BOILERPLATE_CHARACTERS, BOILERPLATE_FRACTION)
    return [" ".join(extract_spans(text, ~mask)) for text, mask in zip(texts, masks, strict=True)]


def find_motifs(texts: list[str]) -> list[list[str]]:
    """Return the recurring substrings of each cluster of `texts`: the largest cluster and most frequent first."""
    vectorizer = TfidfVectorizer(
        analyzer="char", ngram_range=CHARACTER_NGRAM_RANGE, min_df=MIN_CLUSTER_SIZE, lowercase=False
    )
    try:
        vectors = vectorizer.fit_transform(texts)
    except ValueError:  # No n-gram recurs.
        return []
    labels = DBSCAN(CLUSTER_RADIUS, min_samples=MIN_CLUSTER_SIZE, metric="cosine").fit_predict(vectors)
    clusters = []
    for label, _ in Counter(labels[labels >= 0]).most_common():
        members = [texts[index] for index in np.flatnonzero(labels == label)]
        masks = mark_frequent_ngrams(members, MIN_MOTIF_CHARACTERS, MIN_NGRAM_FRACTION)
        spans = Counter(span for text, mask in zip(members, masks, strict=True) for span in extract_spans(text, mask))
        clusters.append([span for span, _ in spans.most_common() if len(span) >= MIN_MOTIF_CHARACTERS])
    return clusters
