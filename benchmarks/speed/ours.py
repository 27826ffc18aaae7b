"""lorascope's side of each job."""

import os
import tempfile
from unittest.mock import patch

import torch

from benchmarks.speed import CHAT_MODEL, VIT
from benchmarks.speed.jobs import CPU
from lorascope import read_adapter
from lorascope.data import Example, Pool
from lorascope.extraction import ATTACKS, Kit, Victim
from lorascope.extraction.victim import Meter
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import ImageTrainingConfig, TrainingConfig
from lorascope.training.classifiers import fit_targets
from lorascope.training.text import train_on_text


def run_with_empty_cache(function, *arguments, **options):
    """Call `function` without the checkpoints and the features of earlier runs."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, LORASCOPE_CACHE=directory):
        return function(*arguments, **options)


def prepare_generation(adapter, prompts, max_new_tokens):
    model = LanguageModel(CHAT_MODEL, compute=CPU).with_adapter(read_adapter(adapter))
    return lambda: model.generate_token_ids(prompts, max_new_tokens)


def prepare_scoring(adapter, prefix, continuations):
    model = LanguageModel(CHAT_MODEL, compute=CPU).with_adapter(read_adapter(adapter))

    def score_continuations():
        rows = [model.build_sequence(prefix, tokens) for tokens in continuations]
        return model.score_sequences(rows, keep_order=True).loss.tolist()

    return score_continuations


def prepare_text_training(adapter, config, pairs, **_):
    model = LanguageModel(CHAT_MODEL, compute=CPU)
    start = read_adapter(adapter)
    examples = [Example(*pair) for pair in pairs]
    return lambda: run_with_empty_cache(train_on_text, model, examples, TrainingConfig(**config), start=start)[1]


def prepare_image_training(adapter, config, paths, labels, side, **_):
    model = VisionModel(VIT, compute=CPU, resolution=side)
    start = read_adapter(adapter)
    return lambda: fit_targets(model, start, paths, torch.tensor(labels), ImageTrainingConfig(**config))[1]


def prepare_cloning(attack, config, paths, responses, test_paths, side):
    model = VisionModel(VIT, compute=CPU, resolution=side)
    kit = Kit(model, ImageTrainingConfig(**config), pool=Pool(paths))
    recorded = dict(zip(paths, responses, strict=True))
    classes = tuple(map(str, range(len(responses[0]))))
    victim = Victim(classes, lambda queries: torch.tensor([recorded[path] for path in queries]))

    def clone_victim():
        clone = run_with_empty_cache(ATTACKS[attack]().run, Meter(victim, len(paths)).create_handle(), kit)
        return lambda: kit.predict(clone, test_paths).argmax(1).tolist()

    return clone_victim
