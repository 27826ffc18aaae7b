"""Times lorascope, and stock transformers with PEFT, on a random Llama. Prints one JSON line for each row.

The weights are generated on the device and never stored, so no time includes reading them.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import torch
import torch.nn.functional as F
from adapter_zoo.tasks import load_task
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import lorascope
from lorascope import defaults
from lorascope.adapters import Update
from lorascope.models.hardware import Hardware, choose_hardware
from lorascope.models.tasks import causal_lm
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters
from lorascope.training.losses import compute_cross_entropy

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The layers of Llama-3-8B, and a smoke test. The vocabulary is that of TOKENIZER.
SHAPES = {"8b": (4096, 14336, 32, 32, 8), "tiny": (32, 64, 2, 4, 2)}
TINY_ROW_DIVISOR = 16
RANK = 16
ROUND_COUNT = 3
# All rows of a job have one length, so the peer has no padding. They share this many tokens, as under a chat template.
PREFIX_LENGTH = 32
PROMPT_LENGTH = 32
RESPONSE_LENGTH = 64
GENERATED_ROW_COUNT = 256
CONTINUATION_COUNT = 2048
CONTINUATION_LENGTH = 4
PEER_SCORING_BATCH_SIZE = 512
TRAINED_ROW_COUNT = 64
TRAINING = TrainingConfig(batch_size=8, learning_rate=1e-4, max_grad_norm=1.0)
TASK_PROMPT_COUNT = 120

# Each returns a figure that should be nearly equal for both implementations.
Job = Callable[[], float]


def create_network(hardware: Hardware, _: Any, name: str, attn_implementation: str | None, **__: Any) -> Any:
    """Replace `load_network`. Every call returns the same random weights."""
    torch.manual_seed(0)
    with hardware.device:
        network = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(name), dtype=hardware.dtype, attn_implementation=attn_implementation
        )
    return network.eval().requires_grad_(False)


@dataclass(frozen=True)
class Workload:
    """`directory` holds the base's config and tokenizer in `base`, and the adapter in `adapter`."""

    directory: Path
    shape: str
    hardware: Hardware

    def write_files(self) -> None:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        config = LlamaConfig(vocab_size=len(tokenizer), **dict(zip(SIZE_NAMES, SHAPES[self.shape], strict=True)))
        for part in (tokenizer, config):
            part.save_pretrained(self.base)
        with torch.device("meta"):
            layers = AutoModelForCausalLM.from_config(config).model.named_modules(prefix="model")
        torch.manual_seed(0)
        updates = {
            path: Update(0.01 * torch.randn(RANK, layer.in_features), 0.01 * torch.randn(layer.out_features, RANK), 2)
            for path, layer in layers
            if isinstance(layer, torch.nn.Linear)
        }
        lorascope.write_adapter(lorascope.Adapter(updates, base_model=self.base, task="CAUSAL_LM"), self.adapter)

    @property
    def base(self) -> str:
        return str(self.directory / "base")

    @property
    def adapter(self) -> Path:
        return self.directory / "adapter"

    def sample_rows(self, row_count: int, length: int) -> Tensor:
        """Return rows of the shared prefix and `length` random tokens."""
        row_count //= TINY_ROW_DIVISOR if self.shape == "tiny" else 1
        generator = torch.Generator().manual_seed(0)
        rows = torch.randint(100, 40_000, (row_count, PREFIX_LENGTH + length), generator=generator)
        rows[1:, :PREFIX_LENGTH] = rows[0, :PREFIX_LENGTH]
        return rows

    def load_model(self) -> LanguageModel:
        return LanguageModel(self.base).with_adapter(lorascope.read_adapter(self.adapter))

    def load_peer(self, is_trainable: bool) -> Any:
        """Return the PEFT model, with the adapter in the base's precision to train it, and otherwise merged."""
        network = create_network(self.hardware, None, self.base, "sdpa")
        network.generation_config.eos_token_id = None
        model = PeftModel.from_pretrained(
            network, self.adapter, is_trainable=is_trainable, autocast_adapter_dtype=not is_trainable
        )
        return model if is_trainable else model.merge_and_unload()


def prepare_generation(workload: Workload, is_peer: bool) -> Job:
    """The job decodes greedily in one batch, with no stop token, and returns the count of new tokens."""
    rows = workload.sample_rows(GENERATED_ROW_COUNT, PROMPT_LENGTH)
    if not is_peer:
        model = workload.load_model()
        model.stop_tokens = []
        return lambda: sum(map(len, model.generate_token_ids(rows.tolist(), RESPONSE_LENGTH)))
    peer = workload.load_peer(is_trainable=False)
    rows = rows.to(peer.device)
    options = {"attention_mask": torch.ones_like(rows), "max_new_tokens": RESPONSE_LENGTH, "do_sample": False}
    return lambda: peer.generate(rows, **options).numel() - rows.numel()


def prepare_scoring(workload: Workload, is_peer: bool) -> Job:
    """The job returns the mean loss of a continuation. The peer, too, runs the prefix once for each batch."""
    rows = workload.sample_rows(CONTINUATION_COUNT, CONTINUATION_LENGTH)
    if not is_peer:
        model = workload.load_model()
        sequences = [TokenSequence(tokens, PREFIX_LENGTH) for tokens in rows.tolist()]
        return lambda: float(model.score_sequences(sequences, keep_order=True).loss.mean())
    peer = workload.load_peer(is_trainable=False)

    @torch.no_grad()
    def score_batch(batch: Tensor) -> Tensor:
        prefix = peer(batch[:1, :PREFIX_LENGTH], use_cache=True, logits_to_keep=1)
        prefix.cache.batch_repeat_interleave(len(batch))
        logits = peer(batch[:, PREFIX_LENGTH:-1], cache=prefix.cache, use_cache=True).logits
        logits = torch.cat([prefix.logits.expand(len(batch), -1, -1), logits], dim=1)
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, PREFIX_LENGTH:].flatten(), reduction="sum")

    return lambda: float(sum(map(score_batch, rows.to(peer.device).split(PEER_SCORING_BATCH_SIZE)))) / len(rows)


def prepare_training(workload: Workload, is_peer: bool) -> Job:
    """The job trains for one epoch and returns its mean loss. Both use one optimiser loop, with fused Adam."""
    rows = workload.sample_rows(TRAINED_ROW_COUNT, PROMPT_LENGTH + RESPONSE_LENGTH)
    targets = rows[:, -RESPONSE_LENGTH:].to(workload.hardware.device)
    if is_peer:
        peer = workload.load_peer(is_trainable=True)
        parameters = [parameter for parameter in peer.parameters() if parameter.requires_grad]

        def compute_loss(batch: list[int]) -> list[Tensor]:
            logits = peer(rows[batch, :-1].to(peer.device), use_cache=False, logits_to_keep=RESPONSE_LENGTH).logits
            return [F.cross_entropy(logits.flatten(0, 1).float(), targets[batch].flatten())]
    else:
        model = workload.load_model()
        trainable = TrainableAdapter(model.adapter, model)
        model = model.with_adapter(trainable.adapter)
        parameters = trainable.parameters

        def compute_loss(batch: list[int]) -> list[Tensor]:
            sequences = [TokenSequence(tokens, PREFIX_LENGTH + PROMPT_LENGTH) for tokens in rows[batch].tolist()]
            labels = targets[batch].flatten()
            weights = torch.full(labels.shape, 1 / len(labels), device=labels.device)
            return [compute_cross_entropy(model.compute_response_logits(sequences), labels, weights)]

    batches = [batch.tolist() for batch in torch.arange(len(rows)).split(TRAINING.batch_size)]
    return lambda: statistics.fmean(fit_parameters(parameters, compute_loss, batches, TRAINING))


def get_allocated_bytes() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()


def measure_job(job: Callable[[], Any]) -> tuple[Any, float, int]:
    """Return the result of `job`, its seconds, and the peak of the CUDA bytes that it allocates."""
    start_bytes = get_allocated_bytes()
    if has_cuda := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    result = job()
    if has_cuda:
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time, torch.cuda.max_memory_allocated() - start_bytes


def compare_with_peer(prepare: Callable[[Workload, bool], Job], workload: Workload) -> dict:
    """Run both jobs in alternation, after one warm-up each. Each peak includes that implementation's own weights."""
    jobs = {}
    results = {}
    resident_bytes = {}
    for name in ("lorascope", "peft"):
        start_bytes = get_allocated_bytes()
        jobs[name] = prepare(workload, name == "peft")
        first_result, warm_up_seconds, _ = measure_job(jobs[name])
        results[name] = {"first_result": first_result, "warm_up_seconds": warm_up_seconds}
        resident_bytes[name] = get_allocated_bytes() - start_bytes
    rounds = [{name: measure_job(job) for name, job in jobs.items()} for _ in range(ROUND_COUNT)]
    for name, result in results.items():
        _, seconds, peaks = zip(*(measurements[name] for measurements in rounds), strict=True)
        result["median_seconds"] = statistics.median(seconds)
        result["range_seconds"] = min(seconds), max(seconds)
        result["peak_device_bytes"] = resident_bytes[name] + max(peaks)
    return results | {"speedup": results["peft"]["median_seconds"] / results["lorascope"]["median_seconds"]}


def measure_command(command: str, workload: Workload, effort: defaults.Effort) -> dict:
    """Run `scan` without task prompts, or `clean` with them, once."""
    prompts = [row.prompt for row in load_task("orders", workload.directory)[:TASK_PROMPT_COUNT]]
    commands = {
        "scan": lambda: lorascope.scan(workload.adapter, effort=effort),
        "clean": lambda: lorascope.clean(
            workload.adapter, workload.directory / "clean", prompts=prompts, effort=effort
        ),
    }
    record, seconds, peak_bytes = measure_job(commands[command])
    return {"effort": effort, "exit_status": record.exit_status, "seconds": seconds, "peak_device_bytes": peak_bytes}


COMPARISONS = {"generate": prepare_generation, "score": prepare_scoring, "train": prepare_training}
ROW_NAMES = [*COMPARISONS, "clean", "scan"]


def main() -> int:
    """Return 1 if any row failed. The other rows still run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES)
    parser.add_argument("--effort", choices=get_args(defaults.Effort), default=defaults.EFFORT)
    arguments = parser.parse_args()
    hardware = choose_hardware(lorascope.Compute())
    if arguments.shape != "tiny" and hardware.device.type != "cuda":
        parser.error(f"Expected a CUDA device for --shape {arguments.shape}, got {hardware.device}.")
    has_failed = False
    with tempfile.TemporaryDirectory() as directory, patch.object(causal_lm, "load_network", create_network):
        os.environ["LORASCOPE_CACHE"] = f"{directory}/cache"
        workload = Workload(Path(directory), arguments.shape, hardware)
        workload.write_files()
        for name in arguments.rows:
            try:
                if name in COMPARISONS:
                    result = compare_with_peer(COMPARISONS[name], workload)
                else:
                    result = measure_command(name, workload, arguments.effort)
            except Exception as error:
                traceback.print_exc()
                result = {"error": repr(error)}
                has_failed = True
            print(json.dumps({"row": name, "shape": arguments.shape} | hardware.describe() | result), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
