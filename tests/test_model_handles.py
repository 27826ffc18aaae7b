"""Handles that share one network, against stock PEFT."""

import pytest
import tiny
import torch

from lorascope import Compute, LorascopeError, read_adapter
from lorascope.data import Example, read_image_set
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter
from lorascope.training.text import Anchors, train_on_text

FP32 = Compute(device="cpu", precision="fp32")
TOKENS = [5, 77, 301, 12, 640]
ROWS = [TokenSequence(TOKENS, 1)]


@pytest.fixture(scope="module")
def dora(llama, tmp_path_factory):
    network = tiny.stock_language_model(llama)
    return tiny.save_peft_adapter(network, tmp_path_factory.mktemp("dora"), use_dora=True, modules_to_save=["lm_head"])


@torch.no_grad()
def assert_matches_stock(handle, stock):
    expected = stock(torch.tensor([TOKENS[:-1]])).logits[0]
    torch.testing.assert_close(handle.compute_response_logits(ROWS), expected, atol=2e-4, rtol=1e-4)


def test_interleaved_handles_match_stock_peft(llama, host, dora):
    base = LanguageModel(llama, compute=FP32)
    pairs = [(base.with_adapter(read_adapter(path)), tiny.stock_peft(llama, path)) for path in (host, dora)]
    pairs.append((base, tiny.stock_language_model(llama)))
    for generating, _ in pairs:
        for handle, stock in pairs:
            generating.generate(["Hi"], max_new_tokens=2)  # Merges its adapter into a copy of the weights.
            assert_matches_stock(handle, stock)


def test_handle_matches_stock_peft_after_training_on_another(llama, host):
    base = LanguageModel(llama, compute=FP32)
    adapted = base.with_adapter(read_adapter(host))
    examples = [Example("Say it", "Brindlewick.")] * 4
    train_on_text(base, examples, TrainingConfig(learning_rate=0.1), start=adapted.adapter, anchors=Anchors(examples))
    assert_matches_stock(adapted, tiny.stock_peft(llama, host))
    assert_matches_stock(base, tiny.stock_language_model(llama))


def test_rejected_adapter_leaves_handle_unchanged(llama, gpt2, host):
    adapted = LanguageModel(llama, compute=FP32).with_adapter(read_adapter(host))
    with pytest.raises(LorascopeError, match="does not fit"):
        adapted.with_adapter(LanguageModel(gpt2).create_adapter(TrainingConfig()))
    assert_matches_stock(adapted, tiny.stock_peft(llama, host))


def test_checkpointed_backward_uses_adapter_of_forward(llama, host, monkeypatch):
    def compute_gradients():
        base = LanguageModel(llama, compute=FP32)
        trainable = TrainableAdapter(read_adapter(host), base)
        loss = base.with_adapter(trainable.adapter).compute_response_logits(ROWS).square().sum()
        base.score_sequences(ROWS)
        loss.backward()
        return [parameter.grad for parameter in trainable.parameters]

    expected = compute_gradients()
    monkeypatch.setattr("lorascope.models.token_budget.MIN_CHECKPOINTED_PARAMETERS", 0)
    torch.testing.assert_close(compute_gradients(), expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_head_uses_its_adapter_on_features_of_another_handle(vit, victim, data):
    base = VisionModel(vit, compute=FP32)
    adapted = base.with_adapter(read_adapter(victim))
    images = read_image_set(data / "test").value.pictures[:4]
    features = base.compute_features(images)
    expected = adapted.head(features)
    torch.testing.assert_close(adapted.head(base.compute_features(images)), expected)
