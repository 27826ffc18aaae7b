"""Weighs a defence's cost to benign users against the strongest clone of an adaptive attacker."""

import io
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

from lorascope.data import ClassifierInput, ImageSet, ImageSource, LabelledSet, TextSet, open_picture
from lorascope.extraction.defences.base import Defence
from lorascope.extraction.victim import Oracle, Victim, tag_owner_queries
from lorascope.records import BenignUserCost, DefenceResult, filter_affordable
from lorascope.stats import estimate_mean, estimate_rate, estimate_rate_difference

TIMED_INPUT_COUNT = 32
MAX_SHIFTED_INPUTS = 512
TYPING_ERROR_RATE = 0.2  # The fraction of words.


def shift_inputs(examples: LabelledSet[Any]) -> LabelledSet[Any]:
    """Return evenly spaced `examples` in poorer quality. Texts get typing errors."""
    if isinstance(examples, ImageSet):
        return shift_images(examples)
    subset = _select_evenly(examples)
    return TextSet(list(map(_shift_text, subset.inputs)), subset.labels, subset.classes)


def shift_images(images: ImageSet) -> ImageSet:
    """Return evenly spaced `images` as a poorer camera would capture them: blurred, darker and compressed."""
    subset = _select_evenly(images)
    return replace(subset, pictures=list(map(_shift_image, subset.pictures)))


def _select_evenly[Examples: LabelledSet[Any]](examples: Examples) -> Examples:
    return examples.select_indices(range(0, len(examples), math.ceil(len(examples) / MAX_SHIFTED_INPUTS)))


def _shift_text(text: str) -> str:
    """Return `text` with two adjacent characters transposed in some words."""
    rng = random.Random(text.encode(errors="replace"))
    words = [list(word) for word in text.split(" ")]
    for word in words:
        if len(word) > 1 and rng.random() < TYPING_ERROR_RATE:
            index = rng.randrange(len(word) - 1)
            word[index], word[index + 1] = word[index + 1], word[index]
    return " ".join(map("".join, words))


def _shift_image(source: ImageSource) -> Image.Image:
    (image := open_picture(source)).thumbnail((512, 512))
    image = ImageEnhance.Brightness(image.filter(ImageFilter.GaussianBlur(min(image.size) / 150))).enhance(0.7)
    image.save(encoded := io.BytesIO(), "JPEG", quality=30)
    return open_picture(Image.open(encoded))


@tag_owner_queries()
def measure_user_cost(
    victim: Victim, defence: Defence | None, test: LabelledSet[Any], shifted: LabelledSet[Any], seed: int
) -> BenignUserCost:
    """Return the cost of `defence` on the inputs of `test`, and the accuracy that it loses on those of `shifted`."""
    labels = torch.tensor(test.labels)
    defended = defence.wrap(victim, seed) if defence else victim
    undefended = victim.predict(test.inputs)
    served = defended.predict(test.inputs)
    shifted_outcomes = (
        model.predict(shifted.inputs).argmax(dim=1) == torch.tensor(shifted.labels) for model in (victim, defended)
    )
    is_correct = served.argmax(dim=1) == labels
    return BenignUserCost(
        accuracy=estimate_rate(is_correct),
        accuracy_lost=estimate_rate_difference(undefended.argmax(dim=1) == labels, is_correct),
        shifted_accuracy_lost=estimate_rate_difference(*shifted_outcomes),
        brier=estimate_mean((served - F.one_hot(labels, served.shape[1])).square().sum(dim=1), 0, 2),
        distortion=estimate_mean((served - undefended).abs().sum(dim=1) / 2, 0, 1),
        added_ms=_measure_latency(victim, defence, test.inputs[:TIMED_INPUT_COUNT], seed) if defence else 0,
    )


def _measure_latency(victim: Victim, defence: Defence, inputs: Sequence[ClassifierInput], seed: int) -> float:
    """Return the defence's milliseconds per input, excluding the time spent in the models."""
    model_seconds: list[float] = []

    def add_timer(oracle: Oracle) -> Oracle:
        def call_oracle(inputs: Sequence[ClassifierInput]) -> Tensor:
            start = time.perf_counter()
            result = oracle(inputs)
            model_seconds.append(time.perf_counter() - start)
            return result

        return call_oracle

    oracles: dict = {name: add_timer(value) for name, value in vars(victim).items() if callable(value)}
    served = defence.wrap(replace(victim, **oracles), seed)
    model_seconds.clear()
    start = time.perf_counter()
    served.predict(inputs)
    return round(1000 * (time.perf_counter() - start - sum(model_seconds)) / len(inputs), 2)


def recommend_defence(results: Sequence[DefenceResult], max_loss: float) -> DefenceResult:
    """Return the defence within `max_loss` that has the weakest clone. Least distortion breaks a statistical tie."""
    affordable = filter_affordable(results, max_loss)
    upper_bound = min(result.strongest_clone.accuracy_interval[1] for result in affordable)
    tied = [result for result in affordable if result.strongest_clone.accuracy_interval[0] <= upper_bound]
    return min(tied, key=lambda result: result.honest.distortion.value)
