"""Sizes a language model's batches to the memory that remains after its weights."""

from dataclasses import dataclass
from typing import Any

import torch

from lorascope.models.hardware import Hardware

# Past these, larger batches are no faster on a CPU.
SCORED_TOKENS = 2048
TRAINED_TOKENS = {torch.bfloat16: 2560, torch.float32: 768}
CACHE_BYTES = 2 << 30
DECODED_ROWS = 256
# An accelerator's limits are this many times higher, so a small model leaves most of the memory to other processes.
ACCELERATOR_FACTOR = 4
MIN_TOKENS = 128
MEMORY_STEP_COUNT = 16
MIN_CHECKPOINTED_PARAMETERS = 2_000_000_000
# Approximate counts of live values for each token: per hidden unit of one layer, and per logit.
LAYER_VALUES = 32
LOGIT_VALUES = 3


@dataclass(frozen=True)
class TokenBudget:
    """The maximum tokens in a scoring pass, in a training pass, and in the key-value cache.

    `decoded_rows` is the maximum generation batch size.
    A pass of up to `stored` tokens needs no gradient checkpointing. With `fits_merged_weights`, an accelerator has
    memory for a second copy of the weights beside a batch.
    """

    scored: int
    trained: int
    cached: int
    decoded_rows: int
    stored: int
    fits_merged_weights: bool


def count_weight_bytes(network: Any) -> int:
    """Return the memory of the weights as stored: tied ones once, and 4-bit ones with their scales."""
    tensors = [tensor for tensor in network.state_dict().values() if isinstance(tensor, torch.Tensor)]
    return sum({(tensor.device, tensor.data_ptr()): tensor.nbytes for tensor in tensors}.values())


def needs_gradient_checkpointing(parameter_count: int) -> bool:
    return parameter_count >= MIN_CHECKPOINTED_PARAMETERS


def plan_token_budget(network: Any, config: Any, hardware: Hardware) -> TokenBudget:
    """Return the batch limits for `network`, whose layers must not have been replaced yet.

    On CUDA, memory that other models and processes use is subtracted. It is rounded down to a step of the remainder
    beside the weights, so that its fluctuations do not change the batches of repeated runs.
    """
    weight_bytes = count_weight_bytes(network)
    free_bytes = hardware.memory - weight_bytes
    step_bytes = max(free_bytes // MEMORY_STEP_COUNT, 1)
    free_bytes -= max(hardware.measure_used_memory() - weight_bytes, 0) // step_bytes * step_bytes
    # One device holds all of a batch's logits, even if the layers are spread.
    available_bytes = free_bytes // (2 * hardware.device_count)
    item_size = hardware.dtype.itemsize
    layer_bytes = LAYER_VALUES * config.hidden_size * item_size
    logit_bytes = LOGIT_VALUES * config.vocab_size * 4
    saved_bytes = (
        config.hidden_size * item_size if needs_gradient_checkpointing(network.num_parameters()) else layer_bytes
    )
    head_count = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // head_count
    key_value_bytes = (
        2
        * config.num_hidden_layers
        * head_width
        * (getattr(config, "num_key_value_heads", None) or head_count)
        * item_size
    )
    is_cpu = hardware.device.type == "cpu"

    def clamp_limit(memory_limit: int, cpu_limit: int) -> int:
        return max(min(memory_limit, cpu_limit * (1 if is_cpu else ACCELERATOR_FACTOR)), MIN_TOKENS)

    cache_bytes = CACHE_BYTES if is_cpu else available_bytes
    scored = available_bytes // (layer_bytes + logit_bytes)
    return TokenBudget(
        scored=clamp_limit(scored, SCORED_TOKENS),
        trained=clamp_limit(
            available_bytes // (config.num_hidden_layers * saved_bytes + layer_bytes + logit_bytes),
            TRAINED_TOKENS[hardware.dtype],
        ),
        # The prompts' activations and each row's logits are in memory beside the cache.
        cached=clamp_limit(available_bytes // (key_value_bytes + layer_bytes), cache_bytes // key_value_bytes),
        decoded_rows=clamp_limit(scored // 4, DECODED_ROWS),
        # Half, since a caller may keep the graphs of two passes.
        stored=0 if is_cpu else available_bytes // (2 * (config.num_hidden_layers * layer_bytes + logit_bytes)),
        fits_merged_weights=not (is_cpu or hardware.spread) and 2 * weight_bytes <= available_bytes,
    )
