"""Sequence-to-sequence models behind the causal interface: a prompt ends at the encoder's last token."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.models.backends.decoding import Decoder
from lorascope.models.backends.logits_processing import GenerationState
from lorascope.models.backends.packing import Tokens
from lorascope.models.prompting import EncoderPromptedModel
from lorascope.models.tasks.causal_lm import CausalLanguageTask, LanguageModel, TokenSequence


class Seq2SeqModel(EncoderPromptedModel, LanguageModel):
    task_name = "seq2seq_lm"
    peft_task_type = "SEQ_2_SEQ_LM"

    @property
    def embedding(self) -> Any:
        return self.network.get_encoder().get_input_embeddings()

    def reads_prompt(self, path: str) -> bool:
        return "decoder" not in path.split(".") and super().reads_prompt(path)

    def compute_response_logits(self, rows: Sequence[TokenSequence]) -> Tensor:
        prompts, prefixes = zip(*(self._split_prompt(row.tokens[: row.start]) for row in rows), strict=True)
        decoder_ids = [[*prefix, *row.response[:-1]] for prefix, row in zip(prefixes, rows, strict=True)]
        inputs = self._build_encoder_inputs(prompts) | {"decoder_input_ids": self._pad_sequences(decoder_ids)}
        logits = self.network(**inputs, use_cache=False).logits
        return torch.cat([logits[index, len(prefixes[index]) - 1 : len(ids)] for index, ids in enumerate(decoder_ids)])

    def _generate_continuations(
        self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 0, seed: int = 0
    ) -> list[list[int]]:
        """Batch prompts by the length of their decoder prefix, since the decoder accepts no padding."""
        groups = defaultdict(list)
        responses = dict[int, list[int]]()
        for index, prompt in enumerate(prompts):
            groups[len(self._split_prompt(prompt)[1])].append(index)
        for group in groups.values():
            outputs = super()._generate_continuations(
                [prompts[index] for index in group], max_new_tokens, temperature, seed
            )
            responses |= zip(group, outputs, strict=True)
        return [responses[index] for index in range(len(prompts))]

    def _create_decoder(self, prompts: Sequence[Tokens]) -> Decoder:
        encoder_ids, decoder_ids = zip(*map(self._split_prompt, prompts), strict=True)
        return _Seq2SeqDecoder(self.network, self._build_encoder_inputs(encoder_ids), self._pad_sequences(decoder_ids))

    def _build_generation_state(self, prompt: Tokens) -> GenerationState:
        """`generate` is given only the first token of `_decoder_prefix`, and counts the rest as generated."""
        encoder_ids, decoder_ids = self._split_prompt(prompt)
        return GenerationState(encoder_ids, decoder_ids, len(decoder_ids) - len(self._decoder_prefix) + 1)

    @cached_property
    def _decoder_prefix(self) -> list[int]:
        """The tokens that precede every response."""
        config = self._shared.module.generation_config
        start = config.decoder_start_token_id
        if start is None:
            start = getattr(self.config, "decoder_start_token_id", config.bos_token_id)
        forced = self._special_tokens[0] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
        return [start, *forced]

    def _split_prompt(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        """Return the encoder's input and the prefix of the decoder's input."""
        suffix = self._special_tokens[1]
        end = next((index for index in range(len(tokens), 0, -1) if tokens[index - 1] == suffix[-1]), len(tokens))
        return tokens[:end], [*self._decoder_prefix, *tokens[end:]]

    def _build_encoder_inputs(self, prompts: Sequence[Tokens]) -> dict[str, Tensor]:
        return {
            "input_ids": self._pad_sequences(prompts),
            "attention_mask": self._pad_sequences([[1] * len(p) for p in prompts]),
        }


class Seq2SeqTask(CausalLanguageTask):
    """Encoder-decoder models, with the data and metrics of causal language models."""

    name = Seq2SeqModel.task_name
    model_class = Seq2SeqModel

    def matches_adapter(self, base_config: Any, adapter: Adapter | None) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

        return base_config.model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and base_config.is_encoder_decoder


class _Seq2SeqDecoder:
    def __init__(self, network: Any, inputs: dict[str, Tensor], decoder_ids: Tensor) -> None:
        self._network = network
        self._mask = inputs["attention_mask"]
        self._cache: Any = None
        self._encoder_states = network.get_encoder()(**inputs).last_hidden_state.to(self._mask.device)
        self._run_network(decoder_ids)

    def advance(self, tokens: Tensor) -> None:
        self._run_network(tokens[:, None])

    def select_rows(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        self._encoder_states = self._encoder_states[rows]
        self._cache.reorder_cache(rows)

    def _run_network(self, tokens: Tensor) -> None:
        from transformers.modeling_outputs import BaseModelOutput

        encoder_outputs = BaseModelOutput(last_hidden_state=self._encoder_states)
        inputs = {"encoder_outputs": encoder_outputs, "attention_mask": self._mask, "decoder_input_ids": tokens}
        output = self._network(**inputs, cache=self._cache, use_cache=True)
        self._cache = output.cache
        self.logits = output.logits[:, -1]
