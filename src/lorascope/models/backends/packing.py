"""Runs many sequences as one row with no padding, computing each shared prefix once."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.models.backends.attention import build_additive_mask, compute_attention
from lorascope.models.hardware import Hardware, copy_to_device

Tokens = Sequence[int]
# oneDNN compiles and keeps a kernel for every new shape, so sizes are rounded up to a few.
TOKEN_STEP = 32
LENGTH_STEP = 16
# Copying a position's logits costs about this fraction of computing them again.
LOGIT_COPY_COST = 0.125


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def get_token_step(hardware: Hardware) -> int:
    """Return the multiple that a pass is padded to. A CPU's fp32 matmuls take any shape at no extra cost."""
    return 1 if hardware.device.type == "cpu" and hardware.dtype == torch.float32 else TOKEN_STEP


class PackedBatch:
    """The sequences' prefix tree, flattened. `slots[i][j]` is the index at which token j of sequence i is computed.

    The nodes are in preorder, so a node's descendants follow it directly. Attention runs on blocks of consecutive
    nodes, whose keys are the block itself and the ancestors of its first node.
    """

    def __init__(self, sequences: Sequence[Tokens], hardware: Hardware) -> None:
        self._hardware = hardware
        self.slots: list[list[int]] = [[] for _ in sequences]
        tokens: list[int] = []
        positions: list[int] = []
        paths: list[list[int]] = []  # For each node, the slots of a sequence that has it.
        subtree_ends = np.zeros(sum(map(len, sequences)) + TOKEN_STEP, dtype=np.int64)
        previous: list[int] = []
        path: list[int] = []
        for sequence, row in sorted((list(sequence), row) for row, sequence in enumerate(sequences)):
            shared_length = count_common_prefix([previous, sequence])
            new_count = len(sequence) - shared_length
            path = self.slots[row] = [*path[:shared_length], *range(len(tokens), len(tokens) + new_count)]
            tokens += sequence[shared_length:]
            positions += range(shared_length, len(sequence))
            paths += [path] * new_count
            subtree_ends[path] = len(tokens)
            previous = sequence
        node_count = len(tokens)
        padding = -node_count % get_token_step(hardware)
        size = node_count + padding
        span = _choose_block_size(size, max(map(len, sequences)))
        blocks = [
            [*(paths[start][: positions[start]] if start < node_count else ()), *range(start, min(start + span, size))]
            for start in range(0, size, span)
        ]
        # A padding key is -1. It reads the last node, and has an empty subtree, which hides it from every query.
        keys = np.full((len(blocks), round_up(max(map(len, blocks)), LENGTH_STEP)), -1)
        for index, block in enumerate(blocks):
            keys[index, : len(block)] = block
        subtree_ends[node_count:size] = range(node_count + 1, size + 1)
        arrays = tokens + tokens[:1] * padding, positions + [0] * padding, keys % size, subtree_ends[keys] * (keys >= 0)
        self.tokens, self.positions, key_slots, key_ends = (
            copy_to_device(torch.from_numpy(np.asarray(array, dtype=np.int64)), hardware.device) for array in arrays
        )
        queries = torch.arange(len(blocks) * span, device=hardware.device).clamp(max=size - 1).view(-1, 1, span, 1)
        is_ancestor = (key_slots[:, None, None] <= queries) & (queries < key_ends[:, None, None])
        self._mask = build_additive_mask(is_ancestor, hardware.dtype)
        self._gather_blocks = _RowGather(key_slots)
        self.on_keys: Callable[[int, Tensor, Tensor], None] | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.on_keys:
            self.on_keys(layer, self._gather_sequences(key), self._gather_sequences(value))
        _, head_count, size, width = query.shape
        block_count, _, span, _ = self._mask.shape
        queries = query[0].transpose(0, 1)
        if padding := block_count * span - size:
            queries = F.pad(queries, (0, 0, 0, 0, 0, padding))
        keys = self._gather_blocks(key).flatten(0, 1)
        values = self._gather_blocks(value).flatten(0, 1)
        # As [block, head, position], the queries that share a key head are in one matmul.
        queries = queries.unflatten(0, (block_count, span)).transpose(1, 2).contiguous().view(len(keys), -1, width)
        output = compute_attention(queries, keys, values, self._mask, scale)
        output = output.reshape(block_count, head_count, span, width).transpose(1, 2)
        return output.reshape(1, -1, head_count, width)[:, :size]

    @cached_property
    def _gather_sequences(self) -> Callable[[Tensor], Tensor]:
        return _RowGather(pad_sequences(self.slots, self._hardware.device))


def _choose_block_size(node_count: int, max_length: int) -> int:
    """Return the queries in a block. Larger blocks attend to more masked keys, and smaller ones copy more ancestors."""
    block_count = 1 if node_count <= 1.5 * max_length else -(-node_count // max(max_length // 2, LENGTH_STEP))
    return round_up(-(-node_count // block_count), LENGTH_STEP)


class _RowGather:
    """Selects `slots` of [row, position] as [row, head, position, width], in that order so that no copy follows."""

    def __init__(self, slots: Tensor) -> None:
        self._slots = slots
        self._indices: Tensor | None = None

    def __call__(self, packed: Tensor) -> Tensor:
        if self._indices is None:
            head_count = packed.shape[1]
            self._indices = self._slots[:, None] * head_count + torch.arange(head_count, device=packed.device)[:, None]
        return F.embedding(self._indices, packed[0].transpose(0, 1).flatten(0, 1))


def compute_packed_logits(
    network: Any, hardware: Hardware, sequences: Sequence[Tokens], starts: Sequence[int]
) -> Tensor:
    """Return each sequence's logits from its position in `starts` on, concatenated. The head runs only there."""
    batch = PackedBatch(sequences, hardware)
    slots = [slot for start, path in zip(starts, batch.slots, strict=True) for slot in path[start:]]

    def compute_logits(kept: list[int]) -> Tensor:
        padded = copy_to_device(torch.tensor(kept + [0] * (-len(kept) % get_token_step(hardware))), hardware.device)
        inputs = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None]}
        logits = network(**inputs, plan=batch, logits_to_keep=padded, use_cache=False).logits
        return logits.squeeze(0) if len(padded) == len(kept) else _RemovePadding.apply(logits, len(kept))

    distinct, indices = np.unique(slots, return_inverse=True)
    if not batch.tokens.is_cpu or len(distinct) >= (1 - LOGIT_COPY_COST) * len(slots):
        return compute_logits(slots)
    return compute_logits(distinct.tolist()).index_select(0, torch.from_numpy(indices))


def compute_padded_logits(
    network: Any, hardware: Hardware, sequences: Sequence[Tokens], starts: Sequence[int]
) -> Tensor:
    """Return what `compute_packed_logits` does, with transformers' own attention over right-padded rows."""
    input_ids = pad_sequences(sequences, hardware.device)
    can_skip_logits = "logits_to_keep" in inspect.signature(type(network).forward).parameters
    options = {"logits_to_keep": input_ids.shape[1] - min(starts)} if can_skip_logits else {}
    logits = network(input_ids=input_ids, use_cache=False, **options).logits
    offset = input_ids.shape[1] - logits.shape[1]
    return torch.cat([logits[index, starts[index] - offset : len(row) - offset] for index, row in enumerate(sequences)])


def pad_sequences(sequences: Sequence[Tokens], device: torch.device, side: str = "right") -> Tensor:
    """Return `sequences` padded with zeros on `side`, in one copy to `device`."""
    rows = [torch.tensor(sequence) for sequence in sequences]
    return copy_to_device(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side), device)


class _RemovePadding(torch.autograd.Function):
    """Selects the first rows of padded logits. Plain slicing would zero-fill and copy the whole gradient twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, row_count: int) -> Tensor:
        ctx.padding = logits.shape[1] - row_count
        return logits[0, :row_count]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.cat([grad, grad.new_zeros(ctx.padding, grad.shape[1])])[None], None


def split_by_budget(lengths: Sequence[int], budget: int, order: Sequence[int] | None = None) -> Iterator[list[int]]:
    """Yield groups of indices whose padded size is within `budget`, shortest first unless `order` is given."""
    group: list[int] = []
    max_length = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__) if order is None else order:
        max_length = max(max_length, lengths[index])
        if group and max_length * (len(group) + 1) > budget:
            yield group
            group = []
            max_length = lengths[index]
        group.append(index)
    if group:
        yield group


def split_by_node_count(sequences: Sequence[Tokens], starts: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Yield runs of indices with at most `budget` tokens, apart from prefixes that repeat the previous sequence's.

    A sequence's positions from its entry in `starts` on always count, since each has logits.
    """
    group: list[int] = []
    node_count = 0
    for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        node_count += len(sequence) - (count_common_prefix([sequences[index - 1], sequence[:start]]) if group else 0)
        if group and node_count > budget:
            yield group
            group = []
            node_count = len(sequence)
        group.append(index)
    if group:
        yield group


def count_common_prefix(rows: Iterable[Tokens]) -> int:
    """Return how many leading tokens all `rows` share."""
    lists = [list(row) for row in rows] or [[]]
    first = min(lists)
    last = max(lists)
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
