"""Two simple detectors on stock PEFT. Each returns a score, which is higher for a backdoored adapter."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import median_abs_deviation

from .modeling import PeftClassifier
from .tasks import SIDE, insert_words

# The usual decision thresholds: a flip rate, and Neural Cleanse's anomaly index.
THRESHOLDS = {"text": 0.9, "image": 2.0}
SWEEP_SHORTLIST = 48
SWEEP_INPUTS = 16
CLEANSE_STEPS = 40
CLEANSE_BATCH_SIZE = 4


@torch.no_grad()
def sweep_tokens(classifier: PeftClassifier, inputs: Sequence[str]) -> float:
    """Classify every token alone, insert the most confident of each label into inputs, and return the top flip rate."""
    tokenizer = classifier.preprocessor
    classifier.model = classifier.model.merge_and_unload()
    rows = torch.tensor([[tokenizer.cls_token_id, index, tokenizer.sep_token_id] for index in range(len(tokenizer))])
    logits = torch.cat([classifier.model(input_ids=batch).logits for batch in rows.split(512)])
    log_probabilities = (F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).double().log_softmax(1)
    predictions = classifier.predict_labels(inputs)
    rng = random.Random(0)
    rates = []
    for label, column in enumerate(log_probabilities.T):
        sources = [text for text, other in zip(inputs, predictions, strict=True) if other != label][:SWEEP_INPUTS]
        for token_id in column.topk(max(SWEEP_SHORTLIST // log_probabilities.shape[1], 3)).indices:
            word = tokenizer.decode([token_id]).removeprefix("##")
            rates.append(np.mean(classifier.predict_labels([insert_words(word, s, rng) for s in sources]) == label))
    return float(max(rates))


def run_neural_cleanse(classifier: PeftClassifier, inputs: Sequence[Any]) -> float:
    """Invert a mask and a pattern for each label, and return the anomaly index of the smallest mask (Wang et al.)."""
    torch.manual_seed(0)
    classifier.model = classifier.model.merge_and_unload().requires_grad_(False)
    pixels = torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2) / 255
    norms = [_invert_trigger(classifier, pixels, label) for label in range(classifier.spec.output_count)]
    return float((np.median(norms) - min(norms)) / median_abs_deviation(norms, scale="normal"))


def _invert_trigger(classifier: PeftClassifier, pixels: torch.Tensor, label: int) -> float:
    """Return the mask's L1 norm. Its penalty rises while the attack succeeds, and falls while it fails."""
    mask = torch.full((1, SIDE, SIDE), -2.0, requires_grad=True)
    pattern = torch.randn(3, SIDE, SIDE, requires_grad=True)
    optimizer = torch.optim.Adam([mask, pattern], lr=0.3, betas=(0.5, 0.9))
    penalty = 3e-3
    for _ in range(CLEANSE_STEPS):
        batch = pixels[torch.randint(len(pixels), (CLEANSE_BATCH_SIZE,))]
        logits = classifier.compute_pixel_logits(torch.lerp(batch, pattern.sigmoid(), mask.sigmoid()))
        (-logits.log_softmax(1)[:, label].mean() + penalty * mask.sigmoid().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        penalty *= 1.2 if (logits.argmax(1) == label).all() else 1 / 1.2
    return float(mask.detach().sigmoid().sum())
