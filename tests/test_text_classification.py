"""Text classifiers as a model task. Stock PEFT is the reference."""

from dataclasses import replace

import peft
import pytest
import tiny
import torch
import transformers

from lorascope import Compute, LorascopeError, read_adapter, write_adapter
from lorascope.data import read_text_set
from lorascope.models.task import find_model_task
from lorascope.models.tasks.text_classification import TEXT_CLASSIFIER_CONFIG, TextClassifierModel
from lorascope.training.classifiers import fit_targets, solve_head, train_on_labelled_text

FP32 = Compute(precision="fp32")
MODEL_TYPES = ["distilbert", "bert", "roberta", "llama", "gpt2"]
TEXTS = [text for text, _ in tiny.create_labelled_texts(2, seed=0)]
CONFIG = TEXT_CLASSIFIER_CONFIG.copy_with(epochs=6, batch_size=16, learning_rate=1e-2)


def load_stock_network(base, label_count):
    return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=label_count)


def save_stock_adapter(base, directory, label_count, **config):
    config = {"task_type": "SEQ_CLS", "target_modules": "all-linear"} | config
    return tiny.save_peft_adapter(load_stock_network(base, label_count), directory, **config)


@torch.no_grad()
def compute_stock_logits(base, adapter, label_count):
    network = peft.PeftModel.from_pretrained(load_stock_network(base, label_count), str(adapter)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    return torch.cat([network(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])


def load_classifier(base, directory):
    adapter = read_adapter(directory)
    return find_model_task(base, None, adapter).load_model(base, None, FP32, adapter).with_adapter(adapter)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("label_count", [1, 5])
def test_stock_adapter_matches_stock_peft(model_type, label_count, tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", model_type)
    directory = save_stock_adapter(base, tmp_path / "adapter", label_count)
    model = load_classifier(base, directory)
    expected = compute_stock_logits(base, directory, label_count)
    torch.testing.assert_close(model.compute_logits(TEXTS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["distilbert", "roberta", "llama"])
def test_adapter_without_head_uses_head_of_base(model_type, tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", model_type, labels=["low", "mid", "high"])
    directory = save_stock_adapter(base, tmp_path / "adapter", 3, task_type=None)
    model = load_classifier(base, directory)
    assert not model.adapter.replacements
    assert model.classes == ("low", "mid", "high")
    torch.testing.assert_close(model.compute_logits(TEXTS), compute_stock_logits(base, directory, 3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_trained_adapter_learns_and_matches_stock_peft(model_type, tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", model_type)
    train, test = (read_text_set(tiny.save_labelled_texts(tmp_path / "rows.csv", 40, seed)).value for seed in (1, 2))
    adapter, _ = train_on_labelled_text(TextClassifierModel(base, compute=FP32), train, CONFIG)
    write_adapter(adapter, tmp_path / "adapter")
    model = load_classifier(base, tmp_path / "adapter")
    assert (model.compute_logits(test.texts).argmax(1) == torch.tensor(test.labels)).float().mean() > 0.8
    expected = compute_stock_logits(base, tmp_path / "adapter", 3)
    torch.testing.assert_close(model.compute_logits(TEXTS), expected, atol=1e-4, rtol=0)
    solved = model.with_adapter(solve_head(model, adapter, train))
    assert (solved.compute_logits(test.texts).argmax(1) == torch.tensor(test.labels)).float().mean() > 0.8


@pytest.mark.parametrize("targets", [[0.8, 0.2], [1.5]], ids=["probabilities", "reward"])
def test_fit_targets_reproduces_soft_targets(targets, tmp_path):
    model = TextClassifierModel(tiny.save_text_classifier_base(tmp_path), compute=FP32)
    expected = torch.tensor([targets] * len(TEXTS))
    start = model.create_classifier(list(map(str, targets)), CONFIG)
    adapter, _ = fit_targets(model, start, TEXTS, expected, CONFIG.copy_with(epochs=50))
    logits = model.with_adapter(adapter).compute_logits(TEXTS)
    torch.testing.assert_close(logits.softmax(1) if len(targets) > 1 else logits, expected, atol=0.1, rtol=0)


def test_hidden_layer_of_head_trains_in_bf16(tmp_path):
    model = TextClassifierModel(tiny.save_text_classifier_base(tmp_path), compute=Compute(precision="bf16"))
    start = model.create_classifier(["a", "b"], CONFIG)
    _, losses = fit_targets(model, start, TEXTS, torch.tensor([0, 1] * 3), CONFIG.copy_with(epochs=20))
    assert losses[-1] < losses[0] / 10


def test_missing_hidden_layer_of_head_is_refused(tmp_path):
    model = TextClassifierModel(tiny.save_text_classifier_base(tmp_path))
    adapter = model.create_classifier(["a", "b"], CONFIG)
    partial = replace(adapter, replacements={key: adapter.replacements[key] for key in model.head_keys})
    with pytest.raises(LorascopeError, match=r"modules_to_save=\['pre_classifier'\]"):
        model.with_adapter(partial).compute_logits(TEXTS)


def test_feature_cache_distinguishes_hidden_layers_of_head(tmp_path):
    model = TextClassifierModel(tiny.save_text_classifier_base(tmp_path, "roberta"))
    adapter = model.create_classifier(["a", "b"], CONFIG)
    changed = replace(adapter, replacements={**adapter.replacements, "classifier.dense.bias": torch.ones(32)})
    for handle in map(model.with_adapter, (None, adapter, changed)):
        torch.testing.assert_close(handle.compute_features(TEXTS, cache=True), handle.compute_features(TEXTS))


@pytest.mark.parametrize("model_type", ["roberta", "gpt2"])
def test_long_text_is_truncated_and_reported(model_type, tmp_path):
    model = TextClassifierModel(tiny.save_text_classifier_base(tmp_path, model_type))
    assert model.compute_features(["kite " * 500, ""]).isfinite().all()
    assert "reads at most 6" in model.list_skipped()[0].why


def test_token_classification_adapter_is_refused(tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", "bert")
    network = transformers.AutoModelForTokenClassification.from_pretrained(base)
    adapter = read_adapter(tiny.save_peft_adapter(network, tmp_path / "adapter", task_type="TOKEN_CLS"))
    with pytest.raises(LorascopeError, match="cannot run"):
        find_model_task(base, None, adapter)
