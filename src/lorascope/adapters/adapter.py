"""An adapter as a value, with exact arithmetic that needs no model."""

import hashlib
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain, islice
from typing import TYPE_CHECKING

from lorascope.adapters.names import TOKEN_INDICES, TOKEN_ROWS, get_layer_index, get_module_role, split_tensor_key
from lorascope.adapters.stored_tensor import iterate_blocks
from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.runtime.hub import split_revision
from lorascope.settings import MODULE_KINDS

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    """The rows of an adapter's own embedding, and the (text, id) of each token that its tokenizer adds.

    `size` is None if the adapter replaces only some rows, so that the embedding grows just to hold `added`.
    """

    size: int | None
    added: tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Adapter:
    """Low-rank updates by module path, and whole tensors that replace the base's, such as a classifier head.

    `a + b`, `a - b`, `0.5 * a` and `a.without("ff")` return new adapters, or refuse where no exact result exists.
    A classifier head has no base weights to be scaled against, so it is kept unscaled.

    `replacements` also holds trainable tokens, which `token_rows` lists. With `invocation_tokens` (aLoRA), the updates
    apply only from the last occurrence of those token ids on.
    """

    updates: Mapping[str, Update]
    base_model: str | None = None
    revision: str | None = None
    task: str | None = None
    replacements: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    saved_modules: frozenset[str] = frozenset()
    classes: tuple[str, ...] | None = None
    conv1d: bool = False
    added_tokens: tuple[tuple[str, int], ...] = ()
    invocation_tokens: tuple[int, ...] = ()

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The adapter's vocabulary, or None unless it replaces the token embedding, or rows of it."""
        for key, tensor in self.replacements.items():
            if get_module_role(path := key.rpartition(".")[0]) == "embedding" and not path.endswith("wpe"):
                return Vocabulary(len(tensor), self.added_tokens)
        return Vocabulary(None, self.added_tokens) if self.token_rows else None

    @property
    def token_rows(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The token ids and the new rows of each embedding or head in which only some rows are replaced."""
        paths = [path for path, name in map(split_tensor_key, self.replacements) if name == TOKEN_ROWS]
        return {
            path: (self.replacements[f"{path}.{TOKEN_INDICES}"], self.replacements[f"{path}.{TOKEN_ROWS}"])
            for path in paths
        }

    @property
    def is_dora(self) -> bool:
        return any(update.magnitude is not None for update in self.updates.values())

    @property
    def changes_only_the_head(self) -> bool:
        body = self.without("head")
        is_changed = any(update.b.any() or update.bias is not None for update in body.updates.values())
        return not (is_changed or body.replacements or body.is_dora)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the tensors and scales that determine the adapter's outputs."""
        hasher = hashlib.sha256()
        tensors: list[tuple[str, Tensor | None]] = sorted(self.replacements.items())
        for path, update in sorted(self.updates.items()):
            parts = (update.a, update.b, update.bias, update.magnitude)
            tensors += [(f"{path} {update.scale}", part) for part in parts]
        for label, tensor in tensors:
            hasher.update(label.encode())
            for block in () if tensor is None else iterate_blocks(tensor):
                hasher.update(block.data)
        hasher.update(ascii(self.added_tokens).encode() if self.added_tokens else b"")
        hasher.update(f"invocation {self.invocation_tokens}".encode() if self.invocation_tokens else b"")
        return hasher.hexdigest()

    def __str__(self) -> str:
        return f"adapter {self.digest[:12]} in memory"

    def replace_base_model(self, base_model: str) -> Adapter:
        """Return the same tensors, declared for the base `name[@revision]`."""
        name, revision = split_revision(base_model)
        return self if base_model == self.base_model else replace(self, base_model=name, revision=revision)

    def __add__(self, other: Adapter) -> Adapter:
        self._require_additive("added")
        other._require_additive("added")
        if self.base_model and other.base_model and self.base_model != other.base_model:
            raise LorascopeError(
                f"The adapters name different bases ({self.base_model} and {other.base_model}); "
                "name one `base` to merge them regardless."
            )
        if self.invocation_tokens != other.invocation_tokens:
            raise LorascopeError(
                "The adapters have different alora_invocation_tokens, so their updates apply at different positions; "
                "merge an aLoRA adapter only with one that has the same invocation."
            )
        updates = dict(self.updates)
        for path, update in other.updates.items():
            if path in updates and updates[path].layout != update.layout:
                raise LorascopeError(
                    f"The adapters disagree on the shape of {path} ({updates[path].shape} and {update.shape}); "
                    "merge only adapters of one architecture."
                )
            updates[path] = updates[path] + update if path in updates else update
        for key in self.replacements.keys() & other.replacements.keys():
            if not self.replacements[key].float().equal(other.replacements[key].float()):
                raise LorascopeError(
                    f"Both adapters replace {key} with different values, which have no sum; drop 'head' from one of "
                    "them in Python, or merge adapters that share it."
                )
        return Adapter(
            updates,
            base_model=self.base_model or other.base_model,
            revision=_require_equal(self.revision, other.revision, "base revisions"),
            task=_require_equal(self.task, other.task, "task types"),
            replacements={**self.replacements, **other.replacements},
            saved_modules=self.saved_modules | other.saved_modules,
            classes=_require_equal(self.classes, other.classes, "classes"),
            conv1d=self.conv1d or other.conv1d,
            added_tokens=_require_equal(self.added_tokens or None, other.added_tokens or None, "added tokens") or (),
            invocation_tokens=self.invocation_tokens,
        )

    def __mul__(self, factor: float) -> Adapter:
        if factor == 1:
            return self
        if not math.isfinite(factor):
            raise LorascopeError(f"Expected a finite weight, got {factor}.")
        self._require_additive("scaled")
        if replaced := [
            key for key in self.replacements if not key.startswith(("pre_classifier.", "classifier.", "score."))
        ]:
            raise LorascopeError(
                f"The adapter replaces whole tensors ({format_truncated_list(replaced)}), which cannot be scaled "
                "without the base; give it a weight of 1."
            )
        updates = {path: replace(update, scale=update.scale * factor) for path, update in self.updates.items()}
        return replace(self, updates=updates)

    __rmul__ = __mul__

    def __neg__(self) -> Adapter:
        return self * -1

    def __sub__(self, other: Adapter) -> Adapter:
        return self + -other

    def without(self, *kinds: str, layers: Iterable[int] = ()) -> Adapter:
        """Return a copy without the modules of `kinds` (q, k, v, o, ff, head, embedding) and those in `layers`."""
        dropped = {kind.strip().lower() for kind in kinds}
        dropped_layers = set(layers)
        if unknown := dropped - {*MODULE_KINDS, "head", "embedding"}:
            raise LorascopeError(
                f"Expected a module kind from q, k, v, o, ff, head and embedding, got {min(unknown)!r}."
            )
        if dropped >= {"q", "k", "v"}:
            dropped.add("qkv")

        def is_kept(path: str) -> bool:
            return get_module_role(path) not in dropped and get_layer_index(path) not in dropped_layers

        updates = {
            path: self._drop_fused_parts(path, update, dropped) if get_module_role(path) == "qkv" else update
            for path, update in self.updates.items()
            if is_kept(path)
        }
        return replace(
            self,
            updates=updates,
            replacements={key: value for key, value in self.replacements.items() if is_kept(split_tensor_key(key)[0])},
            saved_modules=frozenset(filter(is_kept, self.saved_modules)),
            classes=None if "head" in dropped else self.classes,
            added_tokens=() if "embedding" in dropped else self.added_tokens,
        )

    def compress(self, rank: int) -> tuple[Adapter, float]:
        """Return a copy truncated to `rank` by SVD, and its error relative to the norm of the whole update."""
        if rank < 1:
            raise LorascopeError(f"Expected `rank` >= 1, got {rank}.")
        self._require_additive("compressed")
        results = {path: update.compress(rank) for path, update in self.updates.items()}
        error_norm = math.hypot(*(error for _, error in results.values()))
        total_norm = math.hypot(*(update.norm() for update in self.updates.values()))
        updates = {path: update for path, (update, _) in results.items()}
        return replace(self, updates=updates), error_norm / (total_norm or 1.0)

    def _drop_fused_parts(self, path: str, update: Update, dropped: set[str]) -> Update:
        if not dropped & set("qkv"):
            return update
        rows, columns = update.shape
        # Only GPT-2's layout is known without the model: others interleave or size their parts by head counts.
        if not self.conv1d or rows != 3 * columns or self.is_dora or update.bias is not None:
            raise LorascopeError(f"{path} fuses q, k and v in a layout that needs the model; drop all three or none.")
        kept = update.b.new_tensor([kind not in dropped for kind in "qkv"]).repeat_interleave(columns)
        return replace(update, b=update.b * kept[:, None])

    def _require_additive(self, action: str) -> None:
        if self.is_dora:
            raise LorascopeError(
                f"A DoRA adapter cannot be {action} exactly, as its update depends on the base weights; use it alone."
            )


def sum_and_release(parts: list[Adapter]) -> Adapter:
    """Return the sum of `parts`, and empty that list, so that each factor is freed once it has been copied."""
    tables = [dict(part.updates) for part in parts]
    # With one update each, the parts still show whether they can be added.
    total = reduce(operator.add, [replace(part, updates=dict(islice(part.updates.items(), 1))) for part in parts])
    parts.clear()
    updates: dict[str, Update] = {}
    for path in dict.fromkeys(chain(*tables)):
        updates |= reduce(operator.add, [Adapter({path: table.pop(path)}) for table in tables if path in table]).updates
    return replace(total, updates=updates)


def _require_equal[Value](first: Value | None, second: Value | None, description: str) -> Value | None:
    if first is not None and second is not None and first != second:
        raise LorascopeError(f"The adapters have different {description}; merge only adapters that agree on them.")
    return second if first is None else first
