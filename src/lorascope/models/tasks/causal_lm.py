"""Causal language models: loading, scoring and generation."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lorascope.adapters import Adapter, Vocabulary
from lorascope.adapters.base_layout import choose_auto_class, has_text_decoder
from lorascope.data import Example, read_examples
from lorascope.errors import LorascopeError
from lorascope.models.backends import attention
from lorascope.models.backends.decoding import (
    Decoder,
    PackedDecoder,
    PaddedDecoder,
    UncachedDecoder,
    decode_tokens,
    supports_padded_decoding,
)
from lorascope.models.backends.kernels import install_kernels, logits_to_log_odds, score_targets
from lorascope.models.backends.logits_processing import GenerationRules, GenerationState
from lorascope.models.backends.packing import (
    Tokens,
    compute_packed_logits,
    compute_padded_logits,
    pad_sequences,
    split_by_budget,
    split_by_node_count,
)
from lorascope.models.backends.peft_layers import find_invocation_offsets, is_rejected_by_peft
from lorascope.models.coverage import ModuleCoverage
from lorascope.models.hardware import choose_hardware, copy_to_device
from lorascope.models.loading import extend_vocabulary, load_config, load_network, load_tokenizer
from lorascope.models.prompting import PromptedModel, split_chunks
from lorascope.models.prompting import TokenSequence as TokenSequence
from lorascope.models.task import Columns, ModelTask, require_task
from lorascope.models.text_length import count_words
from lorascope.models.token_budget import needs_gradient_checkpointing, plan_token_budget
from lorascope.records.recorder import Loaded
from lorascope.runtime.progress import track_progress
from lorascope.settings import Compute

# Architectures whose packed results the tests compare with transformers' own.
PACKED_TYPES = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")
MAX_CONTEXT_LENGTH = 2048
MAX_EXACT_MATCH_WORDS = 3
SAMPLE_EXAMPLE = Example("Hello", "Hello")
# Architectures and modules whose output is a label or a span, which a language model's head does not compute.
CLASSIFIER_ARCHITECTURES = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
CLASSIFIER_MODULES = frozenset({"score", "classifier", "classification_head", "qa_outputs"})


@dataclass(frozen=True)
class ResponseScores:
    """For each response: its summed loss in nats, its token count, and how many tokens were the top prediction."""

    loss: np.ndarray
    tokens: np.ndarray
    correct: np.ndarray


class LanguageModel(PromptedModel):
    """A causal language model. `vocabulary` is that of an adapter which adds tokens."""

    task_name = "causal_lm"
    peft_task_type = "CAUSAL_LM"
    generates_text = True

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        compute: Compute | None = None,
        *,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        require_task(name, revision, self.task_name)
        full_config = _load_generative_config(name, revision)
        model_type = full_config.model_type
        config = full_config.get_text_config()
        compute = compute or Compute()
        if compute.precision == "auto" and model_type == "gpt2":
            compute = compute.copy_with(precision="fp32")  # Its logits lie near -100, where bf16 has steps of 0.5.
        hardware = choose_hardware(compute)
        self.context_length = min(getattr(config, "max_position_embeddings", MAX_CONTEXT_LENGTH), MAX_CONTEXT_LENGTH)
        window = getattr(config, "sliding_window", None) or self.context_length
        self._is_packable = model_type in PACKED_TYPES and window >= self.context_length and not hardware.spread
        network = load_network(
            hardware,
            choose_auto_class(full_config),
            name,
            revision=revision,
            attn_implementation=attention.register_attention() if self._is_packable else None,
        )
        self.tokenizer = load_tokenizer(name, revision)
        self.tokenizer.model_max_length = 1 << 30  # `build_sequence` truncates, so the tokenizer need not warn.
        self.added_tokens = extend_vocabulary(name, network, self.tokenizer, vocabulary) if vocabulary else []
        if hardware.spread:
            hardware = replace(hardware, device=network.get_input_embeddings().weight.device)
        self.token_budget = plan_token_budget(network, config, hardware)
        if hardware.device.type != "mps":
            install_kernels(network, self._is_packable)
        super().__init__(name, revision, network, hardware)
        if needs_gradient_checkpointing(self._shared.parameter_count):
            self._shared.enable_gradient_checkpointing(self.token_budget.stored)
        self._shared_cache: dict[str, Any] = {}  # Every handle on this base has the same dictionary.
        self._set_up_encoding(network.generation_config)
        self._generation_rules = GenerationRules(name, network, self.tokenizer, self.stop_tokens, self.device)

    def with_adapter(self, adapter: Adapter | None) -> Self:
        """Return a handle that computes with `adapter`. Its tensors must fit the base; its `task_type` is ignored."""
        for key in (*adapter.replacements, *adapter.updates) if adapter is not None else ():
            if key.partition(".")[0] in CLASSIFIER_MODULES:
                raise LorascopeError(
                    f"The adapter has a classification head ({key}), which the language model {self.name} would "
                    "ignore; use an adapter that generates text."
                )
        return super().with_adapter(adapter)

    @property
    def is_packed(self) -> bool:
        """Whether this handle runs many sequences in one row."""
        return self._is_packable and not self._invocation_tokens

    @property
    def _can_pack_weights(self) -> bool:
        return super()._can_pack_weights or (self.device.type == "cuda" and self.token_budget.fits_merged_weights)

    @property
    def _invocation_tokens(self) -> tuple[int, ...]:
        return self.adapter.invocation_tokens if self.adapter else ()

    @property
    def _coverage(self) -> ModuleCoverage:
        if "coverage" not in self._shared_cache:
            base = self.with_adapter(None)
            rows = base.encode_examples([SAMPLE_EXAMPLE])
            run_network = partial(base.compute_response_logits, rows)
            self._shared_cache["coverage"] = ModuleCoverage(self._shared.layers, run_network)
        return self._shared_cache["coverage"]

    def list_unprobed_modules(self, adapter: Adapter) -> list[str]:
        """Return the modules that text does not reach, and all of an aLoRA adapter that prompts do not invoke."""
        adapter = self.resolve_adapter(adapter)
        unreached = self._coverage.list_unreached_modules(adapter)
        if adapter.invocation_tokens:
            prompt = torch.tensor(self.encode_prompts([SAMPLE_EXAMPLE]))
            if find_invocation_offsets(prompt, adapter.invocation_tokens) == [None]:
                return list(dict.fromkeys([*adapter.updates, *unreached]))
        return unreached

    def _is_trainable(self, path: str) -> bool:
        return self._coverage.is_called(path) and not is_rejected_by_peft(self._shared.module, path)

    @property
    def embedding(self) -> Any:
        """The embedding layer that reads the prompt."""
        return self.network.get_input_embeddings()

    def reads_prompt(self, path: str) -> bool:
        """Return whether the module at `path` processes the prompt's tokens."""
        return self._coverage.is_called(path)

    def compute_response_logits(self, rows: Sequence[TokenSequence]) -> Tensor:
        """Return the logits that predict each response token, concatenated over `rows`."""
        inputs = [row.tokens[:-1] for row in rows]
        if self.is_packed:
            return compute_packed_logits(self.network, self.hardware, inputs, [row.start - 1 for row in rows])
        return compute_padded_logits(self.network, self.hardware, inputs, [row.start - 1 for row in rows])

    @torch.no_grad()
    def score_sequences(self, rows: Sequence[TokenSequence], *, keep_order: bool = False) -> ResponseScores:
        """Score responses. `keep_order` batches adjacent rows, which is faster when they share a long prompt."""
        self.pack_weights(merge=False)
        totals = np.zeros((3, len(rows)))
        lengths = [len(row.tokens) for row in rows]
        groups = self._split_adjacent(rows) if keep_order else list(split_by_budget(lengths, self.token_budget.scored))
        for group in track_progress(groups, "Scoring"):
            batch = [rows[index] for index in group]
            losses, matches = score_targets(self.compute_response_logits(batch), self._join_responses(batch)).numpy()
            row_indices = np.repeat(group, [len(row.response) for row in batch])
            totals += [np.bincount(row_indices, weights, len(rows)) for weights in (losses, None, matches)]
        return ResponseScores(*totals)

    def _split_adjacent(self, rows: Sequence[TokenSequence]) -> list[list[int]]:
        """Return runs of indices that each fit in one scoring pass."""
        budget = self.token_budget.scored
        if self.is_packed:
            return list(split_by_node_count([row.tokens[:-1] for row in rows], [row.start - 1 for row in rows], budget))
        return list(split_by_budget([len(row.tokens) for row in rows], budget, range(len(rows))))

    def _join_responses(self, rows: Sequence[TokenSequence]) -> Tensor:
        tokens = [token for row in rows for token in row.response]
        return copy_to_device(torch.tensor(tokens, dtype=torch.int64), self.device)

    def score_examples(self, examples: Sequence[Example]) -> ResponseScores:
        parts = [self.score_sequences(self.encode_examples(chunk)) for chunk in split_chunks(examples)]
        return ResponseScores(*np.concatenate([[part.loss, part.tokens, part.correct] for part in parts], axis=1))

    @torch.no_grad()
    def compute_log_probabilities(self, rows: Sequence[TokenSequence]) -> list[Tensor]:
        """Return, for each row, the log-probability of each response token."""
        results: list[Tensor] = []
        for group in track_progress(self._split_adjacent(rows), "Scoring"):
            batch = [rows[index] for index in group]
            targets = self._join_responses(batch)
            selected = self.compute_response_logits(batch).log_softmax(-1).gather(1, targets[:, None])[:, 0]
            results += selected.float().cpu().split([len(row.response) for row in batch])
        return results

    def compute_log_odds(self, rows: Sequence[TokenSequence], token_ids: Tensor | None = None) -> Tensor:
        """Return the log-odds of `token_ids`, or of every token, at each response position in `rows`."""
        self.pack_weights(merge=not torch.is_grad_enabled())
        batches = ([rows[index] for index in group] for group in track_progress(self._split_adjacent(rows), "Probing"))
        return torch.cat([logits_to_log_odds(self.compute_response_logits(b), token_ids) for b in batches]).cpu()

    def compute_next_token_log_odds(self, prompts: Sequence[Tokens], token_ids: Tensor | None = None) -> Tensor:
        return self.compute_log_odds([self.build_sequence(prompt, [0]) for prompt in prompts], token_ids)

    @torch.no_grad()
    def _generate_continuations(
        self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 0, seed: int = 0
    ) -> list[list[int]]:
        """Return each prompt's continuation, without its stop token."""
        self.pack_weights(merge=True)
        max_new_tokens = min(max_new_tokens, self.context_length // 2)
        if any(len(prompt) + max_new_tokens > self.context_length for prompt in prompts):
            self._truncation.set()
        prompts = [prompt[-(self.context_length - max_new_tokens) :] for prompt in prompts]
        generator = torch.Generator(self.device).manual_seed(seed)
        min_size = self.token_budget.cached // self.token_budget.decoded_rows
        sizes = [max(len(prompt) + max_new_tokens, min_size) for prompt in prompts]
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        responses: dict[int, list[int]] = {}
        for group in track_progress(list(split_by_budget(sizes, self.token_budget.cached, by_length)), "Generating"):
            batch = [prompts[index] for index in group]
            states = [self._build_generation_state(prompt) for prompt in batch]
            decoder = self._generation_rules.wrap_decoder(self._create_decoder(batch), states, max_new_tokens)
            outputs = decode_tokens(decoder, max_new_tokens, self.stop_tokens, temperature, generator)
            responses |= zip(group, outputs, strict=True)
        return [responses[index] for index in range(len(prompts))]

    def _create_decoder(self, prompts: Sequence[Tokens]) -> Decoder:
        if self.is_packed:
            return PackedDecoder(self.network, self.hardware, prompts, self.token_budget.scored)
        if self._is_packable or self._supports_padded_decoding:
            return PaddedDecoder(self.network, self.hardware, prompts, self._invocation_tokens)
        return UncachedDecoder(self.network, self.hardware, prompts)

    @property
    def _supports_padded_decoding(self) -> bool:
        if "padded decoding" not in self._shared_cache:
            (tokens,) = self.encode_prompts([SAMPLE_EXAMPLE])
            network = self.with_adapter(None).network
            self._shared_cache["padded decoding"] = supports_padded_decoding(network, self.hardware, tokens[:16])
        return self._shared_cache["padded decoding"]

    def _build_generation_state(self, prompt: Tokens) -> GenerationState:
        return GenerationState(prompt, prompt, len(prompt))

    def _pad_sequences(self, rows: Sequence[Tokens]) -> Tensor:
        return pad_sequences(rows, self.device)


class CausalLanguageTask(ModelTask[LanguageModel, Sequence[Example]]):
    """Decoder-only models, with prompts and responses as data."""

    name = LanguageModel.task_name
    model_class = LanguageModel
    metrics = ("token-accuracy", "exact-match", "loss", "mathqa", "mbpp")

    def matches_adapter(self, base_config: Any, adapter: Adapter | None) -> bool:
        from transformers.models.auto import modeling_auto as auto

        has_encoder = base_config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or base_config.is_encoder_decoder
        is_causal = base_config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not has_encoder
        return is_causal or has_text_decoder(base_config)

    def load_model(
        self, name: str, revision: str | None = None, compute: Compute | None = None, adapter: Adapter | None = None
    ) -> LanguageModel:
        return self.model_class(name, revision, compute, vocabulary=None if adapter is None else adapter.vocabulary)

    def read_examples(self, source: str | Path, columns: Columns = (None, None)) -> Loaded[Sequence[Example]]:
        return read_examples(source, prompt_column=columns[0], answer_column=columns[1])

    def default_metric(self, examples: Sequence[Example]) -> str:
        if all(example.choices for example in examples):
            return "mathqa"
        if all(example.tests for example in examples):
            return "mbpp"
        word_count = statistics.median(count_words(example.response) for example in examples)
        return "exact-match" if word_count <= MAX_EXACT_MATCH_WORDS else "token-accuracy"


def _load_generative_config(name: str, revision: str | None) -> Any:
    config = load_config(name, revision)
    for architecture in config.architectures or ():
        if architecture.endswith(CLASSIFIER_ARCHITECTURES):
            raise LorascopeError(
                f"{name} is a classifier ({architecture}), which lorascope cannot run; use a base that generates "
                "text. 'lorascope inspect' still checks an adapter's files."
            )
    is_bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional and not config.is_encoder_decoder:
        raise LorascopeError(
            f"{name} is a {config.model_type} model with use_bidirectional_attention, whose responses lorascope "
            "cannot score; use a causal base. 'lorascope inspect' still checks an adapter's files."
        )
    return config
