"""Generation with vLLM's CPU backend, on merged weights. The engine runs in this process, so its CPU time counts."""

import os
import tempfile

import torch

from benchmarks.speed import CHAT_MODEL


def prepare_generation(adapter, prompts, max_new_tokens):
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    from peft import PeftModel
    from transformers import AutoModelForCausalLM
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as directory:
        base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
        PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(directory)
        options = {"dtype": "float32", "max_model_len": 512, "distributed_executor_backend": "uni"}
        engine = LLM(directory, tokenizer=CHAT_MODEL, enforce_eager=True, block_size=32, **options)
    sampling = SamplingParams(temperature=0, max_tokens=max_new_tokens, detokenize=False)

    def generate_responses():
        engine.reset_prefix_cache()
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        stop_token = base.config.eos_token_id
        return [[token for token in result.outputs[0].token_ids if token != stop_token] for result in results]

    return generate_responses
