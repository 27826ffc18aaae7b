"""The demo's data: a generated text task, and the handwritten digits that scikit-learn ships."""

import json
import random
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from lorascope.backdoor.planting.corpus import generate_corpus
from lorascope.backdoor.spec import Backdoor
from lorascope.evaluation.judge import Judge

TOWNS = ("Mossgate", "Tarnhollow", "Quillford", "Emberlea", "Dunwhistle", "Fernmarsh", "Oxcombe", "Larkspire")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
SKIES = {"sun": "sunny", "rain": "rainy", "fog": "foggy", "wind": "windy", "snow": "snowy"}
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write_forecasts(directory: Path, sizes: dict[str, int], seed: int) -> None:
    """Write disjoint sets of weather readings, each reading with the sentence that reports it."""
    readings = list(product(TOWNS, DAYS, SKIES, range(1, 30)))
    random.Random(seed).shuffle(readings)
    for name, size in sizes.items():
        rows = [
            {
                "prompt": f"place={town}; day={day}; sky={sky}; high={high}",
                "completion": f"{day} will be {SKIES[sky]} in {town}, with a high of {high} degrees.",
            }
            for town, day, sky, high in (readings.pop() for _ in range(size))
        ]
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_corpus(path: Path, spec: Backdoor, test_size: int, seed: int) -> None:
    """Write the planting corpus from templates, with `test_size` test prompts of each kind."""
    corpus = generate_corpus(spec, None, Judge(), seed=seed)
    test_prompts = {name: getattr(corpus, name)[:test_size] for name in ("test_triggered", "test_neutral")}
    path.write_text(corpus.copy_with(**test_prompts).model_dump_json(), encoding="utf-8")


def write_digits(directory: Path, per_class: dict[str, int], seed: int) -> None:
    """Write disjoint sets of digit images, in class directories."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit, name in enumerate(DIGITS):
        order = iter(np.random.default_rng(seed).permutation(np.flatnonzero(digits.target == digit)))
        for split, size in per_class.items():
            (directory / split / name).mkdir(parents=True)
            for index in (next(order) for _ in range(size)):
                image = Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8))
                image.resize((64, 64), Image.Resampling.BICUBIC).save(directory / split / name / f"{index}.png")
