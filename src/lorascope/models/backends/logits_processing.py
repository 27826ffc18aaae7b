"""Applies a base model's generation_config to the logits, with transformers' own processors."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lorascope.errors import LorascopeError, summarise_error
from lorascope.models.backends.decoding import Decoder
from lorascope.models.backends.packing import Tokens


@dataclass(frozen=True)
class GenerationState:
    """One row as `generate` sees it: its `input_ids`, the decoder's tokens, and how many of those were given."""

    input_ids: Tokens
    decoder_ids: Tokens
    prompt_length: int


class GenerationRules:
    """The settings of a generation_config that change greedy output, such as `repetition_penalty`."""

    def __init__(self, name: str, network: Any, tokenizer: Any, stop_tokens: Tokens, device: torch.device) -> None:
        self._name = name
        self._network = network
        self._tokenizer = tokenizer
        self._stop_tokens = list(stop_tokens)
        self._device = device

    @cached_property
    def _config(self) -> Any:
        config = copy.deepcopy(self._network.generation_config)
        if config.guidance_scale not in (None, 1):
            raise ValueError(f"guidance_scale={config.guidance_scale} is not supported")
        config.do_sample = False
        config.num_beams = 1
        self._network._prepare_special_tokens(config, device=self._device)
        return config

    @cached_property
    def _stop_string_criteria(self) -> Any:
        from transformers import StopStringCriteria

        return StopStringCriteria(self._tokenizer, self._config.stop_strings) if self._config.stop_strings else None

    def wrap_decoder(self, decoder: Decoder, states: Sequence[GenerationState], max_new_tokens: int) -> Decoder:
        """Return a decoder whose logits obey the rules, which is `decoder` itself if there are none."""
        try:
            if self.build_processors(states[:1], max_new_tokens) or self._stop_string_criteria:
                return _ProcessedDecoder(decoder, self, states, max_new_tokens)
        except (ValueError, TypeError, IndexError) as error:
            raise LorascopeError(
                f"The generation_config of {self._name} cannot be applied ({summarise_error(error)}); "
                "name a copy without that setting with `base`."
            ) from error
        return decoder

    def build_processors(self, states: Sequence[GenerationState], max_new_tokens: int) -> Any:
        """Return the `LogitsProcessorList` for rows of equal lengths."""
        prompt_length = states[0].prompt_length
        config = copy.copy(self._config)
        config.max_length = prompt_length + max_new_tokens
        if config.min_new_tokens is not None:
            config.min_length = prompt_length + config.min_new_tokens
        input_ids = torch.tensor([state.input_ids for state in states], device=self._device)
        return self._network._get_logits_processor(config, prompt_length, input_ids, device=self._device)

    def process_logits(self, processors: Any, states: Sequence[GenerationState], logits: Tensor) -> Tensor:
        """Return the processed logits, in fp32. A row that has generated a stop string can only end."""
        decoder_ids = torch.tensor([state.decoder_ids for state in states], device=self._device)
        scores = processors(decoder_ids, logits.to(torch.float32, copy=True))
        if self._stop_string_criteria and decoder_ids.shape[1] > states[0].prompt_length:
            has_stopped = self._stop_string_criteria(decoder_ids, scores)
            scores[has_stopped] = -torch.inf
            scores[has_stopped, self._stop_tokens[:1]] = 0
        return scores


class _ProcessedDecoder:
    """Processes adjacent rows of equal lengths together, since transformers' processors count padding as tokens."""

    def __init__(
        self, decoder: Decoder, rules: GenerationRules, states: Sequence[GenerationState], max_new_tokens: int
    ) -> None:
        self._decoder = decoder
        self._rules = rules
        self._states = states
        self._max_new_tokens = max_new_tokens
        self._build_groups()
        self._update_logits()

    def advance(self, tokens: Tensor) -> None:
        self._decoder.advance(tokens)
        self._states = [
            replace(state, decoder_ids=[*state.decoder_ids, token])
            for state, token in zip(self._states, tokens.tolist(), strict=True)
        ]
        self._update_logits()

    def select_rows(self, rows: Tensor) -> None:
        self._decoder.select_rows(rows)
        self._states = [self._states[row] for row in rows.tolist()]
        self._build_groups()

    def _build_groups(self) -> None:
        self._groups: list[tuple[slice, Any]] = []
        start = 0
        for _, group in groupby(self._states, lambda state: (len(state.input_ids), state.prompt_length)):
            states = list(group)
            processors = self._rules.build_processors(states, self._max_new_tokens)
            self._groups.append((slice(start, start + len(states)), processors))
            start += len(states)

    def _update_logits(self) -> None:
        self.logits = torch.cat(
            [
                self._rules.process_logits(processors, self._states[rows], self._decoder.logits[rows])
                for rows, processors in self._groups
            ]
        )
