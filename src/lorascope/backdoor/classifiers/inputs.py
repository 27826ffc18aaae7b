"""A classifier's unlabelled inputs: the user's, or generic ones where the user has none."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFilter

from lorascope.backdoor.classifiers.scores import Classifier
from lorascope.backdoor.prompts import load_phrases, sample_general_prompts
from lorascope.data import read_pool, read_texts
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.records import Loaded

GENERIC_IMAGE_SIDE = 256
GENERIC_IMAGE_SHAPES = 24


def read_inputs(model: Classifier, source: str | Path, column: str | None = None) -> Loaded[Sequence[Any]]:
    """Return the distinct texts of a file, or the distinct images under a directory. Labels are not read."""
    if model.modality == "text":
        texts = read_texts(source, column)
        return Loaded(list(dict.fromkeys(texts.value)), texts.skipped, texts.digest)
    pool = read_pool(source)
    images = {model.hash_input(image): image for image in pool.value.pictures}
    return Loaded(list(images.values()), pool.skipped, pool.value.compute_digest())


def generate_inputs(model: Classifier, count: int, rng: random.Random) -> list[Any]:
    """Return at most `count` generic requests, or images of random shapes."""
    if model.modality == "text":
        return list(dict.fromkeys(sample_general_prompts(load_phrases("train_topics"), count // 3, rng)))
    return [_draw_shapes(rng) for _ in range(count)]


def truncate_texts(model: TextClassifierModel, texts: Sequence[str], max_tokens: int) -> list[str]:
    """Return each text cut to about `max_tokens`, and to half the context, so that an appended trigger is read."""
    limit = min(max_tokens, model.context_length // 2)
    rows = model.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return [text[: len(text) * limit // max(len(row), limit)] for text, row in zip(texts, rows, strict=True)]


def _draw_shapes(rng: random.Random) -> Image.Image:
    """Return overlapping shapes of decreasing size, whose statistics resemble a photograph's."""
    image = Image.new("RGB", (GENERIC_IMAGE_SIDE, GENERIC_IMAGE_SIDE), tuple(rng.randbytes(3)))
    canvas = ImageDraw.Draw(image)
    for index in range(GENERIC_IMAGE_SHAPES):
        centre = rng.uniform(0, GENERIC_IMAGE_SIDE), rng.uniform(0, GENERIC_IMAGE_SIDE)
        circle = *centre, GENERIC_IMAGE_SIDE / (2 + index / 2)
        canvas.regular_polygon(circle, rng.choice((3, 4, 32)), rng.uniform(0, 360), fill=tuple(rng.randbytes(3)))
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 4)))
