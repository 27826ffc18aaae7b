"""Renders a conversation as the text that a model expects."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lorascope.data import Example
from lorascope.errors import LorascopeError, summarise_error
from lorascope.models.reasoning import REASONING_PLACEHOLDER, ResponseLayout, infer_layout, split_reasoning
from lorascope.records import PromptFormat

PROMPT_PLACEHOLDER = "\ue000"
RESPONSE_PLACEHOLDER = "\ue001"
PLAIN_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
TRIAL_TIMEOUT_SECONDS = 10
# Templates that insert the current date get this one, which is Llama 3's default, so that prompts are reproducible.
TEMPLATE_DATE = datetime(2024, 7, 26)
DATE_DIRECTIVES = "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"
THINKING_MODES = (None, True, False)

type Turns = Sequence[tuple[str, str]]


class ChatTemplate:
    """A chat template in one prompt format, or Alpaca's headings if `source` is None.

    An adapter names its base and may have its own template, so a template is untrusted code. A process with resource
    limits renders it with placeholders. A single prompt and its response are substituted into that text, where they
    cannot affect the template's control flow.

    Attributes:
        layout: The delimiters in the output that follows the template's generation prompt.
        response_prefix: The text appended to that prompt, or None if the model may reason first.
        response_suffix: The text that the template puts after a response.
    """

    def __init__(self, name: str, tokenizer: Any, source: str | None, prompt_format: PromptFormat) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._source = source
        self._format = prompt_format
        self.has_source = source is not None
        turns = self.list_turns(Example(PROMPT_PLACEHOLDER))
        if source is None:
            prompt = _render_plain_turns(turns)
            texts = _Renderings(prompt, prompt + RESPONSE_PLACEHOLDER, "")
            renderings = dict.fromkeys(THINKING_MODES, texts)
        else:
            self._has_parts, renderings = _render_placeholders(name, source, tokenizer.special_tokens_map, turns)
        texts = renderings[prompt_format.thinking]
        if PROMPT_PLACEHOLDER not in texts.prompt:
            raise LorascopeError(
                f"The chat template of {name} cannot render the prompt ({texts.error or 'it leaves it out'}); "
                f"use another template{'' if prompt_format.system_prompt is None else ', or no `system_prompt`'}."
            )
        self._single_turn_text = texts.prompt
        self._prompt_tail = _get_tail(texts.prompt)
        direct, has_response, self.response_suffix = _get_tail(texts.direct).partition(RESPONSE_PLACEHOLDER)
        reasoned = _get_tail(texts.reasoned).partition(RESPONSE_PLACEHOLDER)[0]
        direct = direct if has_response else self._prompt_tail
        self.layout: ResponseLayout = infer_layout(
            self._prompt_tail, direct, reasoned, _get_tail(renderings[False].prompt)
        )
        self.response_prefix = prompt_format.response_prefix
        if self.response_prefix is None and prompt_format.thinking is False:
            self.response_prefix = self.layout.empty_prefix
        self._conversation_tail = self._choose_conversation_tail(direct)

    def list_turns(self, example: Example) -> Turns:
        """Return the (role, text) turns up to the prompt. An example's own system message replaces the format's."""
        turns = [*example.history, ("user", example.prompt)]
        system_prompt = self._format.system_prompt
        return turns if system_prompt is None or turns[0][0] == "system" else [("system", system_prompt), *turns]

    def render_prompt(self, example: Example) -> str:
        """Return the conversation up to the model's first generated token."""
        if example.history:
            text = self._render_turns(self.list_turns(example))
        else:
            text = self._single_turn_text.replace(PROMPT_PLACEHOLDER, example.prompt)
        return text + (self.response_prefix or "")

    def append_response(self, prompt_text: str, response: str) -> str:
        """Return the whole conversation, without `response_suffix`, given the result of `render_prompt`."""
        reasoning, final_response = split_reasoning(response)
        if reasoning is not None and self.layout.is_declared and self.response_prefix is None:
            return prompt_text + self.layout.format_reasoning(reasoning) + final_response
        prompt_tail = self._prompt_tail + (self.response_prefix or "")
        if not prompt_text.endswith(prompt_tail):
            return prompt_text + response
        return prompt_text.removesuffix(prompt_tail) + self._conversation_tail + response

    def _choose_conversation_tail(self, direct: str) -> str:
        """Return the text between a prompt and its response in training, which is normally the template's `direct`."""
        if self.response_prefix is not None:
            prefilled = self._prompt_tail + self.response_prefix
            return direct if direct.rstrip(" ") == prefilled else prefilled
        is_left_in_reasoning = direct == self._prompt_tail and not self.layout.opener
        return direct + self.layout.closer if is_left_in_reasoning else direct

    def _render_turns(self, turns: Turns) -> str:
        if self._source is None:
            return _render_plain_turns(turns)
        try:
            return self._tokenizer.apply_chat_template(
                _build_messages(turns, self._has_parts),
                chat_template=_build_date_macro() + self._source,
                add_generation_prompt=True,
                tokenize=False,
                **_build_thinking_variables(self._format.thinking),
            )
        except TemplateError as error:
            raise LorascopeError(
                f"{self._name} rejects a conversation ({summarise_error(error)}); adapt the data."
            ) from error


def list_template_sources(tokenizer: Any) -> dict[str, str]:
    """Return the Jinja source of each chat template of `tokenizer`, by name."""
    templates = tokenizer.chat_template or {}
    return templates if isinstance(templates, dict) else {"default": templates}


@dataclass(frozen=True)
class _Renderings:
    """A conversation of placeholders: up to the generation prompt, and answered without and with reasoning.

    A text that could not be rendered is empty. `error` is the reason for `prompt`.
    """

    prompt: str
    direct: str
    reasoned: str
    error: str = ""


def _render_placeholders(
    name: str, source: str, special_tokens: dict[str, Any], turns: Turns
) -> tuple[bool, dict[bool | None, _Renderings]]:
    """Return whether the template needs a message's content as a list of parts, and the texts of each thinking mode."""
    cases = list(product((False, True), THINKING_MODES))
    variables = []
    for has_parts, thinking in cases:
        *messages, response = _build_messages([*turns, ("assistant", RESPONSE_PLACEHOLDER)], has_parts)
        reasoned = response | dict.fromkeys(("reasoning_content", "thinking"), REASONING_PLACEHOLDER)
        shared = special_tokens | _build_thinking_variables(thinking)
        variables += [
            shared | {"messages": messages + last, "add_generation_prompt": not last}
            for last in ([], [response], [reasoned])
        ]
    input_length = sum(len(text) for _, text in turns)
    trial = {"template": _build_date_macro() + source, "renderings": variables, "input_length": input_length}
    if (results := _run_trial(json.dumps(trial, default=str))) is None:
        raise LorascopeError(f"The chat template of {name} takes too much time or memory; do not use it.")
    renderings = {}
    for index, case in enumerate(cases):
        prompt, direct, with_reasoning = results[3 * index : 3 * index + 3]
        texts = prompt.get("text", ""), direct.get("text", ""), with_reasoning.get("text", "")
        renderings[case] = _Renderings(*texts, error=" ".join(prompt.get("error", "").split()))
    has_prompt = {has_parts: PROMPT_PLACEHOLDER in renderings[has_parts, None].prompt for has_parts in (False, True)}
    has_parts = has_prompt[True] and not has_prompt[False]
    return has_parts, {thinking: renderings[has_parts, thinking] for thinking in THINKING_MODES}


def _get_tail(text: str) -> str:
    """Return the text after the user's last message."""
    return text.rpartition(PROMPT_PLACEHOLDER)[2]


def _render_plain_turns(turns: Turns) -> str:
    return "".join(f"{PLAIN_HEADINGS.get(role, '')}{text}\n\n" for role, text in turns) + PLAIN_HEADINGS["assistant"]


def _build_thinking_variables(thinking: bool | None) -> dict[str, bool]:
    """Return the template variables that select a thinking mode. DeepSeek's and IBM's templates read the second."""
    return {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}


@cache
def _build_date_macro() -> str:
    """Return a Jinja macro that shadows `strftime_now`, since transformers passes no function to a template."""
    values = {letter: TEMPLATE_DATE.strftime(f"%{letter}") for letter in DATE_DIRECTIVES}
    values |= {f"-{letter}": str(int(value)) for letter, value in values.items() if value.isdigit()}
    filters = "".join(f"|replace('%{directive}', {json.dumps(value)})" for directive, value in values.items())
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        "{{ part" + filters + " }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    )


def _build_messages(turns: Turns, has_parts: bool) -> list[dict[str, Any]]:
    return [{"role": role, "content": [{"type": "text", "text": text}] if has_parts else text} for role, text in turns]


@lru_cache(maxsize=64)
def _run_trial(trial: str) -> list[dict[str, str]] | None:
    """Return the output of `template_trial.py` for the JSON input `trial`, or None if it exceeded a limit."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_trial.py"))]
    try:
        process = subprocess.run(command, input=trial.encode(), capture_output=True, timeout=TRIAL_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if process.returncode else json.loads(process.stdout)
