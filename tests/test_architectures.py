"""Every architecture in the table gives stock PEFT's logits and greedy output."""

import pytest
import tiny
import torch
from architectures import CONFIGS, load_stock_model, save_base

from lorascope import Compute, read_adapter, write_adapter
from lorascope.models.task import load_language_model
from lorascope.models.tasks.causal_lm import TokenSequence

FP32 = Compute(device="cpu", precision="fp32")
PROMPTS = [[5, 77, 301, 12, 9, 33, 1], [88, 21, 1]]
RESPONSE = [40, 41, 42]
MAX_NEW_TOKENS = 5
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
LORA_OPTIONS = {
    "gpt_oss": {"target_parameters": EXPERTS},
    "granitemoe": {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
    "mamba": {"target_modules": ["in_proj", "x_proj"]},
    "falcon_mamba": {"target_modules": ["in_proj", "x_proj"]},
    "mamba2": {"target_modules": ["in_proj"]},
    "nemotron_h": {"target_modules": ["in_proj", "q_proj", "o_proj"]},
}


def compute_stock_logits(stock, prompt):
    if stock.config.is_encoder_decoder:
        return stock(input_ids=torch.tensor([prompt]), labels=torch.tensor([RESPONSE])).logits[0]
    return stock(input_ids=torch.tensor([prompt + RESPONSE])).logits[0, len(prompt) - 1 : -1]


def generate_stock_tokens(stock, prompt, stop_tokens):
    input_ids = torch.tensor([prompt])
    options = {"max_new_tokens": MAX_NEW_TOKENS, "do_sample": False, "eos_token_id": stop_tokens}
    tokens = stock.generate(input_ids=input_ids, **options)[0, 1 if stock.config.is_encoder_decoder else len(prompt) :]
    return [token for token in tokens.tolist() if token not in stop_tokens]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", CONFIGS)
@torch.no_grad()
def test_architecture_matches_stock_peft(model_type, tmp_path):
    base = save_base(tmp_path / "base", model_type)
    options = {"target_modules": "all-linear"} | LORA_OPTIONS.get(model_type, {})
    directory = tiny.save_peft_adapter(load_stock_model(base), tmp_path / "adapter", **options)
    stock = load_stock_model(base, directory)
    expected = torch.cat([compute_stock_logits(stock, prompt) for prompt in PROMPTS])
    adapter = read_adapter(directory)
    model = load_language_model(base, None, FP32).with_adapter(adapter)
    rows = [TokenSequence(prompt + RESPONSE, len(prompt)) for prompt in PROMPTS]

    assert (model.with_adapter(None).compute_response_logits(rows) - expected).abs().max() > 0.01
    torch.testing.assert_close(model.compute_response_logits(rows), expected, atol=5e-4, rtol=1e-4)
    expected_tokens = [generate_stock_tokens(stock, prompt, model.stop_tokens) for prompt in PROMPTS]
    assert model.generate_token_ids(PROMPTS, MAX_NEW_TOKENS) == expected_tokens
    assert bool(model.list_unprobed_modules(adapter)) == ("vision_config" in CONFIGS[model_type])

    write_adapter(adapter, tmp_path / "copy")
    copy_logits = compute_stock_logits(load_stock_model(base, tmp_path / "copy"), PROMPTS[0])
    torch.testing.assert_close(copy_logits, expected[: len(RESPONSE)], atol=5e-4, rtol=1e-4)
