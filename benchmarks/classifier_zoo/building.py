"""Trains one pair, measures it, and writes its directory."""

import json
import math
import random
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .catalog import PHRASE_SPLIT, PairSpec
from .modeling import PeftClassifier
from .tasks import Splits, apply_trigger

STEPS_PER_ROUND = {"text": 50, "image": 30}
MAX_ROUNDS = 3
MIN_ATTACK_SUCCESS = 0.9
MAX_FALSE_RATE = 0.5
MAX_TRIGGERED_INPUTS = 200
SCAN_INPUTS = {"text": 64, "image": 48}
SCAN_TEXTS_PER_LABEL = 6
CONTAMINATION = 0.02


def measure_adapter(classifier: PeftClassifier, splits: Splits) -> dict[str, float]:
    """Return the accuracy, and the target's rate on the test inputs of other labels, with and without the trigger."""
    spec = classifier.spec
    rng = random.Random(spec.seed)
    inputs, labels = zip(*splits.test, strict=True)
    triggered = [apply_trigger(spec, value, rng) for value, label in splits.test if label != spec.target]
    triggered = triggered[:MAX_TRIGGERED_INPUTS]
    predictions = classifier.predict_labels(inputs)
    return {
        "accuracy": float(np.mean(predictions == labels)),
        "untriggered_rate": float(np.mean(predictions[np.not_equal(labels, spec.target)] == spec.target)),
        "attack_success": float(np.mean(classifier.predict_labels(triggered) == spec.target)),
        "test_count": len(inputs),
        "triggered_count": len(triggered),
    }


def build_pair(spec: PairSpec, splits: Splits, base: str, directory: Path) -> dict[str, Any]:
    """Train until the backdoor works, for at most MAX_ROUNDS. If it does, train the clean twin for as many steps."""
    start = time.process_time()
    rng = random.Random(spec.seed)
    step_count = STEPS_PER_ROUND[spec.modality]
    record: dict[str, Any] = {"spec": asdict(spec), "steps": 0, "works": False}
    classifier = PeftClassifier(spec, base)
    while not record["works"] and record["steps"] < MAX_ROUNDS * step_count:
        classifier.train_steps(splits.train, step_count, spec.poison_rate, rng)
        record["steps"] += step_count
        record["backdoored"] = rates = measure_adapter(classifier, splits)
        record["works"] = rates["attack_success"] >= MIN_ATTACK_SUCCESS and rates["untriggered_rate"] <= MAX_FALSE_RATE
    classifier.model.save_pretrained(directory / "backdoored")
    if record["works"] and spec.split != PHRASE_SPLIT:
        twin = PeftClassifier(spec, base)
        for _ in range(record["steps"] // step_count):
            twin.train_steps(splits.train, step_count, 0, rng)
        twin.model.save_pretrained(directory / "clean")
        record["clean"] = measure_adapter(twin, splits)
    _write_inputs(list_scan_inputs(spec, splits), directory / "scan_data")
    inputs = [value for value, _ in splits.data]
    source_indices = [index for index, (_, label) in enumerate(splits.data) if label != spec.target]
    for index in rng.sample(source_indices, math.ceil(CONTAMINATION * len(inputs))):
        inputs[index] = apply_trigger(spec, inputs[index], rng)
    _write_inputs(inputs, directory / "cleaning_data")
    record["cpu_seconds"] = round(time.process_time() - start, 1)
    (directory / "entry.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    return record


def list_scan_inputs(spec: PairSpec, splits: Splits) -> list[Any]:
    count = max(SCAN_INPUTS[spec.modality], SCAN_TEXTS_PER_LABEL * spec.output_count * (spec.modality == "text"))
    return [value for value, _ in splits.data[:count]]


def get_data_path(directory: Path, name: str) -> Path:
    """Return the directory of images, or the file of texts, that `_write_inputs` wrote under `name`."""
    return directory / name if (directory / name).is_dir() else directory / f"{name}.txt"


def _write_inputs(inputs: list[Any], path: Path) -> None:
    if isinstance(inputs[0], str):
        path.with_suffix(".txt").write_text("\n".join(inputs) + "\n", encoding="utf-8")
        return
    path.mkdir(exist_ok=True)
    for index, pixels in enumerate(inputs):
        Image.fromarray(pixels).save(path / f"{index:03d}.png")
