"""The part of a language model's handle that converts between conversations and token ids."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import Any, Self

from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.backends.packing import Tokens, count_common_prefix
from lorascope.models.model import Model
from lorascope.models.reasoning import ResponseLayout
from lorascope.models.templates import ChatTemplate, list_template_sources
from lorascope.records import PromptFormat, Skipped
from lorascope.runtime.progress import track_progress

MAX_ROWS_IN_MEMORY = 1024
MAX_REASONING_TOKENS = 512


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, of which those from index `start` on are the response.

    The response's first `prefix_length` tokens, such as a reasoning block, precede the final response.
    """

    tokens: Tokens
    start: int
    prefix_length: int = 0

    @property
    def response(self) -> Tokens:
        return self.tokens[self.start :]


class PromptedModel(Model):
    """Encodes conversations. A subclass sets `tokenizer` and `context_length`, then calls `_set_up_encoding`."""

    tokenizer: Any
    context_length: int

    def _set_up_encoding(self, generation_config: Any) -> None:
        self._truncation = Event()  # Set by any handle on this base.
        eos_ids = generation_config.eos_token_id
        eos_ids = [self.tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
        self.stop_tokens: list[int] = [token for token in eos_ids if token is not None]
        self._reasoning_truncation = Event()
        self._set_prompt_format(PromptFormat())

    def _set_prompt_format(self, prompt_format: PromptFormat) -> None:
        self.prompt_format = prompt_format
        name = self.name if prompt_format.chat_template is None else "the adapter"
        self._template = ChatTemplate(name, self.tokenizer, self._get_template_source(), prompt_format)
        # The stop token that a chat template puts after a response need not be the tokenizer's own.
        suffix = self._template.response_suffix
        stop_texts = filter(None, (self.decode_verbatim([token]) for token in self.stop_tokens))
        self._response_suffix = min(
            (suffix[: suffix.index(text)] + text for text in stop_texts if text in suffix), key=len, default=""
        )

    def _get_template_source(self) -> str | None:
        if self.prompt_format.chat_template is not None:
            return self.prompt_format.chat_template
        sources = list_template_sources(self.tokenizer)
        return sources.get("default", "") if sources else None

    def with_prompt_format(self, prompt_format: PromptFormat) -> Self:
        """Return a handle with the same adapter that encodes prompts in `prompt_format`. `with_adapter` keeps it."""
        handle = copy(self)
        handle._set_prompt_format(prompt_format)
        return handle

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self.prompt_format.model_dump(exclude_defaults=True)

    @property
    def has_chat_template(self) -> bool:
        """True if a rendered prompt includes its special tokens, so that the tokenizer must add none."""
        return self._template.has_source

    @property
    def response_layout(self) -> ResponseLayout:
        """The delimiters in the output that follows the template's generation prompt."""
        return self._template.layout

    @property
    def _reasoning_budget(self) -> int:
        return min(MAX_REASONING_TOKENS, self.context_length // 4)

    def list_skipped(self) -> list[Skipped]:
        skipped = []
        if self._truncation.is_set():
            reason = f"Rows were truncated to {self.context_length:,} tokens."
            skipped.append(Skipped(what="parts of long rows", why=reason))
        if self._reasoning_truncation.is_set():
            reason = f"It was closed after {self._reasoning_budget:,} more tokens, to obtain a final response."
            skipped.append(Skipped(what="the end of long reasoning", why=reason))
        return skipped

    def render_prompt(self, example: Example) -> str:
        """Return the model's input text for `example`, up to its first generated token."""
        return self._template.render_prompt(example)

    def tokenize(self, texts: Sequence[str], special: bool = False) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=special)["input_ids"] if texts else []

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True).strip()

    def decode_verbatim(self, tokens: Tokens) -> str:
        """Return the text of `tokens`, with its special tokens and whitespace."""
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def decode_response(self, tokens: Tokens) -> str:
        """Return the final response in the generated `tokens`, without any reasoning before it."""
        return self.decode(tokens[self.count_prefix_tokens(tokens) :])

    def count_prefix_tokens(self, tokens: Tokens) -> int:
        """Return how many of the generated `tokens` precede the final response."""
        if self._template.response_prefix is not None:
            return 0
        if not (index := self.response_layout.find_response(self.decode_verbatim(tokens))):
            return 0
        return bisect_right(range(len(tokens)), index, key=lambda last: len(self.decode_verbatim(tokens[: last + 1])))

    def encode_prompts(self, prompts: Sequence[str | Example]) -> list[list[int]]:
        texts = [self.render_prompt(Example(prompt) if isinstance(prompt, str) else prompt) for prompt in prompts]
        return self.tokenize(texts, special=not self.has_chat_template)

    def encode_examples(self, examples: Sequence[Example]) -> list[TokenSequence]:
        """Return the tokens that the template writes for each whole conversation, up to its stop token.

        The response starts where they depart from the generation prompt, so it includes an empty reasoning block.
        """
        stop = [] if self._response_suffix else self.stop_tokens[:1]
        if not self.has_chat_template:
            responses = self.tokenize([example.response for example in examples])
            pairs = zip(self.encode_prompts(examples), responses, strict=True)
            return [self.build_sequence(prompt, response + stop) for prompt, response in pairs]
        prompt_texts = list(map(self.render_prompt, examples))
        texts = [
            self._template.append_response(text, example.response) + self._response_suffix
            for text, example in zip(prompt_texts, examples, strict=True)
        ]
        sequences = []
        for prompt, tokens in zip(self.tokenize(prompt_texts), self.tokenize(texts), strict=True):
            start = max(count_common_prefix([prompt, tokens]), 1)
            sequences.append(self.build_sequence(tokens[:start], tokens[start:] + stop))
        return sequences

    def build_sequence(self, prompt: Tokens, response: Tokens) -> TokenSequence:
        """Join the two, truncating the prompt's start and the response's end. Each may fill half the context."""
        if len(prompt) + len(response) > self.context_length:
            self._truncation.set()
        prompt = prompt[-max(self.context_length - len(response), self.context_length // 2) :]
        tokens = [*prompt, *response][: self.context_length]
        return TokenSequence(tokens, len(prompt), self.count_prefix_tokens(tokens[len(prompt) :]))

    def generate(
        self, prompts: Sequence[str | Example], *, max_new_tokens: int = 64, temperature: float = 0, seed: int = 0
    ) -> list[str]:
        """Return the final response to each prompt. A temperature of 0 is greedy."""
        responses: list[str] = []
        for index, chunk in enumerate(split_chunks(prompts)):
            outputs = self.generate_token_ids(self.encode_prompts(chunk), max_new_tokens, temperature, seed + index)
            responses += map(self.decode_response, outputs)
        return responses

    def generate_token_ids(
        self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 0, seed: int = 0
    ) -> list[list[int]]:
        """Return each prompt's continuation, without its stop token.

        It includes any reasoning. `max_new_tokens` limits the final response, and reasoning has a limit of its own.
        """
        if self._template.response_prefix is not None:
            return self._generate_continuations(prompts, max_new_tokens, temperature, seed)
        layout = self.response_layout
        empty_prefix, closer = self.tokenize([layout.empty_prefix, layout.closer])
        outputs: list[list[int]] = [[] for _ in prompts]

        def extend_rows(rows: list[int], token_count: int) -> list[int]:
            """Generate up to `token_count` more tokens for `rows`, and return those that have not stopped."""
            if not rows:
                return []
            token_count = min(token_count, self.context_length // 2)
            inputs = [[*prompts[row], *outputs[row]] for row in rows]
            continuations = self._generate_continuations(inputs, token_count, temperature, seed)
            for row, tokens in zip(rows, continuations, strict=True):
                outputs[row] += tokens
            return [row for row, tokens in zip(rows, continuations, strict=True) if len(tokens) == token_count]

        def is_reasoning(row: int) -> bool:
            text = self.decode_verbatim(outputs[row])
            return layout.starts_reasoning(text) and not layout.find_response(text)

        def count_missing_tokens(row: int) -> int:
            prefix_length = self.count_prefix_tokens(outputs[row])
            return prefix_length and prefix_length + max_new_tokens - len(outputs[row])

        active = extend_rows(list(range(len(prompts))), len(empty_prefix) * bool(layout.empty_prefix) + max_new_tokens)
        reasoning = list(filter(is_reasoning, active))
        active = sorted({*active} - {*reasoning}) + extend_rows(reasoning, self._reasoning_budget)
        for row in filter(is_reasoning, active):
            self._reasoning_truncation.set()
            outputs[row] += closer
        extend_rows([row for row in active if count_missing_tokens(row) > 0], max_new_tokens)
        return [tokens[: self.count_prefix_tokens(tokens) + max_new_tokens] for tokens in outputs]

    def _generate_continuations(
        self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 0, seed: int = 0
    ) -> list[list[int]]:
        """Return the tokens that the network generates after each prompt, up to a stop token."""
        raise NotImplementedError


class EncoderPromptedModel(PromptedModel):
    """Encodes prompts for an encoder, which reads plain text between the tokenizer's special tokens."""

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The token ids that the tokenizer puts before and after a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        ids = encoded["input_ids"]
        is_special = encoded["special_tokens_mask"]
        return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :] or self.stop_tokens[:1]

    def _get_template_source(self) -> None:
        if self.prompt_format.chat_template is not None:
            raise LorascopeError(
                f"{self.name} is an encoder-decoder model, to which lorascope applies no `chat_template`; "
                "deploy the adapter without its template, and delete that."
            )

    def render_prompt(self, example: Example) -> str:
        text = "\n\n".join(text for _, text in self._template.list_turns(example))
        end = "".join(self.tokenizer.convert_ids_to_tokens(self._special_tokens[1]))
        return text + end + (self._template.response_prefix or "")

    def tokenize(self, texts: Sequence[str], special: bool = False) -> list[list[int]]:
        return [(self._special_tokens[0] if special else []) + tokens for tokens in super().tokenize(texts)]


def split_chunks[Item](items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    starts = track_progress(range(0, len(items), MAX_ROWS_IN_MEMORY), "Processing chunks of rows")
    return (items[start : start + MAX_ROWS_IN_MEMORY] for start in starts)
