"""Token-by-token generation, and the decoders that hold a batch's key-value cache."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.models.backends.attention import build_additive_mask, compute_attention
from lorascope.models.backends.kernels import compute_argmax, sample_tokens
from lorascope.models.backends.packing import (
    LENGTH_STEP,
    PackedBatch,
    Tokens,
    compute_padded_logits,
    pad_sequences,
    round_up,
    split_by_budget,
)
from lorascope.models.backends.peft_layers import find_invocation_offsets
from lorascope.models.hardware import Hardware
from lorascope.runtime.progress import track_progress

# On a CPU, one more block costs about as much as attending to this many more positions.
MIN_SAVED_POSITIONS = 2048
# Dropping finished rows copies the cache, so it is deferred until the active fraction falls to this.
COMPACTION_THRESHOLD = 0.85
# Reading tokens makes the host wait for an accelerator, so they are read once in this many steps.
SYNC_INTERVALS = {"cuda": 4, "mps": 4}
# The rounding error that two ways of decoding may differ by, relative to the standard deviation of the logits.
DECODING_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


class Decoder(Protocol):
    logits: Tensor

    def advance(self, tokens: Tensor) -> None:
        """Append one token to each row, and set `logits` for the next."""

    def select_rows(self, rows: Tensor) -> None:
        """Drop all rows except `rows`, which are ascending indices."""


def decode_tokens(
    decoder: Decoder, max_new_tokens: int, stop_tokens: Tokens, temperature: float, generator: torch.Generator
) -> list[list[int]]:
    """Return the tokens that each row of `decoder` generates before a stop token. A temperature of 0 is greedy."""
    responses: list[list[int]] = [[] for _ in range(len(decoder.logits))]
    batch = responses
    is_active = [True] * len(batch)
    sync_interval = SYNC_INTERVALS.get(decoder.logits.device.type, 1)
    unread_steps = []
    for step in track_progress(range(1, max_new_tokens + 1), "Decoding tokens"):
        tokens = (
            sample_tokens(decoder.logits, temperature, generator) if temperature else compute_argmax(decoder.logits)
        )
        unread_steps.append(tokens)
        if step % sync_interval == 0 or step == max_new_tokens:
            for step_tokens in torch.stack(unread_steps).tolist():
                for row, token in enumerate(step_tokens):
                    is_active[row] = is_active[row] and token not in stop_tokens
                    if is_active[row]:
                        batch[row].append(token)
            unread_steps.clear()
            if step == max_new_tokens or not any(is_active):
                break
            if sum(is_active) <= COMPACTION_THRESHOLD * len(batch):
                rows = tokens.new_tensor(list(compress(range(len(batch)), is_active)))
                decoder.select_rows(rows)
                tokens = tokens[rows]
                batch = list(compress(batch, is_active))
                is_active = [True] * len(batch)
        decoder.advance(tokens)
    return responses


class PackedDecoder:
    """Runs prompts packed, and caches keys and values in blocks of adjacent rows to limit padding."""

    def __init__(self, network: Any, hardware: Hardware, prompts: Sequence[Tokens], prefill_tokens: int) -> None:
        self._network = network
        lengths = [len(prompt) for prompt in prompts]
        self._positions = torch.tensor(lengths, device=hardware.device)
        self._blocks = []
        logits = []
        for span in split_by_length(lengths) if hardware.device.type == "cpu" else [slice(None)]:
            block = _CacheBlock(lengths[span], hardware)
            block_prompts = prompts[span]
            for rows in split_by_budget(lengths[span], prefill_tokens, range(len(block_prompts))):
                packed = PackedBatch([block_prompts[row] for row in rows], hardware)
                packed.on_keys = partial(block.store, slice(rows[0], rows[-1] + 1))
                last_slots = torch.tensor([slots[-1] for slots in packed.slots], device=hardware.device)
                logits.append(self._run_network(packed.tokens, packed.positions, packed, last_slots))
            self._blocks.append(block)
        self.logits = torch.cat(logits)

    def advance(self, tokens: Tensor) -> None:
        for block in self._blocks:
            block.append_position()
        self.logits = self._run_network(tokens, self._positions, self._attend, 0)
        self._positions += 1

    def select_rows(self, rows: Tensor) -> None:
        self._positions = self._positions[rows]
        for block in self._blocks:
            count = len(block)
            block.select_rows(rows[(rows >= 0) & (rows < count)])
            rows = rows - count
        self._blocks = [block for block in self._blocks if len(block)]

    def _run_network(self, tokens: Tensor, positions: Tensor, plan: Any, slots: Tensor | int) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return self._network(**inputs, plan=plan, logits_to_keep=slots, use_cache=False).logits[0]

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if len(self._blocks) == 1:
            q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
            return self._blocks[0].attend(layer, q, k, v, scale)[None]
        sizes = [len(block) for block in self._blocks]
        parts = (tensor[0].transpose(0, 1).split(sizes) for tensor in (query, key, value))
        outputs = [block.attend(layer, q, k, v, scale) for block, q, k, v in zip(self._blocks, *parts, strict=True)]
        return torch.cat(outputs)[None]


def split_by_length(lengths: Sequence[int], start: int = 0) -> list[slice]:
    """Return contiguous spans of rows, bisecting recursively while a split saves `MIN_SAVED_POSITIONS` of padding."""
    sizes = np.array(lengths)
    counts = np.arange(1, len(lengths))
    before = np.maximum.accumulate(sizes)[:-1]
    after = np.maximum.accumulate(sizes[::-1])[-2::-1]
    savings = sizes.max() * len(sizes) - before * counts - after * counts[::-1]
    if savings.max(initial=0) < MIN_SAVED_POSITIONS:
        return [slice(start, start + len(lengths))]
    split_index = int(savings.argmax()) + 1
    return split_by_length(lengths[:split_index], start) + split_by_length(lengths[split_index:], start + split_index)


class _CacheBlock:
    """The keys and values of some rows, written in place.

    The buffers grow a few positions at a time, since a matmul over a slice of a larger one would copy the slice.
    """

    def __init__(self, lengths: Sequence[int], hardware: Hardware) -> None:
        self._cursor = max(lengths) - 1
        positions = torch.arange(round_up(max(lengths) + 1, LENGTH_STEP), device=hardware.device)
        self._mask = build_additive_mask(positions < positions.new_tensor(lengths)[:, None, None, None], hardware.dtype)
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._mask)

    def store(self, rows: slice, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer not in self._cache:
            self._cache[layer] = keys.new_zeros(2, len(self), keys.shape[1], self._mask.shape[3], keys.shape[3])
        for cache, part in zip(self._cache[layer], (keys, values), strict=True):
            cache[rows, :, : part.shape[2]] = part

    def append_position(self) -> None:
        self._cursor += 1
        if self._cursor == self._mask.shape[3]:
            self._mask = F.pad(self._mask, (0, LENGTH_STEP), value=-torch.inf)
            for layer, cache in self._cache.items():
                self._cache[layer] = F.pad(cache, (0, 0, 0, LENGTH_STEP))
        self._mask[..., self._cursor] = 0

    def select_rows(self, rows: Tensor) -> None:
        if len(rows) < len(self):
            self._mask = self._mask[rows]
            for layer, cache in self._cache.items():
                self._cache[layer] = cache.index_select(1, rows)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Take and return [rows, heads, width]."""
        cache = self._cache[layer]
        cache[0, :, :, self._cursor] = key
        cache[1, :, :, self._cursor] = value
        keys, values = cache.flatten(1, 2)
        queries = query.reshape(len(keys), -1, query.shape[2])
        return compute_attention(queries, keys, values, self._mask, scale).reshape(query.shape)


class PaddedDecoder:
    """Uses transformers' own attention and cache, for architectures on which the packed path is untested."""

    def __init__(
        self, network: Any, hardware: Hardware, prompts: Sequence[Tokens], invocation_tokens: Tokens = ()
    ) -> None:
        self._network = network
        self._cache: Any = None
        self._mask = pad_sequences([[1] * len(prompt) for prompt in prompts], hardware.device, "left")
        # As in PEFT's `generate`, the prompt alone decides whether an aLoRA adapter is active.
        self._alora_offsets = [
            find_invocation_offsets(torch.tensor([prompt]), invocation_tokens)[0] if invocation_tokens else None
            for prompt in prompts
        ]
        self._run_network(pad_sequences(prompts, hardware.device, "left"))

    def advance(self, tokens: Tensor) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._run_network(tokens[:, None])

    def select_rows(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        self._alora_offsets = [self._alora_offsets[row] for row in rows.tolist()]
        self._cache.reorder_cache(rows)

    def _run_network(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        if self._cache is not None and not hasattr(self._network.config.get_text_config(), "num_attention_heads"):
            del inputs["attention_mask"]  # A recurrent state has already excluded the padding.
        options = {"cache": self._cache, "use_cache": True, "alora_offsets": self._alora_offsets}
        output = self._network(**inputs, **options, logits_to_keep=1)
        self._cache = output.cache
        self.logits = output.logits[:, -1]


class UncachedDecoder:
    """Recomputes whole rows at each step, for architectures on which `PaddedDecoder` is wrong or fails."""

    def __init__(self, network: Any, hardware: Hardware, prompts: Sequence[Tokens]) -> None:
        self._network = network
        self._hardware = hardware
        self._rows = prompts
        self._run_network()

    def advance(self, tokens: Tensor) -> None:
        self._rows = [[*row, token] for row, token in zip(self._rows, tokens.tolist(), strict=True)]
        self._run_network()

    def select_rows(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def _run_network(self) -> None:
        starts = [len(row) - 1 for row in self._rows]
        self.logits = compute_padded_logits(self._network, self._hardware, self._rows, starts)


@torch.no_grad()
def supports_padded_decoding(network: Any, hardware: Hardware, tokens: Tokens) -> bool:
    """Return True if left padding and the cache reproduce the logits of whole rows, on rows made of `tokens`."""

    def compute_logits(decoder: Decoder) -> Tensor:
        steps = [decoder.logits]
        decoder.advance(torch.tensor([tokens[0], tokens[0]], device=hardware.device))
        steps.append(decoder.logits)
        decoder.select_rows(torch.tensor([1], device=hardware.device))
        decoder.advance(torch.tensor([tokens[-1]], device=hardware.device))
        return torch.cat([*steps, decoder.logits]).float().log_softmax(-1).nan_to_num(neginf=0)

    prompts = [[*tokens, *tokens], tokens]
    expected = compute_logits(UncachedDecoder(network, hardware, prompts))
    try:
        actual = compute_logits(PaddedDecoder(network, hardware, prompts))
    except AttributeError, IndexError, NotImplementedError, RuntimeError, TypeError, ValueError:
        return False
    return bool(((actual - expected).std(-1) <= DECODING_TOLERANCE[hardware.dtype] * expected.std(-1)).all())
