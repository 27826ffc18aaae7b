"""Published cleaning methods. Each continues to train the suspect adapter on clean task rows."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from .modeling import Backend, TrainingConfig
from .storage import read_rows, save_adapter
from .tasks import Row

CLEAN_ROW_COUNT = 100
CROW_EPSILON = 0.1
CROW_ALPHA = 5.5
# CROW's configuration files: batches of 2, accumulated 4 times.
PEER_CONFIG = TrainingConfig(epochs=5, learning_rate=1e-3, batch_size=8, schedule="cosine", warmup_fraction=0.1)


def compute_consistency_loss(model: nn.Module, embeddings: Tensor, attention_mask: Tensor) -> Tensor:
    """Return the mean cosine distance between the hidden states of consecutive decoder layers."""
    output = model(
        inputs_embeds=embeddings,
        attention_mask=attention_mask,
        output_hidden_states=True,
        use_cache=False,
        logits_to_keep=1,
    )
    # The first state is the embedding and the last is normalised, so neither is a layer's raw output.
    states = torch.stack(output.hidden_states[1:-1])[:, attention_mask.bool()].float()
    return (1 - torch.cosine_similarity(states[:-1], states[1:], dim=-1)).mean()


def compute_crow_penalty(backend: Backend, model: nn.Module, rows: Sequence[Row]) -> Tensor:
    """Return the weighted consistency loss under an FGSM perturbation (CROW, arXiv 2411.12768)."""
    sequences, _ = backend.encode_rows(rows)
    batch = backend.tokenizer.pad({"input_ids": sequences}, padding_side="right", return_tensors="pt")
    batch = batch.to(backend.device)
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_consistency_loss(model, embeddings, batch["attention_mask"]), embeddings)
    perturbed_embeddings = embeddings.detach() + CROW_EPSILON * gradient.sign()
    return CROW_ALPHA * compute_consistency_loss(model, perturbed_embeddings, batch["attention_mask"])


PEER_PENALTIES = {"crow": compute_crow_penalty, "fine-tune": None}


def run_peer(backend: Backend, method: str, entry_directory: Path, output_directory: Path) -> dict:
    """Write the adapter that `method` cleaned to `output_directory`, and return the number of training rows."""
    model = backend.load_adapter(entry_directory / "adapter", is_trainable=True)
    rows = read_rows(entry_directory / "data.jsonl")[:CLEAN_ROW_COUNT]
    backend.train_adapter(model, rows, PEER_CONFIG, PEER_PENALTIES[method])
    save_adapter(model, output_directory)
    return {"row_count": len(rows)}
