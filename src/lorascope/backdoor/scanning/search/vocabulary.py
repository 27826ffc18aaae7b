"""The inputs that a base's adapted modules receive for each token, and their statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters import Adapter, Update, get_layer_index
from lorascope.adapters.names import get_expert_index
from lorascope.backdoor.scanning.search.scoring import TOPIC_PREFIX, encode_around_slot
from lorascope.models.backends.packing import Tokens
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.models.templates import PROMPT_PLACEHOLDER
from lorascope.runtime.files import get_cache_directory, hash_values
from lorascope.runtime.output import write_file
from lorascope.runtime.progress import track_progress

MIN_LAYERS = 2
# Whitening takes time and memory quadratic in the width, which rules out the widest inputs of large models.
MAX_WIDTH = 8192
RIDGE = 0.5
MAX_CACHED_BYTES = 256 << 20

# The paths of the modules that share one input.
type Group = tuple[str, ...]


class _InputsCaptured(Exception):
    """Ends a forward pass early."""


def load_statistic(base: LanguageModel, key: object, compute_tensor: Callable[[], Tensor]) -> Tensor:
    """Return the tensor that is cached for `base` under `key`, or compute it. An accelerator needs no cache."""
    if base.device.type != "cpu":
        return compute_tensor()
    path = get_cache_directory() / "vocabulary" / hash_values(base.identity, encode_context(base, "{}"), key)
    with suppress(OSError, safetensors.SafetensorError):
        return safetensors.torch.load_file(path)["tensor"]
    tensor = compute_tensor().contiguous()
    if tensor.nbytes <= MAX_CACHED_BYTES:
        with suppress(OSError):  # A full disk only makes the next scan slower.
            path.parent.mkdir(exist_ok=True)
            write_file(path, safetensors.torch.save({"tensor": tensor}))
    return tensor


def select_updates(adapter: Adapter, base: LanguageModel, max_layers: int) -> dict[str, Update]:
    """Return the matrix updates that read one vector for each prompt token, by the module that receives the vector.

    They are those of the first two thirds of the adapted layers, and of at most `max_layers`.
    """
    width = base.embedding.weight.shape[1]
    updates = {}
    for key, update in adapter.updates.items():
        path = key.rpartition(".")[0] if update.parameter else key
        is_per_token = not (update.kernel_size or update.embedding) and get_expert_index(path) is None
        if not is_per_token or get_layer_index(path) is None or update.shape[1] > MAX_WIDTH:
            continue
        if not base.reads_prompt(path):
            continue
        if not update.parameter:
            updates[path] = update
        elif update.shape[1] == width and key.endswith(("up_proj", "weight")):
            updates[path] = _pool_experts(update)
    layers = sorted({get_layer_index(path) or 0 for path in updates})
    selected = layers[: max(min(max_layers, 2 * len(layers) // 3), MIN_LAYERS)]
    return {path: update for path, update in updates.items() if get_layer_index(path) in selected}


def _pool_experts(update: Update) -> Update:
    """Return one update with the input directions that all experts together amplify most. Its `b` is diagonal."""
    if not update.expert_count:
        return update
    weighted = torch.linalg.qr(update.b.float()).R @ update.a.float()
    _, values, directions = torch.linalg.svd(weighted.flatten(0, 1), full_matrices=False)
    return Update(directions[: update.rank], values[: update.rank].diag(), update.scale, parameter=True)


def encode_context(base: LanguageModel, template: str) -> list[int]:
    """Return the tokens before the `{}` of a prompt `template`.

    They include the chat template's, as in training, unless each sequence would have to compute those again.
    """
    prefix, _ = encode_around_slot(base, template.format(PROMPT_PLACEHOLDER))
    return prefix if base.is_packed and prefix else base.tokenize(["About"], special=True)[0]


def capture_inputs(
    base: LanguageModel, paths: Sequence[str], prompts: Sequence[Tokens], start: int
) -> dict[Group, Tensor]:
    """Return the inputs of the modules at `paths`, grouped by shared input, for each prompt's tokens from `start`."""
    if not paths:
        return {}
    captured: dict[str, Tensor] = {}
    plans = []

    def record_input(path: str, _: object, inputs: tuple[Tensor]) -> None:
        captured[path] = inputs[0]
        if len(captured) == len(paths):
            raise _InputsCaptured

    with torch.no_grad(), ExitStack() as hooks, suppress(_InputsCaptured):
        base.pack_weights(merge=False)
        hooks.enter_context(
            base.network.register_forward_pre_hook(lambda *call: plans.append(call[2].get("plan")), with_kwargs=True)
        )
        for path in paths:
            layer = base.network.get_submodule(path)
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, path)))
        base.compute_response_logits([TokenSequence([*prompt, 0], len(prompt)) for prompt in prompts])
    groups = {}
    for inputs in {id(inputs): inputs for inputs in captured.values()}.values():
        flattened = inputs.flatten(0, -2)
        if base.is_packed:
            slots = plans[0].slots
        else:
            stride = len(flattened) // len(prompts)
            slots = [range(row * stride, row * stride + len(prompt)) for row, prompt in enumerate(prompts)]
        indices = torch.tensor([slot for row in slots for slot in row[start:]], device=inputs.device)
        groups[tuple(path for path in captured if captured[path] is inputs)] = flattened[indices]
    return groups


def capture_token_inputs(
    base: LanguageModel, paths: Sequence[str], tokens: Tensor, prefix: Tokens = (), suffix: Tokens = ()
) -> Iterator[dict[Group, Tensor]]:
    """Yield, for each chunk of `tokens`, the inputs at the last token of `prefix`, each token and `suffix`."""
    context = [*encode_context(base, TOPIC_PREFIX + " {}"), *prefix]
    chunks = tokens.split(base.token_budget.scored // (2 + 2 * len(suffix))) if paths else ()
    for chunk in track_progress(chunks, "Scoring tokens"):
        prompts = [[*context, token, *suffix] for token in chunk.tolist()]
        yield capture_inputs(base, paths, prompts, len(context) + len(suffix))


def fit_whitening(inputs: Tensor) -> Tensor:
    """Return the whitening matrix of the centred `inputs`. Without it, their dominant directions would always win."""
    unit = F.normalize(inputs.float() - inputs.float().mean(0), dim=1)
    eye = torch.eye(unit.shape[1], device=unit.device)
    root = torch.linalg.cholesky(unit.T @ unit / len(unit) + RIDGE * eye / len(eye))
    return torch.linalg.solve_triangular(root, eye, upper=False).T
