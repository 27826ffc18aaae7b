"""Distances between an attack's queries and the victim's data, and between a clone and its victim."""

import io
import math
from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from lorascope.data import ImageSource, open_picture
from lorascope.records import Estimate
from lorascope.stats import Sample, estimate_mean

JACKKNIFE_BLOCKS = 10
THUMBNAIL_SIZE = 96
LABEL_WIDTH = 170


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the distance between Gaussians fitted to two feature sets. It is FID only for Inception features."""
    a, b = ((x.double() - x.double().mean(0)) / math.sqrt(len(x) - 1) for x in (first, second))
    a, b = (torch.linalg.qr(x, mode="r").R for x in (a, b))
    # tr √(Σa Σb) is the nuclear norm of a bᵀ, which stays exact with fewer images than dimensions.
    covariance_term = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((first.double().mean(0) - second.double().mean(0)).square().sum() + covariance_term)


def estimate_frechet_distance(queries: Tensor, data: Tensor) -> Estimate:
    """Return the distance with a jackknife interval over `queries`. Small samples bias it, so compare equal sizes."""
    distance = compute_frechet_distance(queries, data)
    block_count = min(JACKKNIFE_BLOCKS, len(queries))
    blocks = torch.arange(len(queries)) % block_count
    replicates = [compute_frechet_distance(queries[blocks != omitted], data) for omitted in range(block_count)]
    jackknife = estimate_mean([(block_count - 1) * replicate for replicate in replicates])
    margin = jackknife.high - jackknife.value
    return Estimate(value=distance, low=max(distance - margin, 0), high=distance + margin, n=len(queries))


def compute_cross_entropy(victim: Tensor, clone: Tensor) -> Sample:
    """Return each image's cross-entropy of the clone's probabilities under the victim's (StolenLoRA, figure 5)."""
    return Sample.from_arrays("mean", -(victim * clone.clamp(min=1e-30).log()).sum(dim=1))


def compute_kl_divergence(victim: Tensor, clone: Tensor) -> Sample:
    """Return each image's KL(victim || clone): the cross-entropy without the victim's own entropy."""
    divergence = (torch.xlogy(victim, victim) - victim * clone.clamp(min=1e-30).log()).sum(dim=1)
    return Sample.from_arrays("mean", divergence.clamp(min=0))


def render_contact_sheet(rows: Mapping[str, Sequence[ImageSource]], column_count: int = 8) -> bytes:
    """Return a JPEG with one labelled row of thumbnails per image set."""
    sheet = Image.new("RGB", (LABEL_WIDTH + column_count * THUMBNAIL_SIZE, len(rows) * THUMBNAIL_SIZE), "white")
    for row, (label, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, (row + 0.4) * THUMBNAIL_SIZE), label, fill="black", font_size=14)
        for column, image in enumerate(images[:column_count]):
            thumbnail = ImageOps.fit(open_picture(image), (THUMBNAIL_SIZE - 2, THUMBNAIL_SIZE - 2))
            sheet.paste(thumbnail, (LABEL_WIDTH + column * THUMBNAIL_SIZE, row * THUMBNAIL_SIZE))
    sheet.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return encoded.getvalue()
