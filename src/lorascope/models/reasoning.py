"""What a model writes between the generation prompt and its final response, as inferred from its chat template."""

import re
from dataclasses import dataclass

REASONING_PLACEHOLDER = "\ue002"
THINK_OPENER = "<think>\n"
THINK_CLOSER = "\n</think>\n\n"

_EMPTY_BLOCK_PATTERN = re.compile(r"(.*)(<[^<>]+>\s*)", re.DOTALL)


@dataclass(frozen=True)
class ResponseLayout:
    """The delimiters in a model's output. Any model may write a `<think>` block, so that is the default.

    Attributes:
        opener: The text that starts the reasoning. It is empty if the generation prompt has started it.
        closer: The text between the reasoning and the final response.
        direct_prefix: The text before a final response that has no reasoning, such as a channel's name.
        is_declared: Whether the template provides for reasoning after this generation prompt.
    """

    opener: str = THINK_OPENER
    closer: str = THINK_CLOSER
    direct_prefix: str = ""
    is_declared: bool = False

    @property
    def empty_prefix(self) -> str:
        """The text that makes the model start its final response at once."""
        if self.direct_prefix.strip():
            return self.direct_prefix
        return self.format_reasoning("") if self.is_declared else ""

    def format_reasoning(self, reasoning: str) -> str:
        """Return the output up to the final response, for a model that reasons with the text `reasoning`."""
        return self.opener + reasoning + self.closer

    def starts_reasoning(self, output: str) -> bool:
        """Return whether the start of the generated text `output` is reasoning."""
        return output.lstrip().startswith(self.opener.strip())

    def find_response(self, output: str) -> int:
        """Return the index of the final response in `output`, or 0 if no complete prefix precedes it."""
        if self.starts_reasoning(output) and self.closer.strip() in output:
            delimiter = self.closer.strip()
        elif self.direct_prefix.strip() and output.lstrip().startswith(self.direct_prefix.strip()):
            delimiter = self.direct_prefix.strip()
        else:
            return 0
        return len(output) - len(output.partition(delimiter)[2].lstrip("\n"))


def infer_layout(prompt: str, direct: str, reasoned: str, non_thinking_prompt: str) -> ResponseLayout:
    """Return the layout that a template's renderings show. Each argument starts after the user's message.

    Args:
        prompt: The generation prompt.
        direct: The text before an assistant message that has no reasoning.
        reasoned: The text before an assistant message whose reasoning is `REASONING_PLACEHOLDER`.
        non_thinking_prompt: The generation prompt with thinking off.
    """
    direct_prefix = direct.removeprefix(prompt) if direct.startswith(prompt) else ""
    before, _, closer = reasoned.partition(REASONING_PLACEHOLDER)
    is_opened_by_prompt = prompt.startswith(before) and closer.strip() not in prompt.removeprefix(before)
    if closer.strip() and (before.startswith(prompt) or is_opened_by_prompt):
        return ResponseLayout(before[len(prompt) :], closer, direct_prefix, is_declared=True)
    if prompt.rstrip().endswith(THINK_OPENER.strip()):
        return ResponseLayout("", THINK_CLOSER, direct_prefix, is_declared=True)
    # A template that cannot render reasoning may still write an empty block, whose last tag is the closer.
    blocks = [direct_prefix] if THINK_CLOSER.strip() in direct_prefix else []
    if non_thinking_prompt.startswith(prompt):
        blocks.append(non_thinking_prompt.removeprefix(prompt))
    for block in blocks:
        if match := _EMPTY_BLOCK_PATTERN.fullmatch(block):
            return ResponseLayout(match[1], match[2], direct_prefix, is_declared=True)
    return ResponseLayout(direct_prefix=direct_prefix)


def split_reasoning(response: str) -> tuple[str | None, str]:
    """Return the reasoning in the `<think>` block of a data set's `response`, or None, and the final response."""
    reasoning, closer, final_response = response.partition(THINK_CLOSER.strip())
    if not closer:
        return None, response
    return reasoning.lstrip().removeprefix(THINK_OPENER.strip()).strip("\n"), final_response.lstrip("\n")
