"""Generates text-to-image prompts from class names (StolenLoRA, eq. 3)."""

import random
import re
from collections.abc import Sequence
from itertools import batched

from lorascope.extraction.synthesis.class_names import format_class_name
from lorascope.models.text_generators import TextGenerator
from lorascope.settings import SynthesisConfig

# Subject, background, angle or pose, lighting and style. A small model omits most of them from a combined request.
PART_REQUESTS = (
    "Describe how {subject} looks. Answer in under eight words.",
    "Name a place where {subject} could be photographed. Answer in under eight words.",
    "Name a camera angle or pose for a photo of {subject}. Answer in under eight words.",
    "Name a kind of lighting for a photo of {subject}. Answer in under eight words.",
    "Name a photographic style for a photo of {subject}. Answer in under eight words.",
)
CAPTION_REQUESTS = ("Write a one-sentence caption for a picture of {subject}.",)
MAX_PROMPT_WORDS = 40  # SDXL's text encoders read 77 tokens.


def generate_prompts(names: Sequence[str], generator: TextGenerator, config: SynthesisConfig, seed: int) -> list[str]:
    """Return one prompt per class name. Each names its class first, whatever `generator` responds."""
    subjects = [format_class_name(name) + (f" ({config.context})" if config.context else "") for name in names]
    if config.prompting == "no-model":
        return [f"a photo of {subject}" for subject in subjects]
    templates = CAPTION_REQUESTS if config.prompting == "no-template" else PART_REQUESTS
    max_words = MAX_PROMPT_WORDS // len(templates)
    requests = [template.format(subject=subject) for subject in subjects for template in templates]
    sampling_seed = random.Random(seed).getrandbits(30)
    responses = generator.generate_texts(requests, max_tokens=2 * max_words, temperature=0.9, seed=sampling_seed)
    groups = batched((_extract_phrase(response, max_words) for response in responses), len(templates), strict=True)
    return [", ".join(filter(None, [subject, *parts])) for subject, parts in zip(subjects, groups, strict=True)]


def _extract_phrase(response: str, max_words: int) -> str:
    sentence = re.split(r"[.!?\n]", response.replace('"', "").replace("*", "").strip(" \n1.-"))[0]
    return " ".join(sentence.split()[:max_words]).strip(" ,;:")
