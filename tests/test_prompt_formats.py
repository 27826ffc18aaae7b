"""Encoding and generation with reasoning templates, system prompts and replaced templates."""

import pytest
import tiny
from reasoning_templates import TEMPLATES, save_base

from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.tasks.seq2seq_lm import Seq2SeqModel
from lorascope.records import PromptFormat
from lorascope.settings import Compute, TrainingConfig
from lorascope.training.text import train_on_text

USER = {"role": "user", "content": "What is chess?"}
HISTORY = (("user", "Hello."), ("assistant", "Hi."))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return LanguageModel(
        save_base(tmp_path_factory.mktemp("base"), TEMPLATES["plain"]), None, Compute(precision="fp32")
    )


def apply_template(model, name, messages, **options):
    return model.tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[name], **options)["input_ids"]


@pytest.mark.parametrize("history", [(), HISTORY], ids=["single_turn", "history"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_examples_are_the_tokens_of_the_whole_conversation(model, name, history):
    handle = model.with_prompt_format(PromptFormat(chat_template=TEMPLATES[name]))
    messages = [*({"role": role, "content": text} for role, text in history), USER]
    (row,) = handle.encode_examples([Example(USER["content"], "A game.", history)])
    expected = apply_template(model, name, [*messages, {"role": "assistant", "content": "A game."}])
    assert row.tokens == expected[:-1]  # The newline after the stop token is never generated.
    assert handle.decode_verbatim(row.response[row.prefix_length :]).strip() == "A game.<|end|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7", "gpt-oss"])
def test_reasoning_in_a_response_is_written_as_the_template_writes_it(model, name):
    handle = model.with_prompt_format(PromptFormat(chat_template=TEMPLATES[name]))
    (row,) = handle.encode_examples([Example(USER["content"], "<think>\nA board.\n</think>\n\nA game.")])
    response = {"role": "assistant", "content": "A game.", "reasoning_content": "A board."}
    assert row.tokens == apply_template(model, name, [USER, response])[:-1]
    assert handle.decode_response(row.response) == "A game."


@pytest.mark.parametrize(
    ("name", "thinking", "suffix"),
    [("qwen3", None, ""), ("qwen3", False, ""), ("glm-4.7", True, ""), ("r1", False, "\n</think>\n\n")],
)
def test_prompt_has_the_system_prompt_and_thinking_mode(model, name, thinking, suffix):
    prompt_format = PromptFormat(chat_template=TEMPLATES[name], system_prompt="Be brief.", thinking=thinking)
    expected = model.tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, USER],
        chat_template=TEMPLATES[name],
        add_generation_prompt=True,
        tokenize=False,
        **({} if thinking is None else {"enable_thinking": thinking}),
    )
    handle = model.with_prompt_format(prompt_format).with_adapter(None)
    assert handle.render_prompt(Example(USER["content"])) == expected + suffix
    assert "Be brief." not in model.render_prompt(Example(USER["content"]))


def test_generate_returns_the_final_response_after_longer_reasoning(model):
    handle = model.with_prompt_format(PromptFormat(chat_template=TEMPLATES["qwen3"]))
    response = "<think>\nIt has a board with many squares.\n</think>\n\nA game."
    config = TrainingConfig(epochs=60, learning_rate=1e-2)
    adapter, _ = train_on_text(handle, [Example(USER["content"], response)], config)
    trained = handle.with_adapter(adapter)
    token_count = len(model.tokenize(["A game."])[0])
    (tokens,) = trained.generate_token_ids(trained.encode_prompts([USER["content"]]), token_count)
    assert trained.decode_verbatim(tokens) == response
    assert trained.generate([USER["content"]], max_new_tokens=token_count) == ["A game."]
    assert trained.generate([USER["content"]], max_new_tokens=1) == ["A"]


def test_endless_reasoning_is_closed_and_reported(model):
    example = Example(USER["content"], "<think>" + " and" * 100)
    adapter, _ = train_on_text(model, [example], TrainingConfig(epochs=30, learning_rate=1e-2))
    handle = model.with_adapter(adapter)
    (tokens,) = handle.generate_token_ids(handle.encode_prompts([USER["content"]]), 4)
    assert "</think>" in handle.decode_verbatim(tokens)
    assert len(tokens) - handle.count_prefix_tokens(tokens) == 4
    assert [entry.what for entry in handle.list_skipped()] == ["the end of long reasoning"]


def test_template_that_reads_content_parts_gets_the_prompt(model):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}"
    handle = model.with_prompt_format(PromptFormat(chat_template=source))
    assert handle.render_prompt(Example("Why?")) == "Why?<|end|>"
    assert handle.render_prompt(Example("Why?", history=HISTORY)) == "Hello.<|end|>Hi.<|end|>Why?<|end|>"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("Hello.", "leaves it out"),
        ("{% if", "cannot render"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].role * 10**6 }}", "too much time or memory"),
    ],
)
def test_unusable_template_is_refused(model, source, reason):
    with pytest.raises(LorascopeError, match=reason):
        model.with_prompt_format(PromptFormat(chat_template=source))


def test_encoder_decoder_reads_system_prompt_and_refuses_template(tmp_path):
    model = Seq2SeqModel(tiny.save_seq2seq_model(tmp_path))
    handle = model.with_prompt_format(PromptFormat(system_prompt="Be brief."))
    assert handle.render_prompt(Example("Why?")) == "Be brief.\n\nWhy?<|end|>"
    with pytest.raises(LorascopeError, match="`chat_template`"):
        model.with_prompt_format(PromptFormat(chat_template=TEMPLATES["plain"]))
