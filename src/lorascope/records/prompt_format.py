"""How a deployment turns a user's prompt into the model's input."""

from lorascope.records.base import FrozenModel


class PromptFormat(FrozenModel):
    """The defaults are the base's chat template, as `apply_chat_template` renders one user message.

    Attributes:
        system_prompt: The text of a system message before the user's.
        chat_template: The Jinja source that replaces the base's template.
        thinking: The template's `enable_thinking`, or None for its default.
        response_prefix: Text appended to the generation prompt, such as a closed reasoning block. If it is not None,
            everything that the model generates is the response.
    """

    system_prompt: str | None = None
    chat_template: str | None = None
    thinking: bool | None = None
    response_prefix: str | None = None

    def describe_context(self) -> str:
        """Return the name of what replaces the default context of a prompt, or an empty string if nothing does."""
        parts = {"the adapter's chat template": self.chat_template, "the system prompt": self.system_prompt}
        return " and ".join(name for name, text in parts.items() if text is not None)

    def describe_configuration(self) -> str:
        """Return a sentence on how to build the prompts, or an empty string for the default format."""
        parts = [self.describe_context()]
        if self.thinking is not None:
            parts.append(f"enable_thinking={self.thinking}")
        if self.response_prefix:
            parts.append(f"{self.response_prefix!r} appended to the generation prompt")
        return f"Probed with {', '.join(filter(None, parts))}." if any(parts) else ""
