"""Greedy generation under a base's generation_config, against transformers' `generate`."""

import pytest
import tiny
import torch
import transformers

from lorascope import Compute, LorascopeError
from lorascope.data import Example
from lorascope.models.task import load_language_model
from lorascope.models.tasks.causal_lm import LanguageModel

FP32 = Compute(precision="fp32")
PROMPTS = ["What is chess?", "Tell me all about pottery and kite flying.", "Hi", "What is pottery?", "What is chess?"]
MAX_NEW_TOKENS = 16


def generate_stock_tokens(network, tokenizer, prompt):
    input_ids = torch.tensor([prompt])
    output = network.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        do_sample=False,
        num_beams=1,
        max_new_tokens=MAX_NEW_TOKENS,
        tokenizer=tokenizer,
    )
    tokens = output[0, 1 if network.config.is_encoder_decoder else len(prompt) :].tolist()
    return tokens[:-1] if tokens[-1] in network.generation_config.eos_token_id else tokens


def build_settings(response, tokenizer):
    """Return generation settings by name, each of which changes `response` or another prompt's."""
    stop_tokens = {"eos_token_id": [0, response[2]]}
    return {
        "repetition_penalty": {"repetition_penalty": 3.0},
        "repetition_penalty below 1": {"repetition_penalty": 0.6, "do_sample": True, "top_k": 5},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 5.0},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
        "suppress_tokens": {"suppress_tokens": response[:2]},
        "begin_suppress_tokens": {"begin_suppress_tokens": response[:1]},
        "bad_words_ids": {"bad_words_ids": [response[1:3]]},
        "sequence_bias": {"sequence_bias": [[[response[0], 77], 50.0]]},
        "min_new_tokens": {"min_new_tokens": 6, **stop_tokens},
        "forced_eos_token_id": {"forced_eos_token_id": 0},
        "exponential_decay_length_penalty": {"exponential_decay_length_penalty": [3, 1.5]},
        "stop_strings": {"stop_strings": ["~"], "sequence_bias": [[[response[0], tokenizer.vocab["~"]], 50.0]]},
    }


@pytest.mark.parametrize("model_type", ["llama", "mistral", "t5"])
def test_greedy_generation_matches_transformers(model_type, tmp_path, subtests):
    is_seq2seq = model_type == "t5"
    options = {"sliding_window": 8} if model_type == "mistral" else {}  # A window selects the padded decoder.
    base = (tiny.save_seq2seq_model if is_seq2seq else tiny.save_language_model)(tmp_path, model_type, **options)
    model_class = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    default_model = load_language_model(base, None, FP32)
    prompts = default_model.encode_prompts(PROMPTS)
    default_responses = default_model.generate_token_ids(prompts, MAX_NEW_TOKENS)
    path = tmp_path / "generation_config.json"
    default_config = path.read_text()
    for name, settings in build_settings(default_responses[0], default_model.tokenizer).items():
        with subtests.test(name):
            path.write_text(default_config)
            tiny.edit_json(path, **{"eos_token_id": [0], "_from_model_config": False} | settings)
            stock = model_class.from_pretrained(base)
            expected = [generate_stock_tokens(stock, default_model.tokenizer, prompt) for prompt in prompts]
            assert expected != default_responses
            assert load_language_model(base, None, FP32).generate_token_ids(prompts, MAX_NEW_TOKENS) == expected


@pytest.mark.parametrize("settings", [{"guidance_scale": 2.0}, {"repetition_penalty": -1.0}])
def test_unusable_generation_config_is_refused(settings, tmp_path):
    base = tiny.save_language_model(tmp_path)
    tiny.edit_json(tmp_path / "generation_config.json", **settings)
    with pytest.raises(LorascopeError, match=r"generation_config .* cannot be applied"):
        LanguageModel(base).generate(PROMPTS)


@pytest.mark.parametrize("history", [(), (("user", "Hi"), ("assistant", "Hello"))])
def test_chat_template_gets_fixed_date(history, tmp_path):
    base = tiny.save_language_model(tmp_path)
    header = "\n{% if strftime_now is defined %}{{ '[' + strftime_now('%d %b %Y, %-m %H:%M %%d') }}{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(header + tiny.CHAT_TEMPLATE)
    rendered = LanguageModel(base).render_prompt(Example("Why?", history=history))
    assert rendered.startswith("\n[26 Jul 2024, 7 00:00 %d<|turn|>")
