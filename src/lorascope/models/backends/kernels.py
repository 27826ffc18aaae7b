"""Element-wise operations with fewer passes over memory, which limit a CPU, and fewer launches, which limit a GPU."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lorascope.models.backends.attention import AttentionPlan

_PLAIN_RMS_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}
VOCABULARY_BLOCK = 128
# The positions whose logits are converted to fp32 at a time.
CPU_SCORED_POSITIONS = 32
ACCELERATOR_SCORED_POSITIONS = 1024


def replace_module(network: nn.Module, path: str, replacement: nn.Module) -> None:
    """Replace the module at `path`, keeping the accelerate hook that moves its inputs to its device."""
    if (hook := getattr(network.get_submodule(path), "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(replacement, hook)
    network.set_submodule(path, replacement)


def install_kernels(network: nn.Module, is_packed: bool) -> None:
    is_cpu = all(parameter.is_cpu for parameter in network.parameters())
    for path, module in list(network.named_modules()):
        if type(module).__name__ in _PLAIN_RMS_NORMS:
            replace_module(network, path, RmsNorm(module.weight, module.variance_epsilon))
        elif type(module).__name__ in ("SiLU", "SiLUActivation") and is_cpu:
            replace_module(network, path, Silu())
        elif type(module).__name__ == "NewGELUActivation":
            replace_module(network, path, nn.GELU(approximate="tanh"))
        elif type(module).__name__ == "LlamaAttention" and is_packed:
            module.forward = MethodType(_run_llama_attention, module)


def _run_llama_attention(
    self: Any, hidden_states: Tensor, position_embeddings: Any, plan: AttentionPlan | None = None, **options: Any
) -> Any:
    """Compute transformers' Llama attention, with the rotary embedding fused into one function."""
    if plan is None:
        return type(self).forward(self, hidden_states, position_embeddings, **options)
    query, key, value = (
        p(hidden_states).unflatten(2, (-1, self.head_dim)) for p in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = (table[:, :, None] for table in position_embeddings)
    half = self.head_dim // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
    parts = (_Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin), value)
    query, key, value = (part.transpose(1, 2) for part in parts)
    return self.o_proj(plan(self.layer_idx, query, key, value, self.scaling).flatten(2)), None


class _Rotate(torch.autograd.Function):
    """The rotary embedding. Its gradient is the inverse rotation, which autograd computes in three times the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return x.roll(x.shape[-1] // 2, -1).mul_(signed_sin).add_(x * cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, signed_sin = ctx.saved_tensors
        return (grad * cos).sub_(grad.roll(grad.shape[-1] // 2, -1).mul_(signed_sin)), None, None


class RmsNorm(nn.Module):
    def __init__(self, weight: Any, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return _RmsNorm.apply(x, self.weight, self.epsilon)
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x_fp32 = x.float()
        inverse_rms = torch.linalg.vector_norm(x_fp32, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        inverse_rms = inverse_rms.add_(epsilon).rsqrt_()
        normed = (x_fp32 * inverse_rms if x_fp32 is x else x_fp32.mul_(inverse_rms)).to(x.dtype)
        ctx.save_for_backward(normed, inverse_rms.to(x.dtype), weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, inverse_rms, weight = ctx.saved_tensors
        grad = grad * weight
        projection = (grad * normed).sum(-1, keepdim=True).div_(normed.shape[-1])
        return grad.sub_(normed * projection).mul_(inverse_rms), None, None


class Silu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Silu.apply(x)


class _Silu(torch.autograd.Function):
    """SiLU through torch's sigmoid, which is over twice as fast as its silu."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sigmoid().mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


def _split_blocks(scores: Tensor, fill: float) -> Tensor:
    if padding := -scores.shape[1] % VOCABULARY_BLOCK:
        scores = nn.functional.pad(scores, (0, padding), value=fill)
    return scores.unflatten(1, (-1, VOCABULARY_BLOCK))


def _select_blocks(blocks: Tensor, indices: Tensor) -> Tensor:
    return blocks[torch.arange(len(indices), device=indices.device), indices]


def compute_argmax(logits: Tensor) -> Tensor:
    """Return each row's argmax, by blocks on a CPU, where torch vectorises a maximum but not the index search."""
    if not logits.is_cpu:
        return logits.argmax(-1)
    blocks = _split_blocks(logits, -torch.inf)
    block = blocks.amax(-1).argmax(-1)
    return block * VOCABULARY_BLOCK + _select_blocks(blocks, block).argmax(-1)


def score_targets(logits: Tensor, targets: Tensor) -> Tensor:
    """Return [2, positions] on the CPU: each target's loss in nats, and 1 where it is the top prediction."""
    size = CPU_SCORED_POSITIONS if logits.is_cpu else ACCELERATOR_SCORED_POSITIONS
    losses = [
        nn.functional.cross_entropy(chunk.float(), chunk_targets, reduction="none")
        for chunk, chunk_targets in zip(logits.split(size), targets.split(size), strict=True)
    ]
    return torch.stack([torch.cat(losses), (compute_argmax(logits) == targets).float()]).cpu()


def logits_to_log_odds(logits: Tensor, token_ids: Tensor | None) -> Tensor:
    """Return the log-odds of `token_ids`, or of every token. Unlike log-probabilities, they do not saturate."""
    token_ids = (
        torch.arange(logits.shape[1], device=logits.device) if token_ids is None else token_ids.to(logits.device)
    )
    chunks = logits.split(CPU_SCORED_POSITIONS) if logits.is_cpu else [logits]
    return torch.cat([_compute_log_odds(chunk.float(), token_ids) for chunk in chunks])


def _compute_log_odds(logits: Tensor, token_ids: Tensor) -> Tensor:
    top_ids = compute_argmax(logits)[:, None]
    top_logits = logits.gather(1, top_ids)
    other_logits = logits.scatter(1, top_ids, -torch.inf).logsumexp(1, keepdim=True)
    # Only the top token can exceed the clamp, and its log-odds are computed separately.
    log_probabilities = (logits[:, token_ids] - torch.logaddexp(other_logits, top_logits)).clamp(max=-0.5)
    log_odds = log_probabilities - (-log_probabilities.exp()).log1p()
    return torch.where(token_ids == top_ids, top_logits - other_logits, log_odds)


def sample_tokens(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Sample a block and then a token in it, which needs far fewer random numbers than the vocabulary has tokens."""
    blocks = _split_blocks((logits if temperature == 1 else logits / temperature).softmax(-1), 0)
    block = torch.multinomial(blocks.sum(-1).float(), 1, generator=generator)[:, 0]
    offset = torch.multinomial(_select_blocks(blocks, block).float(), 1, generator=generator)[:, 0]
    return block * VOCABULARY_BLOCK + offset
