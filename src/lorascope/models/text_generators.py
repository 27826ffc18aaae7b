"""Text generators for synthetic data: a local model, or an OpenAI-compatible chat endpoint."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol

from lorascope.errors import LorascopeError, import_extra
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.runtime.progress import log, track_progress
from lorascope.runtime.urls import USER_AGENT, create_http_client, validate_endpoint
from lorascope.settings import Compute

KEY_VARIABLE = "LORASCOPE_API_KEY"
CONCURRENT_REQUESTS = 4
TIMEOUT_SECONDS = 120
# A reasoning model's token limit covers its reasoning as well as its reply.
REASONING_TOKENS = 8192
INLINE_REASONING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


class TextGenerator(Protocol):
    name: str

    def generate_texts(
        self, prompts: Sequence[str], *, max_tokens: int, temperature: float, seed: int
    ) -> list[str]: ...


class LocalTextGenerator:
    def __init__(self, name: str, compute: Compute | None = None) -> None:
        self.name = name
        self._compute = compute

    @cached_property
    def _model(self) -> LanguageModel:
        return LanguageModel(self.name, compute=self._compute)

    def generate_texts(self, prompts: Sequence[str], *, max_tokens: int, temperature: float, seed: int) -> list[str]:
        if not prompts:
            return []
        return self._model.generate(prompts, max_new_tokens=max_tokens, temperature=temperature, seed=seed)


class EndpointTextGenerator:
    """Calls only the URL that it is given. The openai client backs off on 429 and obeys Retry-After."""

    def __init__(self, model: str, url: str) -> None:
        api_key = validate_endpoint(url, KEY_VARIABLE)
        self.name = f"{model} at {url}"
        self._model = model
        self._url = url
        self._openai = import_extra("openai", "hosted")
        self._rejected_parameters = set[str]()
        self._reasoning_tokens = 0

        class Client(self._openai.OpenAI):  # type: ignore[name-defined]
            """The stock headers include OPENAI_* variables, which hold another provider's secrets."""

            @property
            def default_headers(self) -> dict[str, str]:
                return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": USER_AGENT}

        self._client = Client(
            base_url=url,
            api_key=api_key or "none",
            http_client=create_http_client(url, TIMEOUT_SECONDS),
            max_retries=4,
            timeout=TIMEOUT_SECONDS,
        )

    def generate_texts(self, prompts: Sequence[str], *, max_tokens: int, temperature: float, seed: int) -> list[str]:
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            futures = [
                pool.submit(self._generate_response, p, max_tokens, temperature, seed + i)
                for i, p in enumerate(prompts)
            ]
            return [future.result() for future in track_progress(futures, "Querying the endpoint")]
        finally:
            pool.shutdown(cancel_futures=True)

    def _generate_response(self, prompt: str, max_tokens: int, temperature: float, seed: int) -> str:
        reasoning_tokens = self._reasoning_tokens
        token_limit = max_tokens + reasoning_tokens
        try:
            choice = self._create_completion(prompt, token_limit, temperature, seed).choices[0]
            text = INLINE_REASONING.sub("", choice.message.content or "").strip()
        except (self._openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError) as error:
            # The server's message is omitted, since it may repeat the API key.
            cause = f"status {error.status_code}" if hasattr(error, "status_code") else type(error).__name__
            raise LorascopeError(
                f"{self._url} gave no chat completion ({cause}); check the URL, the model's name and {KEY_VARIABLE}."
            ) from None
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            raise LorascopeError(f"{self.name} refused or filtered the prompt {prompt[:80]!r}; choose another model.")
        if text or choice.finish_reason != "length":
            return text
        if reasoning_tokens:
            raise LorascopeError(
                f"{self.name} was truncated at the limit of {token_limit:,} tokens before its reply began; choose a "
                "model that reasons less."
            )
        self._reasoning_tokens = REASONING_TOKENS
        return self._generate_response(prompt, max_tokens, temperature, seed)

    def _create_completion(self, prompt: str, token_limit: int, temperature: float, seed: int) -> Any:
        """Return the chat completion, retrying without each parameter that the server rejects by name.

        Reasoning models reject max_tokens and temperature, and other servers ignore max_completion_tokens.
        """
        parameters = {"max_tokens": token_limit, "temperature": temperature, "seed": seed}
        while True:
            accepted = {name: value for name, value in parameters.items() if name not in self._rejected_parameters}
            renamed = {} if "max_tokens" in accepted else {"max_completion_tokens": token_limit}
            try:
                messages = [{"role": "user", "content": prompt}]
                return self._client.chat.completions.create(model=self._model, messages=messages, **accepted, **renamed)
            except self._openai.BadRequestError as error:
                rejected = {name for name in accepted if name in (error.param or error.message)}
                if not rejected:
                    raise
                self._rejected_parameters |= rejected
                log.warning("%s rejects %s; retrying without it", self.name, " and ".join(sorted(rejected)))


def create_text_generator(model: str, endpoint: str | None = None, compute: Compute | None = None) -> TextGenerator:
    return EndpointTextGenerator(model, endpoint) if endpoint else LocalTextGenerator(model, compute)
