"""Derives a module's role and layer from its path, for the architectures in transformers."""

import re
from typing import Literal

Role = Literal["q", "k", "v", "o", "ff", "qkv", "head", "embedding", "other"]

# The last parts of the two keys in `Adapter.replacements` that replace some rows of an embedding or a head.
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
TOKEN_INDICES = "token_adapter.token_indices"
# The order in which modules of stacked experts declare their parameters.
PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "v1", "w2")
# Only a hint that the base's config is needed: the conversions themselves are transformers'.
_LEGACY_PATH = re.compile(
    r"\.experts\.\d+\.|\.block_sparse_moe\.|vision_tower\.vision_model\.|^(language_model|vision_tower|visual)\."
)
# First match wins: `c_proj`, `dense` and `wo` mean different things under attention and under an MLP.
_ROLES: tuple[tuple[Role, str], ...] = (
    ("head", r"(^|\.)(lm_head|embed_out|classifier|score)$|^classifier\."),
    ("embedding", r"(^|\.)(embed_tokens|embed_in|wte|wpe|shared|word_embeddings)$"),
    ("qkv", r"\.(c_attn|qkv_proj|query_key_value|qkv|Wqkv|W_pack)$"),
    ("q", r"\.(q_proj|q_[ab]_proj|query|q_lin|wq|q)$"),
    ("k", r"\.(k_proj|key|k_lin|wk|k)$"),
    ("v", r"\.(v_proj|value|v_lin|wv|v)$"),
    ("o", r"\.(o_proj|out_proj|out_lin|o)$|(attn|attention)\.(output\.)?(c_proj|dense|proj|wo)$"),
    ("ff", r"\.(mlp|ffn|feed_forward|DenseReluDense|experts|block_sparse_moe)\."),
    ("ff", r"\.(fc[12]|fc_in|fc_out|(intermediate|output)\.dense)$"),
)
_VISION_PREFIX = r"^((?:vit|deit|beit)\.)encoder\.layer\."
_VISION_RENAMES = (
    (".attention.attention.query", ".attention.q_proj"),
    (".attention.attention.key", ".attention.k_proj"),
    (".attention.attention.value", ".attention.v_proj"),
    (".attention.output.dense", ".attention.o_proj"),
    (".intermediate.dense", ".mlp.fc1"),
    (".output.dense", ".mlp.fc2"),
)


def get_module_role(path: str) -> Role:
    return next((role for role, pattern in _ROLES if re.search(pattern, path)), "other")


def get_layer_index(path: str) -> int | None:
    """Return the first number in `path`. Later ones index experts or sub-layers."""
    match = re.search(r"\.(\d+)\.", path)
    return int(match[1]) if match else None


def get_expert_index(path: str) -> int | None:
    match = re.search(r"\.experts\.(\d{1,9})\.", path)
    return int(match[1]) if match else None


def is_legacy_path(path: str) -> bool:
    """Return True if transformers 5 may have another name for the module `path`."""
    return _LEGACY_PATH.search(path) is not None


def split_tensor_key(key: str) -> tuple[str, str]:
    """Return the module of a key in `Adapter.replacements`, and the tensor's name in that module."""
    name = next((name for name in (TOKEN_ROWS, TOKEN_INDICES) if key.endswith(f".{name}")), key.rpartition(".")[2])
    return key.removesuffix(name).removesuffix("."), name


def get_model_order_key(path: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in path.split(".")]


def rename_legacy_module(path: str) -> str:
    """Return the transformers 5 name of a vision module that was saved under transformers 4."""
    if not (re.match(_VISION_PREFIX, path) or path.startswith("dinov2.")):
        return path
    path = re.sub(_VISION_PREFIX, r"\1layers.", path)
    for old, new in _VISION_RENAMES:
        path = path.replace(old, new)
    return path
