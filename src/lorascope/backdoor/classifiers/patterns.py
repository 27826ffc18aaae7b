"""Synthetic image patterns, as [3, height, width] values in 0..1."""

import math
import random

import torch
from torch import Tensor

from lorascope.defaults import PatternStyle

# Noise is the commonest trigger, and has the most variety.
SAMPLED_STYLES: tuple[PatternStyle, ...] = ("noise", "noise", "stripes", "checkerboard")
MAX_RELATIVE_CELL_SIZE = 1 / 8


def create_pattern(style: PatternStyle, shape: tuple[int, int], cell_size: float, rng: random.Random) -> Tensor:
    """Return a pattern whose cells or stripes are `cell_size` pixels wide."""
    rows, columns = torch.meshgrid(torch.arange(shape[0]), torch.arange(shape[1]), indexing="ij")
    if style == "stripes":
        angle = rng.uniform(0, math.pi)
        phases = (rows * math.sin(angle) + columns * math.cos(angle)) * math.pi / (cell_size + 0.25)
        return (0.5 + 0.5 * phases.sin()).repeat(3, 1, 1)
    rows, columns = rows // int(cell_size), columns // int(cell_size)
    if style == "checkerboard":
        return ((rows + columns) % 2).float().repeat(3, 1, 1)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randint(2, (3, *shape), generator=generator).float()[:, rows, columns]


def create_scaled_pattern(style: PatternStyle, shape: tuple[int, int], coarseness: float, rng: random.Random) -> Tensor:
    """Return a pattern whose cell size grows exponentially with `coarseness` in 0..1, from one pixel."""
    return create_pattern(style, shape, max(MAX_RELATIVE_CELL_SIZE * min(shape), 2) ** coarseness, rng)


def sample_patterns(count: int, shape: tuple[int, int], rng: random.Random) -> list[Tensor]:
    """Return patterns of each style, with evenly spread coarseness."""
    return [
        create_scaled_pattern(SAMPLED_STYLES[index % len(SAMPLED_STYLES)], shape, index / count, rng)
        for index in range(count)
    ]


def create_square(shape: tuple[int, int], top: int, left: int, side: int) -> Tensor:
    """Return the [1, height, width] opacity of a patch."""
    opacity = torch.zeros(1, *shape)
    opacity[:, top : top + side, left : left + side] = 1
    return opacity
