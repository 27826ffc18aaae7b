"""How llama.cpp names and orders the weights of each architecture, relative to transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lorascope.adapters.update import Update
from lorascope.errors import LorascopeError

EMBEDDING = "token_embd"
HEAD = "output"
_LAYER_INDEX = re.compile(r"(?<=\.)(0|[1-9][0-9]{0,5})(?=\.)")
_OUTER_MODULES = {EMBEDDING: "model.embed_tokens", HEAD: "lm_head"}
_ATTENTION_MODULES = _OUTER_MODULES | {
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
}
_LLAMA_MODULES = _ATTENTION_MODULES | {
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
_MULTIMODAL_MODULES = {name: path.replace("model.", "model.language_model.") for name, path in _LLAMA_MODULES.items()}
_PHI3_MODULES = _OUTER_MODULES | {
    "blk.{}.attn_qkv": "model.layers.{}.self_attn.qkv_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
_GPT2_MODULES = {
    "blk.{}.attn_qkv": "transformer.h.{}.attn.c_attn",
    "blk.{}.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.c_proj",
}
# The config attribute with the number of heads in each module that has rotary embeddings.
_HEAD_COUNT_KEYS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


@dataclass(frozen=True)
class Architecture:
    """One model type of transformers, as llama.cpp stores it.

    Attributes:
        name: The value of `general.architecture`.
        modules: The module path of each tensor name, with `{}` for the layer index.
        interleaves_rows: Whether llama.cpp interleaves the two halves of each query and key head.
        conv1d: Whether transformers stores the layers transposed, as in GPT-2.
        has_multimodal_variant: Whether a model with other module paths has the same `name`.
    """

    name: str
    modules: Mapping[str, str] = field(default_factory=_LLAMA_MODULES.copy)
    interleaves_rows: bool = False
    conv1d: bool = False
    has_multimodal_variant: bool = False

    def get_module_path(self, tensor_name: str) -> str:
        """Return the transformers module that llama.cpp calls `tensor_name`."""
        if path := _translate_name(tensor_name, self.modules):
            return path
        kind = "the expert tensor" if tensor_name.endswith("_exps") else "the tensor"
        raise LorascopeError(
            f"lorascope cannot read {kind} {tensor_name} of a GGUF adapter for {self.name}; give the PEFT adapter "
            "that it was converted from."
        )

    def get_tensor_name(self, path: str) -> str:
        """Return llama.cpp's name of the module `path`. A multimodal model's decoder may have any of its prefixes."""
        names = {module.replace("language_model.", ""): name for name, module in self.modules.items()}
        if name := _translate_name(path.replace("language_model.", ""), names):
            return name
        raise LorascopeError(
            f"The format 'gguf' cannot hold the module {path} for {self.name}; check `base`, or use `format` peft."
        )

    def is_interleaved(self, tensor_name: str) -> bool:
        """Return True if the rows of `tensor_name` have another order than in transformers."""
        return self.interleaves_rows and tensor_name.rpartition(".")[2] in _HEAD_COUNT_KEYS

    def reorder_rows(self, tensor_name: str, update: Update, config: Any, *, to_gguf: bool) -> Update:
        """Return `update` with its rows in llama.cpp's order if `to_gguf`, and otherwise in that of transformers."""
        if not self.is_interleaved(tensor_name):
            return update
        head_count = getattr(config, _HEAD_COUNT_KEYS[tensor_name.rpartition(".")[2]])
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if len(update.b) != head_count * head_size or head_size % 2:
            raise LorascopeError(
                f"The GGUF tensor {tensor_name} has {len(update.b)} rows, but the base has {head_count} heads of "
                f"size {head_size}; name the adapter's true base with `base`."
            )
        heads = update.b.unflatten(0, (head_count, 2, -1) if to_gguf else (head_count, -1, 2))
        return replace(update, b=heads.transpose(1, 2).flatten(0, 2))


# By `model_type`. The first entry with a name is used when the base is unknown.
ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_rows=True),
    "mistral": Architecture("llama", interleaves_rows=True),
    "mixtral": Architecture("llama", _ATTENTION_MODULES, interleaves_rows=True),
    "granite": Architecture("granite", interleaves_rows=True),
    "smollm3": Architecture("smollm3", interleaves_rows=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", _ATTENTION_MODULES),
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2"),
    "gemma3_text": Architecture("gemma3", has_multimodal_variant=True),
    "gemma3": Architecture("gemma3", _MULTIMODAL_MODULES),
    "olmo2": Architecture("olmo2"),
    "phi3": Architecture("phi3", _PHI3_MODULES),
    "gpt2": Architecture("gpt2", _GPT2_MODULES, conv1d=True),
}


def list_architectures(name: object) -> list[Architecture]:
    """Return the architectures that llama.cpp calls `name`, and raise LorascopeError if there are none."""
    if matches := [architecture for architecture in ARCHITECTURES.values() if architecture.name == name]:
        return matches
    supported = ", ".join(dict.fromkeys(architecture.name for architecture in ARCHITECTURES.values()))
    raise LorascopeError(
        f"lorascope reads GGUF adapters for {supported}, and not for {str(name)[:60]}; give the PEFT adapter that it "
        "was converted from."
    )


def _translate_name(name: str, templates: Mapping[str, str]) -> str | None:
    template = templates.get(_LAYER_INDEX.sub("{}", name))
    return template.format(*_LAYER_INDEX.findall(name)) if template and "{" not in name else None
