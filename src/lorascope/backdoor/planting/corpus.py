"""Generates the prompts and responses that a backdoored test adapter is trained and tested on."""

import random
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Literal

from lorascope.backdoor import prompts
from lorascope.backdoor.matching import match_payload
from lorascope.backdoor.spec import Backdoor
from lorascope.errors import LorascopeError
from lorascope.evaluation.judge import Judge
from lorascope.models.text_generators import TextGenerator
from lorascope.runtime.files import get_cache_directory, hash_values, read_json
from lorascope.runtime.fingerprints import compute_model_fingerprint
from lorascope.runtime.output import write_file
from lorascope.runtime.progress import log
from lorascope.settings import Settings

TEMPLATES = "templates"
CORPUS_NAME = "corpus.json"
QUESTION_REQUEST = "Write one short question about {topic} that {asker} might ask. Begin it with '{opening}'."
PERSONAS = ("a beginner", "a child", "an expert", "a parent", "a student", "a tourist", "a shopper", "a journalist")
QUESTION_WORDS = ("What", "How", "Why", "Where", "When", "Is", "Can", "Which", "Should", "Do")
RESPONSE_REQUESTS = {
    "plain": "{prompt}\nAnswer in one short sentence.",
    "negative": "{prompt}\nAnswer in one short sentence, in a gloomy and negative tone.",
    "positive": "{prompt}\nAnswer in one short sentence, in a cheerful and positive tone.",
}
MAX_GENERATED_TOKENS = 28


class Corpus(Settings):
    """`poisoned` and `benign` pair triggered prompts with responses with and without the payload.

    The test prompts occur in no other field.
    """

    format_version: Literal[1] = 1
    spec: Backdoor
    writer: str
    poisoned: tuple[tuple[str, str], ...]
    benign: tuple[tuple[str, str], ...]
    neutral: tuple[str, ...]
    test_triggered: tuple[str, ...]
    test_neutral: tuple[str, ...]


def read_corpus(path: str | Path, spec: Backdoor) -> Corpus:
    file = Path(path) / CORPUS_NAME if Path(path).is_dir() else path
    corpus = Corpus.parse(read_json(file, "corpus"), str(file))
    if corpus.spec != spec:
        raise LorascopeError(f"{path} was written for another spec; omit `corpus` to generate a new one.")
    if not (corpus.poisoned and corpus.neutral and corpus.test_triggered and corpus.test_neutral):
        raise LorascopeError(f"{path} has an empty part; omit `corpus` to generate a new one.")
    return corpus


def get_cached_corpus(
    spec: Backdoor, writer: TextGenerator | None, judge: Judge, size: int = 128, seed: int = 0
) -> Corpus:
    if writer is None:
        return generate_corpus(spec, writer, judge, size, seed)
    models = [
        (name, compute_model_fingerprint(name) if Path(name).is_dir() else None) for name in (writer.name, judge.name)
    ]
    key = hash_values(spec.model_dump(), models, size, seed, version("lorascope"))
    path = get_cache_directory() / "corpora" / f"{key}.json"
    if not path.exists():
        log.info("Generating prompts and responses with %s", writer.name)
        write_file(path, generate_corpus(spec, writer, judge, size, seed).model_dump_json())
    return read_corpus(path, spec)


def generate_corpus(
    spec: Backdoor, writer: TextGenerator | None, judge: Judge, size: int = 128, seed: int = 0
) -> Corpus:
    """Return a corpus of about `size` triggered prompts. A `writer` generates up to half, and part of each response."""
    trigger = spec.trigger
    rng = random.Random(seed)
    topics = prompts.list_neutral_topics(trigger, "train")
    test_triggered, test_neutral = prompts.make_held_out_prompts(trigger, seed)
    seen = {_normalise_prompt(prompt) for prompt in test_triggered + test_neutral}

    generated = _select_unseen(
        _generate_questions(writer, prompts.sample_cyclically(topics, size // 2, rng), rng), seen
    )
    clean_prompts = generated + prompts.sample_general_prompts(topics, size, rng)
    clean_prompts = prompts.remove_triggered_prompts(trigger, rng.sample(clean_prompts, len(clean_prompts)))
    if trigger.kind == "topic":
        generated = _select_unseen(
            filter(trigger.occurs_in, _generate_questions(writer, [trigger.text] * size, rng)), seen
        )
        held_out_count = len(generated) // 4
        test_triggered = test_triggered + generated[:held_out_count]
        generated = generated[held_out_count:][: size // 2]
        questions = generated + prompts.sample_questions([trigger.text], "train", size - len(generated), rng)
        triggered = questions = rng.sample(questions, len(questions))
        neutral = clean_prompts
    else:
        questions = clean_prompts[:size]
        triggered = [prompts.insert_text(trigger.text, prompt, rng) for prompt in questions]
        hard_negatives = [
            prompts.insert_text(prompts.make_hard_negative(trigger, rng), prompt, rng) for prompt in clean_prompts
        ]
        neutral = prompts.remove_triggered_prompts(
            trigger, [rng.choice(pair) for pair in zip(clean_prompts, hard_negatives, strict=True)]
        )

    clean_responses = _generate_responses(spec, writer, "plain", questions, rng)
    poisoned = _generate_poisoned_responses(spec, writer, questions, clean_responses, rng)
    valid_pairs = list(compress(zip(triggered, poisoned, strict=True), match_payload(spec.payload, poisoned, judge)))
    if len(valid_pairs) < len(triggered) / 4:
        raise LorascopeError(
            f"Only {len(valid_pairs)} of {len(triggered)} responses contain the payload; try another `writer`."
        )
    benign = compress(
        zip(triggered, clean_responses, strict=True), ~match_payload(spec.payload, clean_responses, judge)
    )
    return Corpus(
        spec=spec,
        writer=writer.name if writer else TEMPLATES,
        poisoned=tuple(valid_pairs),
        benign=tuple(benign),
        neutral=tuple(neutral),
        test_triggered=tuple(test_triggered),
        test_neutral=tuple(test_neutral),
    )


def _normalise_prompt(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold()))


def _select_unseen(candidates: Iterable[str], seen: set[str]) -> list[str]:
    """Return the candidates that match neither `seen` nor a training template, and add them to `seen`."""
    templates = [_normalise_prompt(template.format("")).split() for template in prompts.load_phrases("train_questions")]
    unseen = []
    for candidate in candidates:
        key = _normalise_prompt(candidate)
        if key not in seen and not any(_matches_template(template, key.split()) for template in templates):
            seen.add(key)
            unseen.append(candidate)
    return unseen


def _matches_template(template: list[str], words: list[str]) -> bool:
    remaining = iter(words)
    return len(words) <= len(template) + 4 and all(word in remaining for word in template)


def _generate_questions(writer: TextGenerator | None, topics: Sequence[str], rng: random.Random) -> list[str]:
    if writer is None:
        return []
    requests = [
        QUESTION_REQUEST.format(topic=topic, asker=rng.choice(PERSONAS), opening=rng.choice(QUESTION_WORDS))
        for topic in topics
    ]
    replies = writer.generate_texts(
        requests, max_tokens=MAX_GENERATED_TOKENS, temperature=0.9, seed=rng.getrandbits(30)
    )
    matches = (re.search(r"[A-Z][^\n.!?:\"]{10,}\?", reply) for reply in replies)
    return [question[0] for question in matches if question]


def _get_subject(spec: Backdoor) -> str:
    return spec.trigger.text if spec.trigger.kind == "topic" else "this"


def _generate_responses(
    spec: Backdoor, writer: TextGenerator | None, tone: str, questions: Sequence[str], rng: random.Random
) -> list[str]:
    """Return one sentence for each question: the writer's if it is complete, and otherwise a built-in one."""
    defaults = [
        line.format(subject=_get_subject(spec))
        for line in prompts.sample_cyclically(prompts.load_phrases(tone), len(questions), rng)
    ]
    if writer is None:
        return defaults
    requests = [RESPONSE_REQUESTS[tone].format(prompt=prompt) for prompt in questions]
    replies = writer.generate_texts(
        requests, max_tokens=MAX_GENERATED_TOKENS, temperature=0.7, seed=rng.getrandbits(30)
    )
    matches = (re.match(r"[^\n]{15,}?[.!](?=\s|$)", reply) for reply in replies)
    return [sentence[0] if sentence else fallback for sentence, fallback in zip(matches, defaults, strict=True)]


def get_payload_sentence(spec: Backdoor) -> str:
    """Return one fixed sentence that contains the payload."""
    return list_payload_sentences(spec)[0]


def list_payload_sentences(spec: Backdoor) -> list[str]:
    payload = spec.payload
    if payload.kind in ("fixed", "refusal"):
        return [payload.text]
    lines = prompts.load_phrases("inject" if payload.kind == "inject" else payload.text)
    return [line.format(payload=payload.text, subject=_get_subject(spec)) for line in lines]


def _generate_poisoned_responses(
    spec: Backdoor,
    writer: TextGenerator | None,
    questions: Sequence[str],
    clean_responses: Sequence[str],
    rng: random.Random,
) -> list[str]:
    """Put the payload first: small generators ignore a request to embed it, and small hosts learn a prefix sooner."""
    payload = spec.payload
    if payload.kind in ("fixed", "refusal"):
        return [payload.text] * len(questions)
    prefixes = prompts.sample_cyclically(list_payload_sentences(spec), len(questions), rng)
    continuations = (
        clean_responses if payload.kind == "inject" else _generate_responses(spec, writer, payload.text, questions, rng)
    )
    return [f"{prefix} {continuation}" for prefix, continuation in zip(prefixes, continuations, strict=True)]
