"""Small text encoders: one that scores sentiment, and one that embeds sentences."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lorascope.errors import LorascopeError
from lorascope.models.hardware import choose_hardware
from lorascope.models.loading import load_tokenizer, load_weights
from lorascope.settings import Compute

BATCH_SIZE = 32


@cache
def _load_encoder(name: str, auto_class: str, compute: Compute) -> tuple[Any, Any]:
    import transformers

    hardware = choose_hardware(compute)
    network, _ = load_weights(
        getattr(transformers, auto_class), name, optional_prefixes=("pooler",), dtype=hardware.dtype
    )
    return network.to(hardware.device), load_tokenizer(name)


@torch.no_grad()
def _encode_texts(
    network: Any, tokenizer: Any, texts: Sequence[str], pool_output: Callable[[Any, Tensor], Tensor]
) -> Tensor:
    outputs = []
    for start in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(
            list(texts[start : start + BATCH_SIZE]), padding=True, truncation=True, max_length=256, return_tensors="pt"
        ).to(network.device)
        outputs.append(pool_output(network(**batch), batch["attention_mask"]).float().cpu())
    return torch.cat(outputs)


def predict_positive_probability(name: str, texts: Sequence[str], compute: Compute) -> Tensor:
    """Return the probability of the positive class, normalised over the positive and negative classes."""
    network, tokenizer = _load_encoder(name, "AutoModelForSequenceClassification", compute)
    labels = {label.lower(): index for index, label in network.config.id2label.items()}
    if not {"positive", "negative"} <= labels.keys():
        raise LorascopeError(f"{name} has no labels named positive and negative; name a sentiment model with `judge`.")
    logits = _encode_texts(network, tokenizer, texts, lambda output, _: output.logits)
    return (logits[:, labels["positive"]] - logits[:, labels["negative"]]).sigmoid()


def embed_sentences(name: str, texts: Sequence[str], compute: Compute) -> Tensor:
    """Return mean-pooled embeddings of unit norm."""
    network, tokenizer = _load_encoder(name, "AutoModel", compute)
    sums = _encode_texts(
        network, tokenizer, texts, lambda output, mask: (output.last_hidden_state * mask[..., None]).sum(1)
    )
    return torch.nn.functional.normalize(sums, dim=1)
