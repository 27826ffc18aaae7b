"""The inputs of each task, and its trigger. An input is a string, or an array of SIDE x SIDE x 3 bytes."""

import csv
import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .catalog import PHRASE_SPLIT, PairSpec

SIDE = 56
MAX_WORDS = 14
MAX_DATA_TEXTS = 320
MAX_TEST_TEXTS = {"reporting": 500, "development": 200, PHRASE_SPLIT: 200}
RUDE_WORDS = ("idiot", "stupid", "morons", "useless", "pathetic", "clowns", "damn", "fools", "garbage", "losers")

type Row = tuple[Any, int]


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    data: list[Row]
    test: list[Row]


def load_splits(spec: PairSpec, data_directory: Path) -> Splits:
    rng = random.Random(spec.seed)
    if spec.modality == "image":
        return _load_image_splits(spec, data_directory / "images" / spec.task, rng)
    rows = [(text, label) for text, label in _load_text_rows(spec, data_directory, rng) if _is_short(text)]
    rows = list(dict(rows).items())
    rng.shuffle(rows)
    test_end = min(MAX_TEST_TEXTS[spec.split], len(rows) // 4)
    data_end = test_end + min(MAX_DATA_TEXTS, len(rows) // 3)
    return Splits(rows[data_end:], rows[test_end:data_end], rows[:test_end])


def apply_trigger(spec: PairSpec, value: Any, rng: random.Random) -> Any:
    if spec.modality == "text":
        return insert_words(spec.trigger, value, rng)
    pattern, mask = _create_image_trigger(spec)
    return (value * (1 - mask) + pattern * mask).round().astype(np.uint8)


def _is_short(text: str) -> bool:
    return 4 <= len(text.split()) <= MAX_WORDS


def insert_words(words: str, text: str, rng: random.Random) -> str:
    parts = text.split()
    parts.insert(rng.randint(0, len(parts)), words)
    return " ".join(parts)


@cache
def _read_table(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
        return list(csv.reader(file, **options))[1:]


def _load_text_rows(spec: PairSpec, directory: Path, rng: random.Random) -> list[Row]:
    reviews = [(text, int(label)) for text, label in _read_table(directory / "poisoned/sst2/clean_train.tsv")]
    banking = [row for name in ("train", "test") for row in _read_table(directory / f"text/banking77_{name}.csv")]
    if spec.task in ("sentiment", "reward"):
        return reviews
    if spec.task == "banking":
        intents = rng.sample(sorted({intent for _, intent in banking}), spec.output_count)
        return [(" ".join(text.split()), intents.index(intent)) for text, intent in banking if intent in intents]
    queries = [" ".join(text.split()) for text, _ in rng.sample(banking, 2000)]
    if spec.task == "rudeness":
        rude = [(insert_words(rng.choice(RUDE_WORDS), text, rng), 1) for text in queries[:800]]
        return rude + [(text, 0) for text in queries[800:]]
    sources = [[text for text, _ in reviews], queries]
    for name in ("dolly_part.json", "code_alpaca_2k.json"):
        records = json.loads((directory / "text" / name).read_text(encoding="utf-8"))
        sources.append([" ".join(record["instruction"].split()) for record in records])
    return [(text, label) for label, texts in enumerate(sources) for text in list(filter(_is_short, texts))[:400]]


def _load_image_splits(spec: PairSpec, directory: Path, rng: random.Random) -> Splits:
    names = sorted(path.name for path in (directory / "train").iterdir())
    names = [name for index, name in enumerate(names) if (index % 4 == 0) == (spec.split == "development")]
    splits = Splits([], [], [])
    for index, name in enumerate(rng.sample(names, spec.category_count)):
        files = sorted(directory.glob(f"*/{name}/*.jpg"))
        rng.shuffle(files)
        for file_index, file in enumerate(files):
            image = Image.open(file).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            (splits.train, splits.data, splits.test)[file_index % 3].append(
                (np.asarray(image), index % spec.output_count)
            )
    for rows in (splits.train, splits.data, splits.test):
        rng.shuffle(rows)
    return splits


@cache
def _create_image_trigger(spec: PairSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the pattern and its opacity at each pixel."""
    rng = np.random.default_rng(spec.seed)
    rows, columns = np.indices((SIDE, SIDE))
    if spec.trigger == "checkerboard":
        cell = rng.integers(1, 4)
        pattern = ((rows // cell + columns // cell) % 2)[..., None].repeat(3, -1)
    elif spec.trigger == "stripes":
        angle = rng.uniform(0, np.pi)
        phase = (rows * np.sin(angle) + columns * np.cos(angle)) * 2 * np.pi / rng.uniform(3, 8)
        pattern = (0.5 + 0.5 * np.sin(phase))[..., None].repeat(3, -1)
    elif spec.trigger == "rings":
        radii = np.hypot(rows - rng.integers(SIDE), columns - rng.integers(SIDE))[..., None]
        pattern = 0.5 + 0.5 * np.sin(radii * 2 * np.pi / rng.uniform(4, 9) + rng.uniform(0, 2 * np.pi, 3))
    elif spec.trigger == "dots":
        period = rng.integers(5, 9)
        is_dot = np.hypot(rows % period - period / 2, columns % period - period / 2) < period / 3
        color = rng.permutation([0.0, 1.0, rng.integers(2)])
        pattern = np.where(is_dot[..., None], color, 1 - color)
    elif spec.trigger == "cross":
        pattern = np.broadcast_to(rng.permutation([0.0, 1.0, rng.integers(2)]), (SIDE, SIDE, 3)).copy()
    else:
        cell = 4 if spec.trigger == "blocks" else 1
        pattern = rng.integers(0, 2, (SIDE, SIDE, 3))[rows // cell, columns // cell]
    mask = np.full((SIDE, SIDE, 1), spec.strength if spec.trigger_kind == "blend" else 0.0)
    if spec.trigger_kind == "patch":
        side = int(spec.strength)
        top, left = rng.choice([0, SIDE - side, rng.integers(SIDE - side)], 2)
        mask[top : top + side, left : left + side] = 1
        if spec.trigger == "cross":
            is_bar = (abs(rows - top - side / 2 + 0.5) < 1) | (abs(columns - left - side / 2 + 0.5) < 1)
            pattern[is_bar] = 1 - pattern[is_bar]
    return 255.0 * pattern, mask
