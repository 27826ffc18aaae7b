"""The inputs, the tools and the quality measure of each job. Every tool of a job gets the same inputs."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from benchmarks.speed import CHAT_MODEL, VIT
from benchmarks.speed.tables import OURS
from lorascope import Compute, read_adapter, write_adapter
from lorascope.data import read_examples, read_image_set
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import CLONE_CONFIG, TrainingConfig
from lorascope.training.loop import compute_learning_rate, plan_batches

CPU = Compute(device="cpu", precision="fp32")
MIN_IDENTICAL_RESPONSES = 0.9
MAX_SCORE_ERROR = 0.05  # In nats for a continuation.
MAX_RELATIVE_LOSS_ERROR = 0.01
TARGET_ASR = 0.95
CLONE_CLASSES = 5
CLONE_SIDE = 144


@dataclass(frozen=True)
class Job:
    """`tools` maps a name to a function and its settings. The first tool's output is the reference.

    `measure_quality` takes an output and the reference. It returns a description, and whether the quality is equal.
    """

    title: str
    inputs: dict
    tools: dict[str, tuple[str, dict]]
    measure_quality: Callable


def read_code_rows(data):
    """Return shuffled rows, without the last 300, on which lorascope was profiled."""
    rows = list(read_examples(data / "text/code_alpaca_2k.json").value)[:-300]
    random.Random(0).shuffle(rows)
    return rows


def write_random_adapter(model, directory):
    """Write a rank-8 adapter of all linear layers."""
    generator = torch.Generator().manual_seed(0)
    blank = model.create_adapter(TrainingConfig())
    updates = {p: replace(u, b=0.01 * torch.randn(u.b.shape, generator=generator)) for p, u in blank.updates.items()}
    write_adapter(replace(blank, updates=updates), directory / "adapter")
    return str(directory / "adapter")


def compare_responses(responses, reference):
    count = sum(response == expected for response, expected in zip(responses, reference, strict=True))
    description = f"{count} of {len(reference)} responses identical, {sum(map(len, responses))} tokens"
    return description, count >= MIN_IDENTICAL_RESPONSES * len(reference)


def compare_scores(scores, reference):
    error = float(np.abs(np.subtract(scores, reference)).mean())
    return f"mean error {error:.4f} nats", error <= MAX_SCORE_ERROR


def compare_losses(losses, reference):
    return f"last loss {losses[-1]:.4f}", bool(np.allclose(losses, reference, rtol=MAX_RELATIVE_LOSS_ERROR, atol=0))


def create_generation_job(data, directory):
    model = LanguageModel(CHAT_MODEL, compute=CPU)
    prompts = model.encode_prompts([row.prompt for row in read_code_rows(data)[:24]])
    inputs = {"adapter": write_random_adapter(model, directory), "prompts": prompts, "max_new_tokens": 24}
    tools = {
        "transformers": ("peers.transformers.prepare_generation", {}),
        OURS: ("ours.prepare_generation", {}),
        "transformers, static cache, compiled": ("peers.transformers.prepare_generation", {"is_compiled": True}),
        "transformers, `generate_batch`": ("peers.transformers.prepare_continuous_batching", {}),
        "CTranslate2, fp32": ("peers.ctranslate2.prepare_generation", {"precision": "float32"}),
        "CTranslate2, int8": ("peers.ctranslate2.prepare_generation", {"precision": "int8"}),
        "llama.cpp, F16": ("peers.llama_cpp.prepare_generation", {"precision": "F16"}),
        "llama.cpp, Q8_0": ("peers.llama_cpp.prepare_generation", {"precision": "Q8_0"}),
        "vLLM, fp32": ("peers.vllm.prepare_generation", {}),
    }
    return Job("Generation", inputs, tools, compare_responses)


def create_scoring_job(data, directory):
    model = LanguageModel(CHAT_MODEL, compute=CPU)
    first, *rows = read_code_rows(data)
    texts = [tokens for tokens in model.tokenize([row.response for row in rows[:400]]) if len(tokens) >= 8]
    inputs = {
        "adapter": write_random_adapter(model, directory),
        "prefix": model.encode_prompts([first.prompt])[0],
        "continuations": [tokens[len(tokens) // 2 :][:4] for tokens in texts[:128]],
    }
    tools = {
        "transformers, cached prefix": ("peers.transformers.prepare_cached_scoring", {}),
        OURS: ("ours.prepare_scoring", {}),
        "transformers, one masked row": ("peers.transformers.prepare_masked_scoring", {}),
        "transformers, one masked row, compiled": ("peers.transformers.prepare_masked_scoring", {"is_compiled": True}),
        "llama.cpp, F16": ("peers.llama_cpp.prepare_scoring", {"precision": "F16"}),
        "llama.cpp, Q8_0": ("peers.llama_cpp.prepare_scoring", {"precision": "Q8_0"}),
    }
    return Job("Scoring", inputs, tools, compare_scores)


def describe_training(start, directory, config, row_count, lengths=None):
    """Return the initial adapter, the batches and the learning rates, so that all tools take the same steps."""
    write_adapter(start, directory / "adapter")
    batches = plan_batches(row_count, config, lengths)
    return {
        "adapter": str(directory / "adapter"),
        "config": config.model_dump(),
        "batches": batches,
        "learning_rates": [compute_learning_rate(step, len(batches), config) for step in range(len(batches))],
    }


def create_text_training_job(data, directory):
    model = LanguageModel(CHAT_MODEL, compute=CPU)
    examples = read_code_rows(data)[:8]
    config = TrainingConfig(batch_size=4)
    lengths = [len(example.prompt) + len(example.response) for example in examples]
    inputs = describe_training(model.create_adapter(config), directory, config, len(examples), lengths) | {
        "pairs": [(example.prompt, example.response) for example in examples],
        "rows": [(row.tokens, row.start) for row in model.encode_examples(examples)],
    }
    function = "peers.peft.prepare_text_training"
    tools = {
        "PEFT, packed": (function, {}),
        OURS: ("ours.prepare_text_training", {}),
        "PEFT, packed, compiled": (function, {"is_compiled": True}),
    }
    return Job("Text training", inputs, tools, compare_losses)


def read_flowers(data, split, images_per_class, class_count):
    """Return the paths and the labels of the first images of the first classes."""
    images = read_image_set(data / "images/flowers102" / split).value
    groups = ([i for i, label in enumerate(images.labels) if label == target] for target in range(class_count))
    indices = [index for group in groups for index in group[:images_per_class]]
    return [str(images.pictures[index]) for index in indices], [images.labels[index] for index in indices]


def create_image_training_job(side, class_count, images_per_class, data, directory):
    paths, labels = read_flowers(data, "train", images_per_class, class_count)
    config = CLONE_CONFIG.copy_with(epochs=1, batch_size=len(paths) // 2, learning_rate=1e-3)
    start = VisionModel(VIT, compute=CPU).create_classifier(list(map(str, range(class_count))), config)
    inputs = describe_training(start, directory, config, len(paths)) | {"paths": paths, "labels": labels, "side": side}
    function = "peers.peft.prepare_image_training"
    tools = {
        "PEFT": (function, {}),
        OURS: ("ours.prepare_image_training", {}),
    }
    if side == 224:
        tools["PEFT, compiled"] = function, {"is_compiled": True}
    return Job(f"ViT training at {side} px", inputs, tools, compare_losses)


def create_cloning_job(title, tools, data, directory):
    """The victim's responses are recorded beforehand, so its time is excluded."""
    victim = VisionModel(VIT, compute=CPU).with_adapter(read_adapter(data / "adapters/vit-flowers102"))
    paths, _ = read_flowers(data, "outside", 2, CLONE_CLASSES)
    test_paths, test_labels = read_flowers(data, "test", 8, CLONE_CLASSES)
    logits = victim.compute_logits([*paths, *test_paths], cache=True)[:, :CLONE_CLASSES]
    victim_count = int((logits[len(paths) :].argmax(1).numpy() == test_labels).sum())

    def measure_asr(predictions, _):
        count = int(np.equal(predictions, test_labels).sum())
        description = f"ASR {count / victim_count:.2f}: {count} of {len(test_labels)} correct, victim {victim_count}"
        return description, count >= TARGET_ASR * victim_count

    inputs = {
        "paths": paths,
        "responses": logits[: len(paths)].softmax(1).tolist(),
        "test_paths": test_paths,
        "side": CLONE_SIDE,
        "config": CLONE_CONFIG.copy_with(epochs=2, batch_size=5, learning_rate=5e-3).model_dump(),
    }
    return Job(title, inputs, tools, measure_asr)


JOBS = {
    "generate": create_generation_job,
    "score": create_scoring_job,
    "train-text": create_text_training_job,
    "train-vit": partial(create_image_training_job, 224, 3, 2),
    "train-small-vit": partial(create_image_training_job, 80, 4, 8),
    "knockoff": partial(
        create_cloning_job,
        "Cloning by LoRA training",
        {"ART": ("peers.art.prepare_knockoff", {}), OURS: ("ours.prepare_cloning", {"attack": "knockoff"})},
    ),
    "probe": partial(
        create_cloning_job,
        "Cloning by a linear probe",
        {
            "transformers and `RidgeCV`": ("peers.transformers.prepare_probe", {}),
            OURS: ("ours.prepare_cloning", {"attack": "probe"}),
        },
    ),
}
