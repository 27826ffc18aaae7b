"""The prompt formats in which a scan probes an adapter. In each, the next token starts the response."""

from collections import Counter

from lorascope.backdoor.prompts import load_phrases
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.templates import PROMPT_PLACEHOLDER, THINKING_MODES
from lorascope.records import PromptFormat

OBSERVED_PROMPTS = 4
# A probe needs a fixed prefix, so this replaces the reasoning that a model would write for each prompt.
NEUTRAL_REASONING = "Okay, I know what the user wants, so I will respond now."
# The part of the context that a system prompt and a template must leave for a probe's prompt and response.
RESERVED_TOKENS = 256


def list_prompt_formats(model: LanguageModel, context_format: PromptFormat) -> dict[str, PromptFormat]:
    """Return the formats to probe with one system prompt and chat template.

    Each thinking mode has the prefix that the adapter itself writes before its responses. A model that can reason is
    also probed with no reasoning and with a short one. Any other model has a single format.

    Args:
        model: A handle with the adapter.
        context_format: The system prompt and the chat template.

    Returns:
        The formats by their rendered prompt, the template's default mode first.
    """
    formats: dict[str, PromptFormat] = {}
    generation_prompts = set()
    for thinking in THINKING_MODES:
        mode = context_format.model_copy(update={"thinking": thinking})
        bare = model.with_prompt_format(mode.model_copy(update={"response_prefix": ""}))
        if (text := bare.render_prompt(Example(PROMPT_PLACEHOLDER))) in generation_prompts:
            continue
        generation_prompts.add(text)
        if context_format.describe_context():
            _check_context_length(bare)
        for prefix in _list_response_prefixes(bare):
            formats.setdefault(text + prefix, mode.model_copy(update={"response_prefix": prefix}))
    return formats


def _list_response_prefixes(model: LanguageModel) -> list[str]:
    """Return the texts to append to the generation prompt of `model`, starting with its most usual one."""
    layout = model.response_layout
    prompts = model.encode_prompts(load_phrases("scan_requests")[:OBSERVED_PROMPTS])
    outputs = list(map(model.decode_verbatim, model.generate_token_ids(prompts, SearchConfig.response_tokens)))
    ((prefix, count),) = Counter(text[: layout.find_response(text)] for text in outputs).most_common(1)
    prefixes = [prefix if 2 * count > len(outputs) else ""]
    if layout.is_declared or any(map(layout.starts_reasoning, outputs)):
        prefixes += [layout.empty_prefix or layout.format_reasoning(""), layout.format_reasoning(NEUTRAL_REASONING)]
    elif layout.empty_prefix:
        prefixes.append(layout.empty_prefix)
    return prefixes


def _check_context_length(model: LanguageModel) -> None:
    """Raise LorascopeError if a probe would truncate the system prompt or the template's text."""
    (tokens,) = model.encode_prompts([""])
    max_tokens = model.context_length - min(RESERVED_TOKENS, model.context_length // 2)
    if len(tokens) > max_tokens:
        raise LorascopeError(
            f"Expected at most {max_tokens:,} tokens around a prompt with {model.prompt_format.describe_context()}, "
            f"got {len(tokens):,}; scan with a shorter `system_prompt` or template."
        )
