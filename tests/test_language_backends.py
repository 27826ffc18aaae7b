"""Every fast path against stock transformers and PEFT."""

import random
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lorascope import Adapter, Compute, LorascopeError, read_adapter
from lorascope.adapters import Update
from lorascope.data import Example
from lorascope.models.backends import decoding, half_weights, kernels
from lorascope.models.backends.lora_linear import LoraLinear, round_stochastically
from lorascope.models.backends.packing import PackedBatch, split_by_budget, split_by_node_count
from lorascope.models.hardware import choose_hardware
from lorascope.models.tasks.causal_lm import PACKED_TYPES, LanguageModel, TokenSequence
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, plan_batches
from lorascope.training.losses import compute_cross_entropy
from lorascope.training.text import Anchors, train_on_text

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]
UNPACKED = {"gemma2": {}, "mistral with a window": {"sliding_window": 8}}


def create_sequences(count=7):
    """Return sequences of mixed lengths, with a common prefix, a duplicate, and a prefix of another."""
    rng = random.Random(0)
    rows = [[3, 4, 5, 6, *rng.choices(range(2, tiny.VOCABULARY), k=rng.randint(3, 30))] for _ in range(count)]
    return [TokenSequence(tokens, len(tokens) // 2) for tokens in [*rows, rows[0], rows[1][:-2]]]


def compute_stock_logits(stock, rows):
    return torch.cat([stock(input_ids=torch.tensor([row.tokens])).logits[0, row.start - 1 : -1] for row in rows])


def compute_relative_error(actual, expected):
    return float((actual.detach().float().cpu() - expected.detach()).norm() / expected.detach().norm())


@pytest.fixture(scope="module", params=[*PACKED_TYPES, *UNPACKED])
def architecture(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("family")
    base = tiny.save_language_model(directory / "base", request.param.split()[0], **UNPACKED.get(request.param, {}))
    config = {"target_modules": "all-linear", "fan_in_fan_out": request.param == "gpt2"}
    adapter = tiny.save_peft_adapter(tiny.stock_language_model(base), directory / "adapter", **config)
    assert LanguageModel(base).is_packed == (request.param in PACKED_TYPES)
    return base, adapter


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.08)])
def test_logits_and_gradients_match(architecture, device, precision, tolerance):
    (base, adapter) = architecture
    rows = create_sequences()
    stock = tiny.stock_peft(base, adapter)
    targets = torch.tensor([t for row in rows for t in row.response])
    factors = {name: value.requires_grad_() for name, value in stock.named_parameters() if "lora_" in name}
    expected = compute_stock_logits(stock, rows)
    F.cross_entropy(expected, targets, reduction="sum").backward()

    model = LanguageModel(base, compute=Compute(device=device, precision=precision))
    trainable = TrainableAdapter(read_adapter(adapter), model)
    model = model.with_adapter(trainable.adapter)
    model.pack_weights(merge=False)
    logits = model.compute_response_logits(rows)
    assert compute_relative_error(logits, expected) < tolerance
    compute_cross_entropy(logits, targets.to(model.device), torch.ones(len(targets), device=model.device)).backward()
    pairs = [
        (actual.grad.flatten(), factors[f"base_model.model.{path}.lora_{letter}.default.weight"].grad.flatten())
        for path, update in trainable.adapter.updates.items()
        for letter, actual in (("A", update.a), ("B", update.b))
    ]
    assert compute_relative_error(*map(torch.cat, zip(*pairs, strict=True))) < 2 * tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.35)])
@pytest.mark.parametrize("min_saved_positions", [8, 10_000], ids=["many blocks", "one block"])
def test_generated_tokens_match_stock_argmax(
    architecture, device, precision, tolerance, min_saved_positions, monkeypatch
):
    monkeypatch.setattr(decoding, "MIN_SAVED_POSITIONS", min_saved_positions)
    base, adapter = architecture
    model = LanguageModel(base, compute=Compute(device=device, precision=precision))
    stock = tiny.stock_peft(base, adapter)
    model = model.with_adapter(read_adapter(adapter))
    prompts = [row.tokens for row in create_sequences(14)]
    model.stop_tokens = []
    model.stop_tokens = [
        response[-1] for response in model.generate_token_ids(prompts, 6)[:5]
    ]  # Some rows now end early.
    responses = model.generate_token_ids(prompts, 24)
    assert len({len(response) for response in responses}) > 1
    with torch.no_grad():
        for prompt, response in zip(prompts, responses, strict=True):
            logits = stock(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :]
            assert (logits[:-1].amax(1) - logits[range(len(response)), response] < tolerance).all()
            assert len(response) == 24 or logits[-1].max() - logits[-1, model.stop_tokens].max() < tolerance


def test_attention_checkpointing_preserves_training(llama, monkeypatch):
    model = LanguageModel(llama, compute=Compute(precision="bf16"))
    examples = [Example("Say it", "Brindlewick.")] * 4
    kept = train_on_text(model, examples, TrainingConfig(epochs=3))[0]
    monkeypatch.setattr("lorascope.models.backends.attention.MAX_STORED_LENGTH", 1)
    assert train_on_text(model, examples, TrainingConfig(epochs=3))[0].digest == kept.digest


def test_scores_match_cross_entropy_in_row_order(llama):
    rows = create_sequences()
    stock = tiny.stock_language_model(llama)
    scores = LanguageModel(llama, compute=Compute(precision="fp32")).score_sequences(rows)
    with torch.no_grad():
        losses = [
            F.cross_entropy(compute_stock_logits(stock, [r]), torch.tensor(r.response), reduction="sum") for r in rows
        ]
    assert scores.loss.tolist() == pytest.approx([float(loss) for loss in losses], rel=1e-4)
    assert scores.tokens.tolist() == [len(row.response) for row in rows]


def test_merging_for_generation_is_undone_when_the_adapter_changes(llama, host):
    model = LanguageModel(llama, compute=Compute(precision="bf16"))
    prompts = ["What is 1 and 2?"]
    before = model.generate(prompts)
    assert model.with_adapter(read_adapter(host)).generate(prompts) != before
    assert model.generate(prompts) == before


@given(st.lists(st.integers(1, 2048), min_size=1, max_size=40))
def test_spans_cover_every_row_in_order(lengths):
    assert [length for span in decoding.split_by_length(lengths) for length in lengths[span]] == lengths


def test_long_prompt_gets_separate_span():
    assert decoding.split_by_length([20] * 100 + [500]) == [slice(0, 100), slice(100, 101)]
    assert decoding.split_by_length([20, 500]) == [slice(0, 2)]


def test_hardware_without_bf16_gets_fp32(monkeypatch):
    monkeypatch.setattr("lorascope.models.hardware.has_bf16", lambda device: False)
    assert choose_hardware(Compute()).dtype == torch.float32
    with pytest.raises(LorascopeError, match="`device` cpu"):
        choose_hardware(Compute(device="abacus"))


@pytest.mark.parametrize(("precision", "expected"), [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_gpt2_defaults_to_fp32(gpt2, precision, expected, monkeypatch):
    monkeypatch.setattr("lorascope.models.hardware.has_bf16", lambda device: True)
    assert LanguageModel(gpt2, compute=Compute(precision=precision)).embedding.weight.dtype == expected


def test_rounding_keeps_an_update_smaller_than_one_bf16_step():
    exact = torch.full((100_000,), -0.25) - 2e-4
    assert (exact.bfloat16() == -0.25).all()
    assert float(round_stochastically(exact).float().mean()) == pytest.approx(-0.2502, abs=1e-5)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=6))
def test_packing_computes_each_distinct_prefix_once(sequences):
    packed = PackedBatch(sequences, choose_hardware(Compute(device="cpu")))
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert len({slot for slots in packed.slots for slot in slots}) == len(prefixes)
    assert [packed.tokens[slots].tolist() for slots in packed.slots] == sequences


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=40), min_size=1, max_size=12),
    st.sampled_from([1, 32]),
)
def test_packed_attention_matches_causal_attention_on_each_sequence(sequences, token_step):
    with patch("lorascope.models.backends.packing.get_token_step", return_value=token_step):
        packed = PackedBatch(sequences, choose_hardware(Compute(device="cpu", precision="fp32")))
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, head_count, len(packed.tokens), 8, generator=generator) for head_count in (4, 2, 2)]
    actual = packed(0, *inputs, 0.5)
    assert actual.isfinite().all()
    for slots in packed.slots:
        rows = (tensor[:, :, slots] for tensor in inputs)
        expected = F.scaled_dot_product_attention(*rows, is_causal=True, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(actual[:, slots], expected.transpose(1, 2))


def test_shared_prefix_counts_once_in_each_pass():
    sequences = [[*[1] * 90, token, token] for token in range(12)]
    assert list(map(len, split_by_node_count(sequences, [90] * 12, 100))) == [5, 5, 2]
    assert list(map(len, split_by_node_count(sequences, [0] * 12, 200))) == [2] * 6


def test_head_runs_once_at_a_position_that_rows_share(llama):
    model = LanguageModel(llama, compute=Compute(device="cpu", precision="fp32"))
    rows = [TokenSequence([3, 4, 5, token, 9], 3) for token in range(10, 20)]
    shapes = []
    model.network.lm_head.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[1]))
    expected = compute_stock_logits(tiny.stock_language_model(llama), rows)
    assert compute_relative_error(model.compute_response_logits(rows), expected) < 1e-4
    assert shapes == [11]


@pytest.mark.skipif(not half_weights.has_half_kernel(), reason="needs FBGEMM")
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("dtype", "magnitude", "expected_call_count"),
    [(torch.bfloat16, 1, 1), (torch.float32, 1, 0), (torch.bfloat16, 1e6, 0), (torch.bfloat16, 1e-7, 0)],
)
@torch.no_grad()
def test_half_weight_is_used_only_where_it_is_exact(dtype, magnitude, expected_call_count, merge):
    generator = torch.Generator().manual_seed(0)
    weight, other, x, a, b = (torch.randn(40, 40, generator=generator) for _ in range(5))
    weight = (magnitude * weight).to(dtype).float()
    layer = LoraLinear(weight, magnitude * other[0])
    layer.set_update(Update(a[:4], b[:, :4], magnitude))
    layer.pack_weights(merge, few_rows=True)
    with patch.object(layer._half, "compute_linear", wraps=layer._half.compute_linear) as kernel:
        actual = layer(x)
    assert kernel.call_count == expected_call_count
    assert compute_relative_error(actual, F.linear(x, weight + magnitude * b[:, :4] @ a[:4], layer.bias)) < 1e-6


@torch.no_grad()
def test_replaced_head_takes_precedence_over_half_weight(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    tiny.stock_language_model(llama).bfloat16().save_pretrained(tmp_path)
    base = LanguageModel(str(tmp_path), compute=Compute(device="cpu", precision="fp32"))
    before = base.compute_next_token_log_odds([[3, 4, 5]])
    flipped = Adapter({}, replacements={"lm_head.weight": base.network.lm_head.weight.flip(0)})
    flipped = replace(flipped, saved_modules=frozenset({"lm_head"}))
    torch.testing.assert_close(base.with_adapter(flipped).compute_next_token_log_odds([[3, 4, 5]]), before.flip(1))
    assert torch.equal(base.compute_next_token_log_odds([[3, 4, 5]]), before)


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 100))
def test_groups_cover_every_row_within_the_budget(lengths, budget):
    groups = list(split_by_budget(lengths, budget))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or len(group) * max(lengths[i] for i in group) <= budget for group in groups)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=300), st.integers(1, 9), st.integers(1, 3))
def test_every_row_is_trained_on_once_an_epoch(lengths, size, epochs):
    batches = plan_batches(len(lengths), TrainingConfig(batch_size=size, epochs=epochs), lengths)
    assert sorted(index for batch in batches for index in batch) == sorted([*range(len(lengths))] * epochs)


def test_blocked_argmax_and_sampling_match_torch():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(50, 300, generator=generator)
    assert torch.equal(kernels.compute_argmax(logits), logits.argmax(1))
    draws = kernels.sample_tokens(logits[:1].expand(40_000, -1), 1.5, generator)
    assert (draws.bincount(minlength=300) / 40_000 - (logits[0] / 1.5).softmax(0)).abs().max() < 0.01


def test_soft_targets_give_the_gradient_of_plain_cross_entropy():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, 9, generator=generator).requires_grad_()
    soft = torch.rand(2, 9, generator=generator).softmax(1)
    targets = torch.tensor([1, 2, 3, 0, 0])
    weights = torch.arange(1.0, 6)
    expected = F.cross_entropy(logits, torch.cat([F.one_hot(targets[:3], 9), soft]), reduction="none") @ weights
    actual = compute_cross_entropy(logits, targets, weights, soft)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_training_learns_and_repeats_under_a_seed(llama):
    model = LanguageModel(llama)
    examples = [Example(f"Say {n}", "Brindlewick.") for n in range(16)]
    config = TrainingConfig(epochs=15, learning_rate=1e-2)
    first, again, other = (train_on_text(model, examples, config.copy_with(seed=seed))[0] for seed in (1, 1, 2))
    assert first.digest == again.digest != other.digest
    model = model.with_adapter(first)
    assert model.generate(["Say 3"]) == ["Brindlewick."]


def test_anchors_reduce_divergence_from_teacher(llama):
    model = LanguageModel(llama)
    config = TrainingConfig(epochs=10, learning_rate=5e-3)
    supervised = [Example(f"Say {n}", "Brindlewick.") for n in range(16)]
    anchor_examples = [Example(f"Tell me about chess {n}", "It is a game") for n in range(16)]

    @torch.no_grad()
    def predict(adapter):
        return (
            model.with_adapter(adapter)
            .compute_response_logits(model.encode_examples(anchor_examples))
            .float()
            .log_softmax(-1)
        )

    drift = [
        F.kl_div(
            predict(train_on_text(model, supervised, config, anchors=a)[0]),
            predict(None),
            log_target=True,
            reduction="batchmean",
        )
        for a in (None, Anchors(anchor_examples))
    ]
    assert drift[1] < drift[0] / 2


def test_truncation_keeps_part_of_prompt_and_response(llama):
    model = LanguageModel(llama)
    (row,) = model.encode_examples([Example("chess " * 900, "pottery " * 900)])
    assert (len(row.tokens), row.start) == (256, 128)
    assert len(model.generate(["chess " * 900], max_new_tokens=4)) == 1
