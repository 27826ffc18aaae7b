"""The reference for every operation is the dense update."""

import functools
import operator
import tempfile
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorascope import Adapter, LorascopeError, read_adapter, write_adapter
from lorascope.adapters import Update, get_layer_index, get_module_role

SHAPES = {"self_attn.q_proj": (6, 6), "self_attn.k_proj": (3, 6), "self_attn.o_proj": (6, 6), "mlp.up_proj": (9, 6)}
MODULES = {f"model.layers.{layer}.{name}": shape for layer in (0, 1, 11) for name, shape in SHAPES.items()}
weights = st.sampled_from([-2.0, -1.0, -0.3, 0.0, 0.5, 1.0, 3.0])


@st.composite
def adapters(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    updates = {}
    for path in draw(st.lists(st.sampled_from(list(MODULES)), min_size=1, max_size=6, unique=True)):
        rank = draw(st.integers(1, 7))
        (rows, columns) = MODULES[path]
        a, b = (torch.randn(shape, generator=generator).to(dtype) for shape in ((rank, columns), (rows, rank)))
        updates[path] = Update(a, b, draw(st.sampled_from([0.25, 1.0, 1.7, 2.0])))
    return Adapter(updates, base_model="base")


def compute_dense_updates(adapter):
    return {
        p: adapter.updates[p].compute_delta_weight() if p in adapter.updates else torch.zeros(s)
        for p, s in MODULES.items()
    }


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@given(st.lists(st.tuples(adapters(), weights), min_size=1, max_size=4))
def test_sum_equals_dense_sum_after_round_trip(terms):
    merged = functools.reduce(operator.add, (weight * adapter for adapter, weight in terms))
    expected = {
        path: sum(weight * compute_dense_updates(adapter)[path] for adapter, weight in terms) for path in MODULES
    }
    assert_close(compute_dense_updates(merged), expected)
    with tempfile.TemporaryDirectory() as directory:
        write_adapter(merged, directory)
        assert_close(compute_dense_updates(read_adapter(directory)), expected)


@given(adapters())
def test_subtracting_adapter_from_itself_gives_zero(adapter):
    assert_close(compute_dense_updates(adapter - adapter), compute_dense_updates(Adapter({})))


@given(adapters(), st.sets(st.sampled_from(["q", "k", "v", "o", "ff"])), st.sets(st.sampled_from([0, 1, 11])))
def test_without_drops_only_selected_modules(adapter, kinds, layers):
    def is_dropped(path):
        _, _, layer, block, name = path.split(".")
        return int(layer) in layers or ("ff" if block == "mlp" else name[0]) in kinds

    expected = {path: update * (not is_dropped(path)) for path, update in compute_dense_updates(adapter).items()}
    assert_close(compute_dense_updates(adapter.without(*kinds, layers=layers)), expected)


@given(adapters(), st.integers(1, 8))
def test_compress_reports_optimal_error(adapter, rank):
    small, error = adapter.compress(rank)
    before = compute_dense_updates(adapter)
    after = compute_dense_updates(small)
    error_square = sum((before[path] - after[path]).square().sum() for path in MODULES)
    optimal_square = sum(torch.linalg.svdvals(update)[rank:].square().sum() for update in before.values())
    reference = sum(update.square().sum() for update in before.values())
    assert max(update.rank for update in small.updates.values()) <= rank
    assert error == pytest.approx(float((error_square / reference).sqrt()), abs=1e-4)
    assert error == pytest.approx(float((optimal_square / reference).sqrt()), abs=1e-4)


@given(adapters())
def test_norm_equals_dense_norm(adapter):
    for update in adapter.updates.values():
        assert update.norm() == pytest.approx(float(update.compute_delta_weight().norm()), rel=1e-4)


def test_without_drops_part_of_fused_gpt2_projection():
    update = Update(torch.ones(2, 4), torch.ones(12, 2))
    fused = Adapter({"transformer.h.0.attn.c_attn": update}, conv1d=True)
    (kept,) = fused.without("k").updates.values()
    assert kept.compute_delta_weight()[:, 0].tolist() == [2] * 4 + [0] * 4 + [2] * 4
    assert not fused.without("q", "k", "v").updates
    with pytest.raises(LorascopeError, match="drop all three"):
        Adapter({"gpt_neox.layers.0.attention.query_key_value": update}).without("k")


ONE = Adapter({"m.0.q_proj": Update(torch.ones(1, 2), torch.ones(2, 1))}, base_model="base")
HEADED = replace(ONE, replacements={"classifier.weight": torch.ones(3, 2)})


def test_sum_keeps_head_of_either_operand():
    for merged in (ONE + HEADED, 0.5 * HEADED + ONE):
        assert torch.equal(merged.replacements["classifier.weight"], torch.ones(3, 2))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: ONE + ONE.replace_base_model("other"), "different bases"),
        (lambda: ONE + Adapter({"m.0.q_proj": Update(torch.ones(1, 3), torch.ones(2, 1))}), "shape"),
        (lambda: HEADED + replace(ONE, replacements={"classifier.weight": torch.zeros(3, 2)}), "no sum"),
        (lambda: 2 * replace(ONE, replacements={"m.0.norm.weight": torch.ones(2)}), "whole tensors"),
        (lambda: 2 * Adapter({"m": Update(torch.ones(1, 2), torch.ones(2, 1), magnitude=torch.ones(2))}), "DoRA"),
        (lambda: ONE * float("nan"), "finite"),
        (lambda: ONE.without("mlp"), "Expected a module kind"),
    ],
)
def test_inexact_operation_is_refused(operation, message):
    with pytest.raises(LorascopeError, match=message):
        operation()


@pytest.mark.parametrize(
    ("path", "role", "layer"),
    [
        ("transformer.h.3.attn.c_proj", "o", 3),
        ("transformer.h.3.mlp.c_proj", "ff", 3),
        ("bert.encoder.layer.2.attention.output.dense", "o", 2),
        ("bert.encoder.layer.2.output.dense", "ff", 2),
        ("encoder.block.4.layer.0.SelfAttention.v", "v", 4),
        ("encoder.block.4.layer.1.DenseReluDense.wo", "ff", 4),
        ("model.layers.7.mlp.experts.2.up_proj", "ff", 7),
        ("vit.layers.1.mlp.fc1", "ff", 1),
        ("lm_head", "head", None),
    ],
)
def test_get_module_role_handles_each_architecture(path, role, layer):
    assert (get_module_role(path), get_layer_index(path)) == (role, layer)


@pytest.mark.parametrize("size", [1, 1e25])
def test_norm_is_exact_when_fp32_overflows(size):
    a, b = (
        (size * torch.randn(shape, generator=torch.Generator().manual_seed(0))).bfloat16() for shape in ((4, 9), (7, 4))
    )
    assert Update(a, b).norm() == pytest.approx(float((b.double() @ a.double()).norm()), rel=1e-5)


def test_written_weights_have_mode_of_config(tmp_path):
    write_adapter(ONE, tmp_path / "out")
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
