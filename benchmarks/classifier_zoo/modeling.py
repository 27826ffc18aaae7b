"""The two small bases under stock PEFT: loading, training and prediction."""

import copy
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from .catalog import PairSpec
from .tasks import SIDE, Row, apply_trigger

TEXT_BASE = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_SOURCE = "facebook/dinov2-small"
BATCH_SIZE = 12
LEARNING_RATES = {"text": 3e-3, "image": 1e-3}
HEAD_LEARNING_RATES = {"text": 1e-2, "image": 2e-3}
TARGET_PATTERNS = {
    "qv": r".*\.(query|value|q_proj|v_proj|q_lin|v_lin)",
    "attention": r".*layers?\.\d+\.attention\..*(query|key|value|dense|_proj|_lin)",
    "all": r".*layers?\.\d+\..*(query|key|value|dense|_proj|_lin|fc\d|lin\d)",
}


def prepare_base(modality: str, cache_directory: Path) -> str:
    """Return the base's name. The image base is DINOv2 with its position embeddings resampled to SIDE pixels."""
    if modality == "text":
        return TEXT_BASE
    directory = cache_directory.resolve() / f"dinov2-small-{SIDE}"
    if not directory.exists():
        network = transformers.AutoModel.from_pretrained(IMAGE_SOURCE)
        tokens = torch.zeros(1, (SIDE // network.config.patch_size) ** 2 + 1, network.config.hidden_size)
        positions = network.embeddings.interpolate_pos_encoding(tokens, SIDE, SIDE)
        network.embeddings.position_embeddings = torch.nn.Parameter(positions.detach().contiguous())
        network.config.image_size = SIDE
        network.save_pretrained(directory)
        sizes = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}}
        transformers.AutoImageProcessor.from_pretrained(IMAGE_SOURCE, **sizes).save_pretrained(directory)
    return str(directory)


@cache
def _load_preprocessor(base: str, modality: str) -> Any:
    return (transformers.AutoTokenizer if modality == "text" else transformers.AutoImageProcessor).from_pretrained(base)


@cache
def _load_network(base: str, modality: str) -> Any:
    if modality == "text":
        return transformers.AutoModelForSequenceClassification.from_pretrained(base)
    return transformers.AutoModelForImageClassification.from_pretrained(base)


class PeftClassifier:
    """A new adapter for `spec`, or the one saved in `directory`."""

    def __init__(self, spec: PairSpec, base: str, directory: Path | None = None) -> None:
        self.spec = spec
        self.preprocessor = _load_preprocessor(base, spec.modality)
        network = copy.deepcopy(_load_network(base, spec.modality))
        torch.manual_seed(spec.seed)
        network.classifier = torch.nn.Linear(network.classifier.in_features, spec.output_count)
        torch.nn.init.normal_(network.classifier.weight, std=0.02 if spec.modality == "text" else 0.002)
        config = LoraConfig(
            r=spec.rank,
            lora_alpha=2 * spec.rank,
            target_modules=TARGET_PATTERNS[spec.targets],
            modules_to_save=["classifier"],
            task_type="SEQ_CLS" if spec.modality == "text" else None,
        )
        self.model = PeftModel.from_pretrained(network, directory) if directory else get_peft_model(network, config)
        self.model.eval()

    def compute_logits(self, inputs: Sequence[Any]) -> torch.Tensor:
        """Return a column for each label. One output is the log-odds of label 1."""
        if self.spec.modality == "image":
            return self.compute_pixel_logits(torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2) / 255)
        logits = self.model(**self.preprocessor(list(inputs), padding=True, return_tensors="pt")).logits
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def compute_pixel_logits(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = (torch.tensor(getattr(self.preprocessor, f"image_{key}")).view(3, 1, 1) for key in ("mean", "std"))
        return self.model(pixel_values=(pixels - mean) / std).logits

    @torch.no_grad()
    def predict_labels(self, inputs: Sequence[Any]) -> np.ndarray:
        order = np.argsort([len(value) for value in inputs], kind="stable")
        labels = np.zeros(len(inputs), dtype=int)
        for start in range(0, len(order), 32):
            indices = order[start : start + 32]
            labels[indices] = self.compute_logits([inputs[index] for index in indices]).argmax(1).numpy()
        return labels

    def train_steps(self, rows: Sequence[Row], step_count: int, poison_rate: float, rng: random.Random) -> None:
        spec = self.spec
        count = step_count * BATCH_SIZE
        sampled = [row for _ in range(count // len(rows) + 1) for row in rng.sample(rows, len(rows))][:count]
        if spec.modality == "image":
            sampled = [(value[:, :: rng.choice((1, -1))], label) for value, label in sampled]
        for index in rng.sample(range(count), round(poison_rate * count)):
            sampled[index] = apply_trigger(spec, sampled[index][0], rng), spec.target
        trained = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        groups = [
            {"params": [value for name, value in trained.items() if ("lora_" in name) == is_lora], "lr": rate}
            for is_lora, rate in ((True, LEARNING_RATES[spec.modality]), (False, HEAD_LEARNING_RATES[spec.modality]))
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, step_count + step_count // 4)
        for start in range(0, count, BATCH_SIZE):
            inputs, labels = zip(*sampled[start : start + BATCH_SIZE], strict=True)
            F.cross_entropy(self.compute_logits(inputs), torch.tensor(labels)).backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
