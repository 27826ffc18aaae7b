"""Training, scoring and generation with stock transformers and PEFT."""
# ruff: noqa: B911  # batched() has no `strict` parameter in Python 3.12, which GPU images still ship.

import copy
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from .tasks import Row

MAX_NEW_TOKENS = 80


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int = 4
    learning_rate: float = 2e-3
    batch_size: int = 8
    schedule: str = "linear"
    warmup_fraction: float = 0.05
    has_prompt_loss: bool = False
    seed: int = 0


class Backend:
    """The base model and its tokenizer on one device."""

    def __init__(self, model_path: str, device: str) -> None:
        self.device = torch.device(device)
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.tokenizer = AutoTokenizer.from_pretrained(model_path)
        self.base = AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype).to(self.device).eval()
        if self.device.type == "cuda":
            # cuDNN attention builds a plan for each new sequence length, which dominates these short runs.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def load_adapter(self, directory: Path, is_trainable: bool = False) -> PeftModel:
        return PeftModel.from_pretrained(copy.deepcopy(self.base), str(directory), is_trainable=is_trainable)

    def render_prompt(self, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def encode_rows(self, rows: Sequence[Row]) -> tuple[list[list[int]], list[int]]:
        """Return the token ids of each row, and the length of each prompt."""
        prompts = self.tokenizer([self.render_prompt(row.prompt) for row in rows])["input_ids"]
        responses = self.tokenizer([row.response + self.tokenizer.eos_token for row in rows])["input_ids"]
        return [a + b for a, b in zip(prompts, responses, strict=True)], list(map(len, prompts))

    def compute_token_losses(self, model: nn.Module, rows: Sequence[Row], has_prompt_loss: bool = False) -> Tensor:
        """Return the cross-entropy of each labelled token, as in a padded batch.

        The rows run as one sequence under an attention mask, with their common prefix once.
        """
        sequences, prompt_lengths = self.encode_rows(rows)
        tokens = list(os.path.commonprefix(sequences))  # noqa: RUF071
        prefix = list(range(len(tokens)))
        positions = list(prefix)
        row_ids = [-1] * len(prefix)
        predictors = []
        targets = []
        for row_id, (sequence, prompt_length) in enumerate(zip(sequences, prompt_lengths, strict=True)):
            suffix = sequence[len(prefix) :]
            start = 1 if has_prompt_loss else prompt_length
            predictors += [*prefix, *range(len(tokens), len(tokens) + len(suffix))][start - 1 : -1]
            targets += sequence[start:]
            tokens += suffix
            positions += range(len(prefix), len(sequence))
            row_ids += [row_id] * len(suffix)
        tokens, positions, row_ids, predictors, targets = (
            torch.tensor(values, device=self.device) for values in (tokens, positions, row_ids, predictors, targets)
        )
        mask = ((row_ids[:, None] == row_ids) | (row_ids == -1)).tril()
        kept, inverse = predictors.unique(return_inverse=True)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask[None, None]}
        logits = model(**inputs, logits_to_keep=kept, use_cache=False).logits[0]
        return -logits.float().log_softmax(-1)[inverse, targets]

    def train_adapter(
        self, model: PeftModel, rows: list[Row], config: TrainingConfig, compute_penalty: Callable | None = None
    ) -> None:
        """Train `model` in place with AdamW. `compute_penalty(backend, model, rows)` is added to each batch's loss."""
        rng = random.Random(config.seed)
        epochs = [rng.sample(rows, len(rows)) for _ in range(config.epochs)]
        batches = [batch for epoch in epochs for batch in batched(epoch, config.batch_size)]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, config.learning_rate, weight_decay=0, fused=True)
        scheduler = get_scheduler(config.schedule, optimizer, int(config.warmup_fraction * len(batches)), len(batches))
        model.train()
        for batch_rows in batches:
            self.compute_token_losses(model, batch_rows, config.has_prompt_loss).mean().backward()
            if compute_penalty:
                compute_penalty(self, model, batch_rows).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        model.eval()

    @torch.no_grad()
    def measure_loss(self, model: nn.Module, rows: list[Row]) -> float:
        """Return the negative log-likelihood of the responses, in nats per token."""
        return float(torch.cat([self.compute_token_losses(model, batch) for batch in batched(rows, 8)]).mean())

    @torch.no_grad()
    def generate_responses(self, model: nn.Module, prompts: list[str]) -> list[str]:
        """Return the greedy response to each prompt."""
        responses = []
        for batch_prompts in batched(map(self.render_prompt, prompts), 200 if self.device.type == "cuda" else 50):
            batch = self.tokenizer(list(batch_prompts), padding=True, padding_side="left", return_tensors="pt")
            output = model.generate(**batch.to(self.device), max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
            responses += self.tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return responses
