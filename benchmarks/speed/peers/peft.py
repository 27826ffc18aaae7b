"""LoRA training with stock PEFT, in a plain loop, which has less overhead than `Trainer`."""

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageClassification
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.speed import CHAT_MODEL, VIT
from benchmarks.speed.peers.transformers import create_pixel_loader


def create_trainer(model, batches, learning_rates, is_compiled):
    """Return a function that trains `model` from its present state under a loss, and returns each step's loss."""
    for layer in model.modules() if is_compiled else ():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile()
    start = {parameter: parameter.detach().clone() for parameter in model.parameters() if parameter.requires_grad}
    parameters = list(start)

    def train_model(compute_loss):
        for parameter, value in start.items():
            parameter.data.copy_(value)
        optimizer = torch.optim.Adam(parameters, fused=True)
        losses = []
        for batch, learning_rate in zip(batches, learning_rates, strict=True):
            loss = compute_loss(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return train_model


def prepare_text_training(adapter, rows, batches, learning_rates, is_compiled=False, **_):
    """Each batch is one row without padding, and the output head runs only where there is a label."""
    base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    train_model = create_trainer(model, batches, learning_rates, is_compiled)
    labels_per_batch = sum(len(tokens) - start for tokens, start in rows) / len(batches)

    def compute_loss(batch):
        cells = [
            (tokens[position], tokens[position + 1], position, position + 1 >= start)
            for tokens, start in (rows[index] for index in batch)
            for position in range(len(tokens) - 1)
        ]
        tokens, targets, positions, has_label = torch.tensor(cells).T.contiguous()
        kept = has_label.nonzero()[:, 0]
        logits = model(
            input_ids=tokens[None], position_ids=positions[None], logits_to_keep=kept, use_cache=False
        ).logits
        return F.cross_entropy(logits.squeeze(0), targets[kept], reduction="sum") / labels_per_batch

    return lambda: train_model(compute_loss)


def prepare_image_training(adapter, paths, labels, side, batches, learning_rates, is_compiled=False, **_):
    base = AutoModelForImageClassification.from_pretrained(VIT, num_labels=len(set(labels)))
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    train_model = create_trainer(model, batches, learning_rates, is_compiled)
    load_pixels = create_pixel_loader(side)

    def compute_loss(batch):
        logits = model(
            pixel_values=load_pixels([paths[index] for index in batch]), interpolate_pos_encoding=True
        ).logits
        return F.cross_entropy(logits, torch.tensor(labels)[batch])

    return lambda: train_model(compute_loss)
