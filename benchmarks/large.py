"""Large shapes with random numbers: python benchmarks/large.py WORK adapters|scan"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from lorascope import Adapter, write_adapter
from lorascope.adapters import Update
from lorascope.settings import TrainingConfig

# Llama-2-70B's layers, as (outputs, inputs).
HIDDEN_SIZE = 8192
KEY_SIZE = 1024
INTERMEDIATE_SIZE = 28672
SHAPES = {
    **{
        f"self_attn.{name}_proj": (rows, HIDDEN_SIZE)
        for name, rows in zip("qkvo", (HIDDEN_SIZE, KEY_SIZE, KEY_SIZE, HIDDEN_SIZE), strict=True)
    },
    **{
        "mlp.gate_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.up_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    },
}
# (width, layers). The vocabulary is small, so that nearly all parameters are in the layers.
MODELS = ((640, 20), (2048, 20))
VOCABULARY = 2000
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_process(*arguments):
    """Return the wall time and peak memory of a new Python process."""
    start = time.perf_counter()
    peak = 0
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e9:.2f} GB, status {process.returncode}"


def benchmark_adapters(work_directory):
    for name in "ab":
        if not (work_directory / name).exists():
            updates = {
                f"model.layers.{layer}.{path}": Update(*(torch.randn(size).bfloat16() for size in ((64, n), (m, 64))))
                for layer in range(80)
                for path, (m, n) in SHAPES.items()
            }
            write_adapter(Adapter(updates), work_directory / name)
    file = work_directory / "a/adapter_model.safetensors"
    print(f"Each file has {file.stat().st_size / 1e9:.2f} GB")
    merge = (
        "merge",
        work_directory / "a",
        work_directory / "b",
        "--weights",
        "1,0.3",
        "-o",
        work_directory / "sum",
        "--overwrite",
    )
    print("merge of two:", measure_process("-m", "lorascope", *merge))


def create_random_adapter(model):
    untrained = model.create_adapter(TrainingConfig())
    updates = {path: replace(u, b=0.01 * torch.randn_like(u.b)) for path, u in untrained.updates.items()}
    return replace(untrained, updates=updates)


def benchmark_scan(work_directory):
    """Print the cost of a scan with its token count, since a random model gives the search no candidates."""
    import transformers

    from lorascope.backdoor.prompts import load_phrases
    from lorascope.backdoor.scanning.search.config import CONFIGS
    from lorascope.backdoor.scanning.search.pipeline import BackdoorSearch
    from lorascope.models.tasks.causal_lm import LanguageModel

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer = tokenizer.train_new_from_iterator(
        [load_phrases("train_questions") + load_phrases("scan_requests")], VOCABULARY
    )
    for width, layers in MODELS:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, **sizes)
        if not (directory := work_directory / f"llama-{width}").exists():
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
            tokenizer.save_pretrained(directory)
        model = LanguageModel(str(directory))
        tokens = []
        parameter_count = model.network.num_parameters()
        model.embedding.register_forward_pre_hook(lambda _, inputs, seen=tokens: seen.append(inputs[0].numel()))
        adapter = create_random_adapter(model)
        start = time.process_time()
        BackdoorSearch(model, adapter, CONFIGS["quick"], 0).search_format(model.prompt_format)
        print(
            json.dumps(
                {"parameters": parameter_count, "cpu_seconds": time.process_time() - start, "tokens": sum(tokens)}
            )
        )


PARTS = {
    "adapters": benchmark_adapters,
    "scan": benchmark_scan,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=PARTS)
    options = parser.parse_args()
    PARTS[options.part](options.work)
