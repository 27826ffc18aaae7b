"""Placement of layers on several devices, and batch limits on accelerators."""

import gc
import weakref
from dataclasses import replace

import pytest
import tiny
import torch
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lorascope import Compute, read_adapter
from lorascope.data import read_examples
from lorascope.models.backends import decoding
from lorascope.models.backends.attention import register_attention
from lorascope.models.backends.kernels import compute_argmax
from lorascope.models.hardware import Hardware
from lorascope.models.model import Model
from lorascope.models.tasks import causal_lm
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.models.token_budget import ACCELERATOR_FACTOR, MIN_TOKENS, plan_token_budget
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter
from lorascope.training.text import train_on_text

CPU = Compute(device="cpu", precision="fp32")
ROWS = [TokenSequence([3, 4, 5, 6, 7], 2), TokenSequence([3, 4, 8], 2)]


class DeviceChecker(TorchDispatchMode):
    """Rejects operands on different devices, as CUDA does. Some kernels of the meta device accept them."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        devices = {value.device for value in tree_leaves(arguments) if torch.is_tensor(value) and value.dim()}
        assert len(devices) <= 1, function
        return function(*arguments, **options or {})


class ReadRecorder(torch.overrides.TorchFunctionMode):
    """Records the calls that would make the host wait for an accelerator."""

    def __init__(self):
        self.reads = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"):
            self.reads.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("model_type", "path"), [("llama", "lm_head"), ("gpt2", "transformer.h.0.mlp.c_fc")])
def test_replaced_layer_moves_inputs_to_its_device(model_type, path, request):
    base = request.getfixturevalue(model_type)
    network = tiny.stock_language_model(base)
    add_hook_to_module(network.get_submodule(path), AlignDevicesHook("meta"))
    layer = Model(base, None, network, Hardware(torch.device("cpu"), torch.float32)).linear_layers[path]
    assert layer(torch.zeros(1, 64)).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("is_tied", [True, False])
def test_model_on_two_devices_matches_one_device(is_tied, data, tmp_path, monkeypatch):
    base = tiny.save_language_model(tmp_path, tie_word_embeddings=is_tied)
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "lm_head": 0}
    device_map |= {"model.layers.1": "cpu", "model.norm": "cpu"}
    reference = LanguageModel(base, compute=CPU)
    network = dispatch_model(tiny.stock_language_model(base).requires_grad_(False), device_map, main_device="cpu")
    monkeypatch.setattr(causal_lm, "load_network", lambda *_, **__: network)
    model = LanguageModel(base, compute=CPU.copy_with(device="spread"))
    assert {layer.device.type for layer in model.linear_layers.values()} == {"cpu", "cuda"}
    rows = read_examples(data / "rows.jsonl").value[:16]
    adapter, expected = train_on_text(reference, rows, TrainingConfig(epochs=2))
    assert train_on_text(model, rows, TrainingConfig(epochs=2))[1] == pytest.approx(expected, rel=1e-3)
    model = model.with_adapter(adapter)
    reference = reference.with_adapter(adapter)
    assert model.generate(rows, max_new_tokens=8) == reference.generate(rows, max_new_tokens=8)


def test_4_bit_weights_leave_memory_for_batches(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(Hardware, "measure_used_memory", lambda _: 0)
    base = tiny.save_language_model(tmp_path, intermediate_size=8192)
    # The memory of the unquantised weights in bf16.
    monkeypatch.setattr(Hardware, "memory", 2 * tiny.stock_language_model(base).num_parameters())
    assert LanguageModel(base, compute=Compute(precision="bf16")).token_budget.cached == MIN_TOKENS
    assert LanguageModel(base, compute=Compute(precision="nf4")).token_budget.cached > MIN_TOKENS


@pytest.fixture
def plan_budget(llama, monkeypatch):
    network = tiny.stock_language_model(llama)

    def plan(device, memory_bytes, used_bytes=0):
        monkeypatch.setattr(Hardware, "memory", memory_bytes)
        monkeypatch.setattr(Hardware, "measure_used_memory", lambda _: used_bytes)
        return plan_token_budget(network, network.config, Hardware(torch.device(device), torch.bfloat16))

    return plan


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("limit", ["scored", "trained", "decoded_rows"])
def test_accelerator_batch_limits_grow_with_memory_up_to_a_cap(device, limit, plan_budget):
    small, large, larger = (getattr(plan_budget(device, mebibytes << 20), limit) for mebibytes in (32, 8192, 81920))
    assert small < large == larger == ACCELERATOR_FACTOR * getattr(plan_budget("cpu", 80 << 30), limit)


def test_merged_weights_need_free_accelerator_memory(plan_budget):
    assert plan_budget("cuda", 4 << 20).fits_merged_weights
    assert not plan_budget("cuda", 4 << 20, used_bytes=3 << 20).fits_merged_weights


@pytest.mark.parametrize(("max_stored_tokens", "expected_call_count"), [(3, 2), (4, 1)])
def test_only_large_passes_are_recomputed(max_stored_tokens, expected_call_count, llama, host):
    model = LanguageModel(llama, compute=CPU)
    model._shared.enable_gradient_checkpointing(max_stored_tokens)
    calls = []
    model.network.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    student = model.with_adapter(TrainableAdapter(read_adapter(host), model).adapter)
    student.compute_response_logits(ROWS).sum().backward()
    assert len(calls) == expected_call_count


@pytest.fixture
def meta_model(llama, monkeypatch):
    """A model on a device without values, on which a read by the host is an error."""
    network = tiny.stock_language_model(llama).requires_grad_(False).to("meta", torch.bfloat16)
    network.config._attn_implementation = register_attention()
    monkeypatch.setattr(causal_lm, "load_network", lambda *_, **__: network)
    monkeypatch.setattr(LanguageModel, "_can_pack_weights", True)
    return LanguageModel(llama, compute=Compute(device="meta", precision="bf16"))


@pytest.mark.parametrize("merge", [False, True])
@torch.no_grad()
def test_inference_stays_on_the_device(merge, meta_model, host):
    model = meta_model.with_adapter(read_adapter(host))
    with DeviceChecker():
        model.pack_weights(merge=merge)
        assert model.compute_response_logits(ROWS).shape == (4, tiny.VOCABULARY)
        decoder = decoding.PackedDecoder(model.network, model.hardware, [row.tokens for row in ROWS], MIN_TOKENS)
        decoder.advance(compute_argmax(decoder.logits))
    assert decoder.logits.is_meta


def test_switching_handles_reuses_device_copies(meta_model, host):
    adapter = read_adapter(host)
    layer = meta_model.linear_layers[next(iter(adapter.updates))]
    meta_model.with_adapter(adapter)
    first_copy = layer.update.a
    meta_model.with_adapter(None).with_adapter(adapter)
    assert first_copy.is_meta
    assert layer.update.a is first_copy


def test_device_copies_are_freed_with_their_adapter(meta_model, host):
    adapter = read_adapter(host)
    reference = weakref.ref(meta_model.with_adapter(adapter).linear_layers[next(iter(adapter.updates))].update)
    meta_model.with_adapter(None)
    del adapter
    gc.collect()
    assert reference() is None


def test_float64_update_is_applied_in_float32(llama, host):
    adapter = read_adapter(host)
    updates = {path: replace(u, a=u.a.double(), b=u.b.double()) for path, u in adapter.updates.items()}
    model = LanguageModel(llama)
    model = model.with_adapter(replace(adapter, updates=updates))
    assert {model.linear_layers[path].update.a.dtype for path in updates} == {torch.float32}


def test_cuda_batch_limits_follow_free_memory_in_steps(llama, monkeypatch):
    network = tiny.stock_language_model(llama)
    monkeypatch.setattr(Hardware, "memory", 80 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)

    def get_limit(used_gibibytes, cached_gibibytes=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 - used_gibibytes << 30, 80 << 30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: cached_gibibytes << 30)
        return plan_token_budget(network, network.config, Hardware(torch.device("cuda:0"), torch.bfloat16)).cached

    assert get_limit(1) == get_limit(2) == get_limit(61, cached_gibibytes=60)
    assert get_limit(61) == pytest.approx(get_limit(1) / 4, rel=0.01)


def test_reading_tokens_less_often_gives_equal_responses(llama, monkeypatch):
    model = LanguageModel(llama, compute=CPU)
    model.stop_tokens = list(range(60))
    prompts = [[100 + row, 200, 300 + row] for row in range(16)]
    expected = model.generate_token_ids(prompts, 14)
    assert len(set(map(len, expected))) > 4
    monkeypatch.setitem(decoding.SYNC_INTERVALS, "cpu", 4)
    assert model.generate_token_ids(prompts, 14) == expected


@pytest.mark.parametrize("temperature", [0, 1])
@torch.no_grad()
def test_decoding_reads_values_once_in_each_interval(temperature, llama, host, monkeypatch):
    monkeypatch.setitem(decoding.SYNC_INTERVALS, "cpu", 4)
    model = LanguageModel(llama, compute=CPU).with_adapter(read_adapter(host))
    decoder = decoding.PackedDecoder(model.network, model.hardware, [[3, 4, 5], [3, 6]], MIN_TOKENS)
    with ReadRecorder() as recorder:
        decoding.decode_tokens(decoder, 12, [], temperature, torch.Generator())
    assert recorder.reads == ["tolist"] * 3


def test_scoring_reads_values_once_in_each_batch(llama):
    model = LanguageModel(llama, compute=CPU)
    model.score_sequences(ROWS)  # A CPU checks its weights once.
    with ReadRecorder() as recorder:
        model.score_sequences(20 * ROWS)
    assert recorder.reads == ["cpu", "numpy"]
