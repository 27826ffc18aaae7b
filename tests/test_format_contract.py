"""Every registered format reads what was written, and a damaged file never passes."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file

import lorascope
from lorascope import Adapter, LorascopeError, Update, read_adapter, write_adapter
from lorascope.adapters import locate_weights
from lorascope.adapters.format import IMAGE_GENERATION_TASK
from lorascope.registries import FORMATS

WRITABLE_FORMATS = [name for name in FORMATS if FORMATS.create(name).is_writable]


def write_mlx_adapter(adapter, directory):
    tensors = {
        f"{path}.lora_{factor}": getattr(update, factor).T.contiguous()
        for path, update in adapter.updates.items()
        for factor in "ab"
    }
    save_file(tensors, directory / "adapters.safetensors")
    config = {"model": adapter.base_model, "fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 1.5}}
    (directory / "adapter_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    """A language model's adapter and an image generator's, by `is_for_image_generators`."""
    directory = tmp_path_factory.mktemp("saved")
    tiny.save_peft_adapter(tiny.stock_language_model(llama), directory, target_modules=["q_proj", "k_proj", "v_proj"])
    updates = {
        "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q": Update(torch.randn(4, 8), torch.randn(8, 4), 2),
        "unet.mid_block.resnets.0.conv1": Update.from_convolution(torch.randn(2, 8, 3, 3), torch.randn(8, 2, 1, 1)),
    }
    return {False: read_adapter(directory), True: Adapter(updates, "owner/pipeline", task=IMAGE_GENERATION_TASK)}


@pytest.mark.parametrize("name", FORMATS)
def test_format_reads_what_was_written(name, adapters, tmp_path):
    adapter_format = FORMATS.create(name)
    expected = adapters[adapter_format.is_for_image_generators]
    write = adapter_format.write_adapter if adapter_format.is_writable else {"mlx": write_mlx_adapter}[name]
    write(expected, tmp_path)
    location = locate_weights(tmp_path)
    assert location.format.name == name and any(map(location.weights.match, adapter_format.file_patterns))
    actual = read_adapter(tmp_path)
    assert actual.updates.keys() == expected.updates.keys()
    for path, update in expected.updates.items():
        assert actual.updates[path].layout == update.layout
        torch.testing.assert_close(actual.updates[path].compute_delta_weight(), update.compute_delta_weight())
    assert adapter_format.is_for_image_generators or actual.digest == expected.digest
    assert adapter_format.read_base_name(location.weights) == (expected.base_model, None)
    assert lorascope.inspect(tmp_path).verdict == lorascope.inspect(location.weights).verdict == "nothing-found"
    location.weights.write_bytes(location.weights.read_bytes()[:-9])
    assert lorascope.inspect(location.weights).verdict == "incomplete"
    assert lorascope.inspect(tmp_path).verdict == "incomplete"


@pytest.mark.parametrize("name", WRITABLE_FORMATS)
def test_format_refuses_adapter_of_other_model_kind(name, adapters, tmp_path):
    adapter = adapters[not FORMATS[name].is_for_image_generators]
    with pytest.raises(LorascopeError, match=f"'{name}' cannot hold an adapter for"):
        write_adapter(adapter, tmp_path / "output", format=name)
    assert not (tmp_path / "output").exists()
