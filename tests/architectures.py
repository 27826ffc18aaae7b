"""Configs of tiny models, by model type, and stock PEFT on the class that each was saved from."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import peft
import tiny
import torch
import transformers

TOKENS = {"vocab_size": tiny.VOCABULARY, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BASIC = TOKENS | LAYERS | {"initializer_range": 0.15}
TEXT = BASIC | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
MOE = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_MOE = MOE | {"num_local_experts": 4}
SHARED_MOE = MOE | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
MAMBA = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.15}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
VISION = LAYERS | {"num_hidden_layers": 1, "intermediate_size": 24, "image_size": 16, "patch_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
MROPE = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
BYTE_COUNT = 384  # The size of ByT5's vocabulary.
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
T5GEMMA = TEXT | {"bos_token_id": 2, "vocab_size": BYTE_COUNT}
PLAIN_TYPES = (
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text olmo2 olmo3 phi phi3 granite cohere cohere2 starcoder2 "
    "stablelm smollm3 glm4 exaone4"
)
CONFIGS = dict.fromkeys(PLAIN_TYPES.split(), TEXT) | {
    "gpt2": BASIC,
    "gpt_neox": BASIC | {"intermediate_size": 48},
    "gptj": BASIC | {"rotary_dim": 8},
    "gpt_bigcode": BASIC,
    "opt": BASIC | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15},
    "bloom": BASIC,
    "falcon": BASIC,
    "mpt": BASIC,
    "mixtral": LOCAL_MOE,
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_moe": MOE | {"num_experts": 4},
    "olmoe": MOE | {"num_experts": 4},
    "granitemoe": LOCAL_MOE,
    "gpt_oss": LOCAL_MOE | {"intermediate_size": 64, "sliding_window": 4},
    "glm4_moe": SHARED_MOE,
    "deepseek_v3": SHARED_MOE | LATENT | {"num_key_value_heads": 2, "head_dim": 8},
    "mamba": MAMBA,
    "falcon_mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "rwkv": TOKENS | {"hidden_size": 32, "num_hidden_layers": 2},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": TEXT
    | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"ssm_state_size": 4, "n_groups": 1, "chunk_size": 8},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "idefics3": {"text_config": TEXT, "vision_config": VISION, "pad_token_id": 0},
    "mistral3": {"text_config": TEXT, "vision_config": VISION},
    "qwen2_5_vl": {"text_config": MROPE, "vision_config": QWEN_VISION},
    "qwen3_vl": {"text_config": MROPE, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}},
    "qwen3_5": {"text_config": TEXT | DELTA, "vision_config": QWEN_VISION | {"num_position_embeddings": 16}},
    "t5": T5 | {"vocab_size": BYTE_COUNT, "feed_forward_proj": "gated-gelu"},
    "t5gemma": {"encoder": T5GEMMA, "decoder": T5GEMMA, "vocab_size": BYTE_COUNT, "bos_token_id": 2},
}


@cache
def get_tokenizer():
    return tiny.build_tokenizer()


def save_base(directory, model_type, **changes):
    values = deepcopy(CONFIGS[model_type]) | changes
    config = transformers.AutoConfig.for_model(model_type, **values)
    kind = "ImageTextToText" if "vision_config" in values else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(directory)
    (transformers.ByT5Tokenizer() if config.is_encoder_decoder else get_tokenizer()).save_pretrained(directory)
    return str(directory)


def load_stock_model(base, adapter=None):
    (class_name,) = json.loads(Path(base, "config.json").read_text())["architectures"]
    network = getattr(transformers, class_name).from_pretrained(base, dtype=torch.float32, device_map="cpu")
    return (peft.PeftModel.from_pretrained(network, str(adapter)) if adapter else network).eval()
