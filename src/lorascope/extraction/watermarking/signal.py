"""A keyed linear function of the victim's features, which is added to the logits and which a clone learns."""

import hashlib
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor


@lru_cache(128)
def derive_projection(seed: bytes, class_count: int, feature_count: int) -> Tensor:
    """Return a standard normal matrix. It uses SHAKE-256, as a library's random stream may change between releases."""
    integers = np.frombuffer(hashlib.shake_256(seed).digest(4 * class_count * feature_count), "<u4")
    return torch.from_numpy(ndtri((integers + 0.5) / 2**32)).float().view(class_count, feature_count)


def compute_signal(seed: bytes, features: Tensor, class_count: int) -> Tensor:
    """Return one logit offset per class, with unit variance, for each row of `features`."""
    return F.normalize(features, dim=-1) @ derive_projection(seed, class_count, features.shape[-1]).T


def add_signal(probabilities: Tensor, signal: Tensor) -> Tensor:
    """Return one response with `signal` added to its logits. The top class, the zeros and the sum are preserved."""
    marked = (probabilities.log() + signal).softmax(dim=0) * probabilities.sum()
    top = int(probabilities.argmax())
    marked_top = int(marked.argmax())
    marked[[top, marked_top]] = marked[[marked_top, top]]
    return marked
