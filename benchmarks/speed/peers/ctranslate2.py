"""Generation with CTranslate2, on merged weights, with the common prefix as its cached static prompt."""

import tempfile
from itertools import takewhile

import ctranslate2
from transformers import AutoTokenizer

from benchmarks.speed import CHAT_MODEL
from benchmarks.speed.peers.transformers import load_merged_model


def prepare_generation(adapter, prompts, max_new_tokens, precision):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    with tempfile.TemporaryDirectory() as directory:
        load_merged_model(adapter).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        converted = ctranslate2.converters.TransformersConverter(directory).convert(f"{directory}/converted")
        generator = ctranslate2.Generator(converted, compute_type=precision, intra_threads=1)
    rows = list(map(tokenizer.convert_ids_to_tokens, prompts))
    prefix = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))]
    suffixes = [row[len(prefix) :] for row in rows]
    options = {"static_prompt": prefix, "max_length": max_new_tokens, "include_prompt_in_result": False}
    return lambda: [result.sequences_ids[0] for result in generator.generate_batch(suffixes, **options)]
