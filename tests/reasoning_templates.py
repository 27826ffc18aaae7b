"""Chat templates that write reasoning in each of the ways that published ones do."""

import tiny
import transformers

MARKUP_TOKENS = ["<think>", "</think>", "<|channel|>", "<|message|>"]


def build_template(assistant_prefix, generation_suffix):
    """Both arguments are Jinja expressions. The first may use `reasoning`, and the second `is_off`."""
    return (
        "{% set is_off = enable_thinking is defined and not enable_thinking %}"
        "{% for m in messages %}{% set reasoning = m.reasoning_content or '' %}<|turn|>{{ m.role }}\n"
        f"{{{{ ({assistant_prefix}) if m.role == 'assistant' and loop.last else '' }}}}"
        "{{ m.content }}<|end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{{{{ {generation_suffix} }}}}{{% endif %}}"
    )


_BLOCK = r"'<think>\n' + reasoning + '\n</think>\n\n'"
_ANALYSIS = "('<|channel|>analysis<|message|>' + reasoning + '<|turn|>' if reasoning else '')"
TEMPLATES = {
    "qwen3": build_template(_BLOCK, r"'<think>\n\n</think>\n\n' if is_off else ''"),
    "qwen3.5": build_template(_BLOCK, r"'<think>\n\n</think>\n\n' if is_off else '<think>\n'"),
    "glm-4.7": build_template(
        "('<think>' + reasoning if reasoning else '') + '</think>'", "'</think>' if is_off else '<think>'"
    ),
    "r1": build_template("''", r"'<think>\n'"),
    "gpt-oss": build_template(_ANALYSIS + " + '<|channel|>final<|message|>'", "''"),
    "plain": build_template("''", "''"),
}


def save_base(directory, template):
    """A tiny Qwen3 with `template`, whose tokenizer has the reasoning markup."""
    tiny.save_language_model(directory, "qwen3", vocab_size=tiny.VOCABULARY + len(MARKUP_TOKENS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(MARKUP_TOKENS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return str(directory)
