"""Makes more inputs for distillation from the user's, and the random triggers that a student learns to ignore."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.backdoor.classifiers.patterns import SAMPLED_STYLES, create_scaled_pattern, create_square
from lorascope.backdoor.classifiers.scores import Classifier
from lorascope.backdoor.classifiers.triggers import ImageTrigger, LabelTrigger, TextTrigger
from lorascope.backdoor.classifiers.vocabulary import MIN_TRIGGER_RESPONSE, TokenSpace
from lorascope.models.tasks.text_classification import TextClassifierModel

MIN_RELATIVE_CROP_SIDE = 0.75
MIN_RELATIVE_SPAN_LENGTH = 0.3
SPLICED_FRACTION = 0.5
SUBSTITUTED_FRACTION = 0.5
MAX_SUBSTITUTED_FREQUENCY = 0.03
SUBSTITUTES_PER_TOKEN = 24
MAX_RANDOM_TOKENS = 6
RELATIVE_PATCH_SIDE = 0.25
BLEND_OPACITIES = (0.05, 0.25)


def augment_inputs(teacher: Classifier, prepared: Sequence[Any], count: int, rng: random.Random) -> list[Any]:
    """Return `count` variants, for `teacher` to label, which use each of `prepared` about equally often."""
    shuffled = rng.sample(prepared, len(prepared))
    originals = (shuffled[index % len(shuffled)] for index in range(count))
    if isinstance(teacher, TextClassifierModel):
        return _substitute_tokens(teacher, [_splice_texts(text, rng.choice(prepared), rng) for text in originals], rng)
    return [_crop_image(pixels, rng) for pixels in originals]


def sample_trigger(model: Classifier, example: Any, rng: random.Random) -> LabelTrigger:
    """Return a few random tokens, or a random patch or blend for images of the size of `example`."""
    if isinstance(model, TextClassifierModel):
        token_ids = rng.choices(range(len(model.tokenizer)), k=rng.randint(1, MAX_RANDOM_TOKENS))
        return TextTrigger(model.tokenizer.decode(token_ids, skip_special_tokens=True))
    shape = example.shape[1:]
    side = round(RELATIVE_PATCH_SIDE * min(shape))
    square = create_square(shape, rng.randint(0, shape[0] - side), rng.randint(0, shape[1] - side), side)
    blend = torch.full_like(square, rng.uniform(*BLEND_OPACITIES))
    pattern = create_scaled_pattern(rng.choice(SAMPLED_STYLES), shape, rng.random(), rng)
    return ImageTrigger("", pattern, rng.choice((square, blend)))


def _splice_texts(text: str, other: str, rng: random.Random) -> str:
    """Return a span of `text`, sometimes followed by one of `other`. Spans show the effect of individual words."""

    def sample_span(words: Sequence[str]) -> str:
        length = max(round(len(words) * rng.uniform(MIN_RELATIVE_SPAN_LENGTH, 1 - MIN_RELATIVE_SPAN_LENGTH)), 1)
        start = rng.randint(0, len(words) - length)
        return " ".join(words[start : start + length])

    parts = (text, other) if rng.random() < SPLICED_FRACTION else (text,)
    return " ".join(sample_span(part.split(" ")) for part in parts)


def _substitute_tokens(teacher: TextClassifierModel, texts: Sequence[str], rng: random.Random) -> list[str]:
    """Replace infrequent tokens with similar ones, so that the student learns words that the inputs lack.

    A token to which the teacher responds as to a trigger is never introduced.
    """
    space = TokenSpace(teacher)
    suspects = {token_id for token_id, value in space.measure_top_responses().items() if value >= MIN_TRIGGER_RESPONSE}
    rows = list(map(space.encode_text, texts))
    counts = Counter(token_id for row in rows for token_id in set(row))
    token_ids = [token_id for token_id, count in counts.items() if count < MAX_SUBSTITUTED_FREQUENCY * len(rows)]
    substitutes = dict(zip(token_ids, space.find_nearest(token_ids, SUBSTITUTES_PER_TOKEN).tolist(), strict=True))

    def substitute_token(token_id: int) -> int:
        if token_id not in substitutes or rng.random() >= SUBSTITUTED_FRACTION:
            return token_id
        substitute = rng.choice(substitutes[token_id])
        return token_id if substitute in suspects else substitute

    return [
        teacher.tokenizer.decode(list(map(substitute_token, row)), skip_special_tokens=True).strip() for row in rows
    ]


def _crop_image(pixels: Tensor, rng: random.Random) -> Tensor:
    """Return a random crop at the original size, mirrored half of the time."""
    scale = rng.uniform(MIN_RELATIVE_CROP_SIDE, 1)
    height, width = (max(round(scale * size), 1) for size in pixels.shape[1:])
    top = rng.randint(0, pixels.shape[1] - height)
    left = rng.randint(0, pixels.shape[2] - width)
    crop = F.interpolate(pixels[None, :, top : top + height, left : left + width], pixels.shape[1:], mode="bicubic")[0]
    return crop.flip(2) if rng.random() < 0.5 else crop
