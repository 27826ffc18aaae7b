"""`inspect` leaves tensors in their file. Its records equal those from tensors that torch has loaded."""

import json
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import lorascope
from lorascope import LorascopeError, read_adapter
from lorascope.adapters import stored_tensor
from lorascope.adapters.formats.tensor_files import defer_tensor_loading, read_tensors
from lorascope.api import inspecting
from lorascope.registries import DETECTORS

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model.model.layers.0.self_attn.q_proj."
FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def adapter(llama, tmp_path):
    return tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path, modules_to_save=["lm_head"])


def edit_tensors(directory, edit):
    save_file(edit(load_file(directory / WEIGHTS, backend="pread")), directory / WEIGHTS)


def inspect_both_ways(directory):
    """Return the record of `directory`, after comparing it with the one from loaded tensors."""
    actual = lorascope.inspect(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inspecting, "defer_tensor_loading", nullcontext)
        expected = lorascope.inspect(directory)
    excluded = {"run": True, "modules": {"__all__": {"norm"}}}
    assert actual.model_dump(exclude=excluded) == expected.model_dump(exclude=excluded)
    assert actual.run.inputs == expected.run.inputs
    assert [module.norm for module in actual.modules] == pytest.approx([m.norm for m in expected.modules], rel=1e-6)
    return actual


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_record_is_equal_for_each_dtype(adapter, dtype, monkeypatch):
    monkeypatch.setattr(stored_tensor, "BLOCK_BYTES", 200)
    edit_tensors(adapter, lambda tensors: {key: tensor.to(dtype) for key, tensor in tensors.items()})
    (adapter / "setup.py").write_text("print(1)")
    record = inspect_both_ways(adapter)
    assert record.modules and record.replaced and record.adapter_hashes and not record.skipped


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"trainable_token_indices": [3, 5]},
        {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    ],
)
def test_record_is_equal_for_each_peft_feature(llama, tmp_path, config):
    record = inspect_both_ways(tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path, **config))
    assert record.modules and not record.skipped


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (torch.zeros(0, 64), "is empty"),
        (torch.zeros(4, 64, dtype=torch.int64), "stored as torch.int64"),
        (torch.zeros(4, 64, dtype=torch.float8_e4m3fn), "stored as torch.float8_e4m3fn"),
        (torch.zeros(5, 64), "config says rank 4"),
        (torch.zeros(()), "config says rank 4"),
    ],
)
def test_refusal_is_equal(adapter, tensor, reason):
    edit_tensors(adapter, lambda tensors: tensors | {PREFIX + "lora_A.weight": tensor})
    assert reason in inspect_both_ways(adapter).skipped[0].why


@pytest.mark.parametrize("edit", [lambda content: content[:-1], lambda content: content + b"\0", lambda _: b""])
def test_damaged_file_is_refused(adapter, edit):
    (adapter / WEIGHTS).write_bytes(edit((adapter / WEIGHTS).read_bytes()))
    assert "cannot be read safely" in inspect_both_ways(adapter).skipped[0].why


@pytest.mark.parametrize("loading", [nullcontext, defer_tensor_loading])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_only_non_finite_value_is_refused(loading, value, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensor, "BLOCK_BYTES", 8)
    extremes = [torch.finfo(dtype).max, torch.finfo(dtype).min, 0, 0]
    for name, values in {"finite": extremes, "diverged": [*extremes, value]}.items():
        save_file({"weight": torch.tensor(values, dtype=dtype)}, tmp_path / f"{name}.safetensors")
    with loading():
        assert read_tensors(tmp_path / "finite.safetensors")["weight"].tolist() == extremes
        with pytest.raises(LorascopeError, match="NaN or infinite"):
            read_tensors(tmp_path / "diverged.safetensors")


def test_file_truncated_during_reading_is_refused(adapter):
    with defer_tensor_loading():
        value = read_adapter(adapter)
        (adapter / WEIGHTS).write_bytes(b"")
        with pytest.raises(LorascopeError, match="truncated"):
            _ = value.digest


def test_memory_does_not_grow_with_a_saved_tensor(adapter):
    head = torch.zeros(1 << 17, 64)
    edit_tensors(adapter, lambda tensors: tensors | {"base_model.model.lm_head.weight": head})
    lorascope.inspect(adapter)  # Imports the detectors.
    tracemalloc.start()
    try:
        assert lorascope.inspect(adapter).parameters > head.numel()
        assert tracemalloc.get_traced_memory()[1] < head.nbytes / 2
    finally:
        tracemalloc.stop()


def test_plugin_detector_gets_torch_tensors(adapter, monkeypatch):
    types = set()

    class TypeDetector(lorascope.Detector):
        name = "types"
        rules = {}

        def detect_backdoors(self, context):
            types.update(type(update.a) for update in context.adapter.updates.values())
            return ()

    monkeypatch.setitem(DETECTORS, "types", TypeDetector)
    lorascope.inspect(adapter)
    assert types == {torch.Tensor}


def test_inspect_imports_no_unused_library(adapter):
    command = [sys.executable, "-X", "importtime", "-m", "lorascope", "inspect", str(adapter), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["modules"]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "safetensors" in imported
    assert not imported & {"torch", "transformers", "peft", "scipy", "matplotlib", "gguf", "huggingface_hub"}
    assert not imported & {"jinja2", "PIL", "httpx", "fastapi", "ray"}
