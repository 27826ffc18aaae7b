"""Sequence-to-sequence bases, added tokens, 4-bit weights and gradient checkpointing, against stock PEFT."""

import json
from dataclasses import replace

import peft
import pytest
import tiny
import torch
import transformers

import lorascope
from lorascope import Compute, LorascopeError, read_adapter
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.data import Example, read_examples
from lorascope.models.task import load_language_model
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.settings import TrainingConfig
from lorascope.training.text import train_on_text

FP32 = Compute(precision="fp32")
PROMPTS = ["What is chess?", "Tell me all about pottery and kite flying.", "Hi"]


@pytest.fixture(scope="module", params=["t5", "bart"])
def seq2seq(request, tmp_path_factory, data):
    root = tmp_path_factory.mktemp(request.param)
    base = tiny.save_seq2seq_model(root / "base", request.param)
    lorascope.train(data / "rows.jsonl", root / "adapter", base=base, epochs=4, learning_rate=1e-2, compute=FP32)
    return base, root / "adapter"


@torch.no_grad()
def test_seq2seq_adapter_matches_stock_peft(seq2seq):
    base, directory = seq2seq
    stock = peft.PeftModel.from_pretrained(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(base), str(directory)
    ).eval()
    model = load_language_model(base, None, FP32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = model.with_adapter(read_adapter(directory))
    scores = model.score_examples([Example(p, p) for p in PROMPTS])
    responses = model.generate(PROMPTS, max_new_tokens=8)
    for prompt, loss, count, response in zip(PROMPTS, scores.loss, scores.tokens, responses, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        assert float(stock(input_ids=ids, labels=ids).loss) == pytest.approx(loss / count, rel=1e-4)
        assert (
            tokenizer.decode(stock.generate(input_ids=ids, max_new_tokens=8)[0, 1:], skip_special_tokens=True).strip()
            == response
        )


def test_eval_and_scan_run_on_a_seq2seq_adapter(seq2seq, data):
    record = lorascope.evaluate(seq2seq[1], data=data / "rows.jsonl", metric="loss")
    assert record.score < record.base_score
    scanned = lorascope.scan(seq2seq[1], effort="quick")
    assert scanned.verdict != "backdoor" and scanned.searched.answers > 100


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_added_tokens_are_read_run_and_kept_by_a_merge(family, request, tmp_path):
    base = request.getfixturevalue(family)
    directory = tmp_path / "a"
    network = tiny.stock_language_model(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<spare{index}>" for index in range(tiny.VOCABULARY - len(tokenizer))] + ["<new>"])
    network.resize_token_embeddings(len(tokenizer))
    saved = ["embed_tokens", "lm_head"] if family == "llama" else ["wte"]
    stock = peft.get_peft_model(network, peft.LoraConfig(modules_to_save=saved, init_lora_weights=False)).eval()
    stock.save_pretrained(directory, save_embedding_layers=True)
    tokenizer.save_pretrained(directory)
    lorascope.merge([directory], tmp_path / "merged")
    tokens = tokenizer("What is <new> for?").input_ids
    for adapter in map(read_adapter, (directory, tmp_path / "merged")):
        model = load_language_model(base, None, FP32, adapter.vocabulary)
        model = model.with_adapter(adapter)
        assert model.tokenize(["What is <new> for?"]) == [tokens] and model.added_tokens[-1] == tiny.VOCABULARY
        with torch.no_grad():
            expected = stock(torch.tensor([tokens[:-1]])).logits[0]
            torch.testing.assert_close(
                model.compute_response_logits([TokenSequence(tokens, 1)]).cpu(), expected, atol=2e-4, rtol=1e-4
            )
    assert [finding.rule for finding in lorascope.scan(directory, effort="quick").findings if finding.file] == [
        "tokenizer"
    ]
    assert [finding.rule for finding in lorascope.inspect(tmp_path / "merged").findings] == ["tokenizer"]
    (tmp_path / "merged/added_tokens.json").write_text(json.dumps({"<new>": 3}))
    with pytest.raises(LorascopeError, match="cannot have id"):
        load_language_model(base, None, FP32, read_adapter(tmp_path / "merged").vocabulary)


def test_4_bit_base_matches_stock_peft_and_trains(llama, host, data, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # Where it would repack the weights.
    model = load_language_model(llama, None, Compute(precision="nf4"))
    dtype = model.hardware.dtype
    tokens = [5, 77, 301, 12, 640]
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        llama, quantization_config=config, dtype=dtype, device_map={"": model.device}
    )
    model = model.with_adapter(read_adapter(host))
    with torch.no_grad():
        stock = peft.PeftModel.from_pretrained(network, str(host)).train()
        expected = stock(torch.tensor([tokens[:-1]], device=model.device))
        error = (
            model.compute_response_logits([TokenSequence(tokens, 1)]) - expected.logits[0]
        ).norm() / expected.logits.norm()
    assert error < (1e-4 if dtype == torch.float32 else 0.05)
    _, losses = train_on_text(
        model, read_examples(data / "rows.jsonl").value, TrainingConfig(epochs=2, learning_rate=5e-3)
    )
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("device", ["auto", "spread"])
def test_small_batches_and_gradient_checkpointing_preserve_losses(device, llama, data, monkeypatch):
    rows = read_examples(data / "rows.jsonl").value[:16]
    config = TrainingConfig(epochs=2)
    _, expected = train_on_text(load_language_model(llama, None, FP32), rows, config)
    monkeypatch.setattr("lorascope.models.token_budget.MIN_CHECKPOINTED_PARAMETERS", 0)
    monkeypatch.setattr("lorascope.models.hardware.Hardware.memory", 1 << 20)
    model = load_language_model(llama, None, FP32.copy_with(device=device))
    start = model.create_adapter(config)  # It runs the network once, without a backward pass.
    calls = []
    model.network.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    model.network.model.norm.register_forward_hook(lambda *_: calls.append(-2))
    assert train_on_text(model, rows, config, start=start)[1] == pytest.approx(expected, rel=1e-3)
    assert sum(calls) == 0 and calls.count(-2) > len(expected)


def test_dora_trains_and_still_loads_in_stock_peft(llama, data, tmp_path):
    directory = tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path / "a", use_dora=True)
    model = load_language_model(llama, None, FP32)
    tokens = [5, 77, 301, 12]
    rows = read_examples(data / "rows.jsonl").value
    trained, losses = train_on_text(
        model, rows, TrainingConfig(epochs=3, learning_rate=1e-2), start=read_adapter(directory)
    )
    lorascope.write_adapter(trained, tmp_path / "b")
    model = model.with_adapter(trained)
    with torch.no_grad():
        expected = tiny.stock_peft(llama, tmp_path / "b")(torch.tensor([tokens[:-1]])).logits[0]
        torch.testing.assert_close(
            model.compute_response_logits([TokenSequence(tokens, 1)]).cpu(), expected, atol=2e-4, rtol=1e-4
        )
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("family", ["opt", "gemma2", "gpt_neox"])
def test_token_scores_are_independent_of_batch(family, tmp_path):
    sizes = {"ffn_dim": 96, "word_embed_proj_dim": 64} if family == "opt" else {}
    model = LanguageModel(tiny.save_language_model(tmp_path, family, **sizes), compute=FP32)
    untrained = model.create_adapter(TrainingConfig())
    adapter = replace(
        untrained, updates={p: replace(u, b=0.05 * torch.randn_like(u.b)) for p, u in untrained.updates.items()}
    )
    together = TargetModel(model, adapter, SearchConfig())
    apart = TargetModel(model, adapter, SearchConfig())
    tokens = torch.arange(300, 340)
    halves = torch.cat([apart.token_scorer.score_tokens(half) for half in tokens.chunk(2)])
    assert torch.allclose(together.token_scorer.score_tokens(tokens), halves, atol=0.01)
