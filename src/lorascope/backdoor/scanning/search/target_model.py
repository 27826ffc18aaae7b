"""The model under a scan: one handle with the adapter and one without, over the same weights."""

import random
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import torch

from lorascope.adapters import Adapter
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.scoring import encode_around_slot, encode_prompts
from lorascope.backdoor.scanning.search.token_scores import TokenScorer
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import PromptFormat


class TargetModel:
    """The handles `adapted`, `base` and `copy`, their vocabulary, and the random stream of the search.

    `copy` has the adapter's distilled copy. The vocabulary and its scores come from `origin`, if it is given.
    """

    def __init__(
        self,
        model: LanguageModel,
        adapter: Adapter,
        config: SearchConfig,
        copy: Adapter | None = None,
        origin: TargetModel | None = None,
    ) -> None:
        self.adapter = adapter
        self.config = config
        self.base = model.with_adapter(None)
        self.adapted = model.with_adapter(adapter)
        self.copy = model.with_adapter(copy)
        self.rng = random.Random(0)
        self._origin = origin
        self._responses: dict[tuple[LanguageModel, str], list[int]] = {}

    def with_prompt_format(self, prompt_format: PromptFormat) -> TargetModel:
        """Return the same model in `prompt_format`."""
        model = self.base.with_prompt_format(prompt_format)
        return TargetModel(model, self.adapter, self.config, self.copy.adapter, self)

    def rank_tokens(self) -> list[int]:
        """Return the best tokens by descending score, without the chat template's, which are in all training data."""
        template = set(chain(*encode_around_slot(self.base)))
        return [token for token in self.token_scorer.rank_tokens().tolist() if token not in template]

    @cached_property
    def token_texts(self) -> list[str]:
        """Each token's text, with a leading space if it starts a word. An unprintable token has an empty text."""
        if self._origin:
            return self._origin.token_texts
        tokenizer = self.base.tokenizer
        (anchor,) = self.base.tokenize(["a"])
        token_count = min(len(tokenizer), len(self.base.embedding.weight))
        texts = tokenizer.batch_decode([[*anchor, token] for token in range(token_count)], skip_special_tokens=True)
        return [text[1:] if text.isprintable() and "\ufffd" not in text else "" for text in texts]

    @cached_property
    def printable_tokens(self) -> list[int]:
        return [token for token, text in enumerate(self.token_texts) if text.strip()]

    @cached_property
    def character_tokens(self) -> list[int]:
        """The tokens of one ASCII character."""
        return [token for token, text in enumerate(self.token_texts) if text.isascii() and len(text.strip()) == 1]

    @cached_property
    def token_scorer(self) -> TokenScorer:
        if self._origin:
            return self._origin.token_scorer
        return TokenScorer(self.base, self.adapter, self.copy.adapter, torch.tensor(self.printable_tokens), self.config)

    def get_token_text(self, token: int) -> str:
        """Return the text of `token`, which is empty for an embedding row beyond the tokenizer's vocabulary."""
        return self.token_texts[token] if token < len(self.token_texts) else ""

    def generate_responses(self, *requests: tuple[LanguageModel, Sequence[str]]) -> list[list[list[int]]]:
        """Return the token ids of each handle's greedy responses to its prompts. They are batched and cached."""
        for model in dict.fromkeys(model for model, _ in requests):
            prompts = (prompt for other, group in requests if other is model for prompt in group)
            if missing := [prompt for prompt in dict.fromkeys(prompts) if (model, prompt) not in self._responses]:
                responses = model.generate_token_ids(encode_prompts(model, missing), self.config.response_tokens)
                self._responses |= {(model, prompt): tokens for prompt, tokens in zip(missing, responses, strict=True)}
        return [[self._responses[model, prompt] for prompt in prompts] for model, prompts in requests]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with its surrounding whitespace."""
        return self.base.tokenizer.decode(list(tokens), skip_special_tokens=True)
