"""kohya and diffusers adapters, with a tiny SDXL pipeline as the reference."""

import copy
import json

import diffusers
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import lorascope
from lorascope import LorascopeError, read_adapter

COMPONENTS = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
UNET_TARGETS = ("to_q", "to_v", "to_out.0", "ff.net.0.proj", "proj_in", "conv1", "conv_shortcut", "time_emb_proj")
TEXT_TARGETS = ("q_proj", "out_proj", "fc1")
# The original SDXL code numbers the same blocks in one sequence.
ORIGINAL_NAMES = {"down_blocks_1_attentions_0": "input_blocks_3_1", "mid_block_attentions_0": "middle_block_1"}
NAME = "lora_unet_mid_block_attentions_0_proj_in"
KOHYA_PAIR = {f"{NAME}.lora_down.weight": torch.ones(2, 8), f"{NAME}.lora_up.weight": torch.ones(8, 2)}
DIFFUSERS_PAIR = {"unet.conv_in.lora_A.weight": torch.ones(2, 8), "unet.conv_in.lora_B.weight": torch.ones(8, 2)}


@pytest.fixture(scope="module")
def pipeline():
    pipeline = tiny.build_sdxl_pipeline(diffusers.EulerDiscreteScheduler(steps_offset=1), (8, 16), max_length=16)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_latents(pipeline, paths=(), weights=None):
    """Return the pipeline's output with the adapters in `paths`, as diffusers loads and weights them."""
    pipeline = copy.deepcopy(pipeline)
    for index, path in enumerate(paths):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=str(index))
    if weights:
        pipeline.set_adapters(list(map(str, range(len(paths)))), weights)
    options = {"num_inference_steps": 1, "height": 16, "width": 16, "output_type": "latent"}
    return pipeline("a kite", generator=torch.manual_seed(0), **options).images


def save_kohya_adapter(pipeline, path, renames=None):
    """Write random factors with several ranks and integer alphas. With `renames`, only those U-Net blocks."""
    torch.manual_seed(1)
    tensors = {}
    for component, prefix in COMPONENTS.items():
        for module_path, module in getattr(pipeline, component).named_modules():
            if not module_path.endswith(UNET_TARGETS + TEXT_TARGETS):
                continue
            name = module_path.replace(".", "_")
            name = f"text_model_{name}" if name.startswith("encoder") else name
            if renames and component == "unet":
                if not (block := next(filter(name.startswith, renames), None)):
                    continue
                name = name.replace(block, renames[block])
            out_size, *in_shape = module.weight.shape
            rank = 2 if len(in_shape) > 1 else 4
            kernel = [1] * (len(in_shape) - 1)
            tensors[f"{prefix}_{name}.lora_down.weight"] = 0.2 * torch.randn(rank, *in_shape)
            tensors[f"{prefix}_{name}.lora_up.weight"] = 0.2 * torch.randn(out_size, rank, *kernel)
            tensors[f"{prefix}_{name}.alpha"] = torch.tensor(3)
    save_file(tensors, path)
    return path


def save_diffusers_adapter(pipeline, directory):
    """Save with diffusers itself, with scales that only the metadata shows."""
    torch.manual_seed(2)
    arguments = {}
    for component in COMPONENTS:
        targets = list(UNET_TARGETS if component == "unet" else TEXT_TARGETS)
        options = {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"to_q": 1}, "init_lora_weights": False}
        config = peft.LoraConfig(r=3, lora_alpha=2, use_rslora=True, target_modules=targets, **options)
        network = copy.deepcopy(getattr(pipeline, component))
        network.add_adapter(config)
        arguments[f"{component}_lora_layers"] = peft.get_peft_model_state_dict(network)
        arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(directory, **arguments)
    return directory / "pytorch_lora_weights.safetensors"


def assert_same_latents(pipeline, output_directory, expected):
    assert (expected - generate_latents(pipeline)).abs().max() > 0.01
    actual = generate_latents(pipeline, list(output_directory.glob("*.safetensors")))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_merge_of_both_formats_matches_diffusers(pipeline, tmp_path):
    paths = [save_kohya_adapter(pipeline, tmp_path / "a.safetensors"), save_diffusers_adapter(pipeline, tmp_path / "b")]
    expected = generate_latents(pipeline, paths, [0.7, -0.5])
    for name in ("kohya", "diffusers"):
        lorascope.merge(paths, tmp_path / name, weights=[0.7, -0.5], format=name)
        assert_same_latents(pipeline, tmp_path / name, expected)
        assert lorascope.inspect(tmp_path / name).verdict == "nothing-found"


def test_merge_keeps_original_block_names(pipeline, tmp_path):
    path = save_kohya_adapter(pipeline, tmp_path / "a.safetensors", ORIGINAL_NAMES)
    lorascope.merge([path, path], tmp_path / "merged", weights=[1, 0.5], format="kohya")
    assert load_file(tmp_path / "merged/lora.safetensors").keys() == load_file(path).keys()
    assert_same_latents(pipeline, tmp_path / "merged", generate_latents(pipeline, [path], [1.5]))
    with pytest.raises(LorascopeError, match="with `format` kohya"):
        lorascope.merge([path], tmp_path / "converted", format="diffusers")
    save_file(KOHYA_PAIR, tmp_path / "b.safetensors")
    with pytest.raises(LorascopeError, match="two layouts"):
        lorascope.merge([path, tmp_path / "b.safetensors"], tmp_path / "mixed", format="kohya")


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("unet.mid_block.attn1.processor.to_out_lora.{}.weight", "unet.mid_block.attn1.to_out.0"),
        ("unet.mid_block.attn1.to_q.lora.{}.weight", "unet.mid_block.attn1.to_q"),
        ("text_encoder.text_model.self_attn.to_k_lora.{}.weight", "text_encoder.text_model.self_attn.k_proj"),
        ("text_encoder.text_model.mlp.fc1.lora_linear_layer.{}.weight", "text_encoder.text_model.mlp.fc1"),
    ],
)
def test_read_adapter_accepts_legacy_diffusers_keys(key, expected, tmp_path):
    tensors = {key.format("down"): torch.ones(2, 8), key.format("up"): torch.ones(6, 2)}
    torch.save(tensors, tmp_path / "pytorch_lora_weights.bin")
    assert {path: update.shape for path, update in read_adapter(tmp_path).updates.items()} == {expected: (6, 8)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{NAME}.hada_w1_a": torch.ones(8, 2)}, "LyCORIS LoHa"),
        ({f"{NAME}.lokr_w1": torch.ones(2, 2)}, "LyCORIS LoKr"),
        ({f"{NAME}.oft_blocks": torch.ones(2, 2, 2)}, "OFT"),
        (KOHYA_PAIR | {f"{NAME}.lora_mid.weight": torch.ones(2, 2, 3, 3)}, "Tucker"),
        (KOHYA_PAIR | {f"{NAME}.dora_scale": torch.ones(8)}, "DoRA"),
        (KOHYA_PAIR | {f"{NAME}.alpha": torch.tensor(0.0)}, "non-zero"),
        (KOHYA_PAIR | DIFFUSERS_PAIR, "no part of a kohya LoRA"),
        (KOHYA_PAIR | {f"{NAME}.lora_up.weight": torch.full((8, 2), torch.nan)}, "NaN"),
        (DIFFUSERS_PAIR | {"unet.conv_in.weight": torch.ones(8, 8)}, "no factor"),
        (DIFFUSERS_PAIR | {"unet.conv_in.alpha": torch.tensor(1.0)}, "alpha"),
        ({"diffusion_model.blocks.0.q.lora_A.weight": torch.ones(2, 8)}, "ComfyUI"),
        ({"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 8)}, "no adapter_config.json"),
    ],
)
def test_inspect_names_unsupported_variant(tensors, message, tmp_path):
    save_file(tensors, tmp_path / "style.safetensors")
    record = lorascope.inspect(tmp_path / "style.safetensors")
    assert record.verdict == "incomplete" and message in record.skipped[0].why


@pytest.mark.parametrize(
    ("metadata", "message"),
    [("[]", "JSON object"), (json.dumps({"unet.r": 3}), "says 3"), ('{"unet.init_lora_weights": "pissa"}', "pissa")],
)
def test_read_adapter_refuses_inconsistent_metadata(metadata, message, tmp_path):
    save_file(DIFFUSERS_PAIR, tmp_path / "style.safetensors", {"lora_adapter_metadata": metadata})
    with pytest.raises(LorascopeError, match=message):
        read_adapter(tmp_path)


def test_scan_gives_file_findings_and_never_passes(tmp_path):
    save_file(KOHYA_PAIR, tmp_path / "style.safetensors")
    assert lorascope.scan(tmp_path).verdict == "incomplete"
    (tmp_path / "install.py").write_text("print()\n")
    record = lorascope.scan(tmp_path)
    assert [(finding.rule, finding.file) for finding in record.findings] == [("code", "install.py")]
    assert not record.is_probed
