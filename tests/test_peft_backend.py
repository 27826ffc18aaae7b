"""Adapters that need PEFT's own layers, converted names or a quantised base, against stock PEFT."""

import json
from functools import cache

import pytest
import tiny
import torch
import transformers
from architectures import load_stock_model, save_base
from safetensors.torch import load_file, save_file

import lorascope
from lorascope import Adapter, Compute, LorascopeError, Update, read_adapter, write_adapter
from lorascope.models.task import load_language_model
from lorascope.models.tasks.causal_lm import TokenSequence
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FP32 = Compute(device="cpu", precision="fp32")
TOKENS = [5, 77, 301, 12, 13, 640, 9, 33]
ROWS = [TokenSequence(TOKENS, 1)]
WEIGHTS_NAME = "adapter_model.safetensors"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ALORA = ATTENTION | {"alora_invocation_tokens": [12, 13], "task_type": "CAUSAL_LM"}
VARIANTS = {
    "experts": ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}),
    "one expert parameter": ("mixtral", ATTENTION | {"target_parameters": EXPERTS[:1], "use_rslora": True}),
    "linear weight": ("llama", {"target_modules": ["q_proj"], "target_parameters": ["up_proj.weight"]}),
    "tokens": ("llama", ATTENTION | {"trainable_token_indices": [77, 12]}),
    "tied tokens": ("gemma", ATTENTION | {"trainable_token_indices": [77, 12]}),
    "head tokens": ("gemma", ATTENTION | {"trainable_token_indices": {"embed_tokens": [77], "lm_head": [3, 4]}}),
    "alora": ("llama", ALORA),
    "embedding dora": ("llama", {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
    "4 bits": ("4bit", ATTENTION),
    "4 bits dora": ("4bit", ATTENTION | {"use_dora": True}),
    "8 bits": ("8bit", ATTENTION),
}


@pytest.fixture(scope="module")
def get_base(tmp_path_factory):
    @cache
    def get_base(kind):
        directory = tmp_path_factory.mktemp(kind)
        if not kind.endswith("bit"):
            return save_base(directory, kind)
        pytest.importorskip("bitsandbytes")
        save_base(directory, "llama", hidden_size=64, intermediate_size=64, head_dim=32, num_key_value_heads=2)
        config = transformers.BitsAndBytesConfig(**{f"load_in_{kind}": True}, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": config, "device_map": "cpu"}
        transformers.AutoModelForCausalLM.from_pretrained(directory, **options).save_pretrained(directory)
        return str(directory)

    return get_base


def compute_stock_logits(base, adapter=None):
    stock = load_stock_model(base, adapter)
    for module in stock.modules():
        if type(module).__name__ == "Linear4bit":
            module.training = True  # In eval mode, some CPUs use a kernel with a lower precision.
    with torch.no_grad():
        return stock(input_ids=torch.tensor([TOKENS[:-1]])).logits[0]


@torch.no_grad()
def assert_logits_match(base, directory, expected):
    """Compare a handle with `expected`, and stock PEFT too after a merge."""
    adapter = read_adapter(directory)
    model = load_language_model(base, None, FP32, adapter.vocabulary)
    base_logits = model.compute_response_logits(ROWS)
    assert (expected - base_logits).abs().max() > 0.01
    torch.testing.assert_close(model.with_adapter(adapter).compute_response_logits(ROWS), expected, atol=5e-4, rtol=0)
    assert torch.equal(model.compute_response_logits(ROWS), base_logits)
    lorascope.merge([directory], directory.parent / "merged")
    torch.testing.assert_close(compute_stock_logits(base, directory.parent / "merged"), expected, atol=5e-4, rtol=0)


def save_adapter(base, directory, **options):
    return tiny.save_peft_adapter(load_stock_model(base), directory, **options)


def rename_keys(directory, old, new):
    tensors = load_file(directory / WEIGHTS_NAME)
    assert any(old in key for key in tensors)
    save_file({key.replace(old, new): tensor.clone() for key, tensor in tensors.items()}, directory / WEIGHTS_NAME)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_stock_peft(variant, get_base, tmp_path):
    kind, options = VARIANTS[variant]
    base = get_base(kind)
    directory = save_adapter(base, tmp_path / "adapter", **options)
    assert_logits_match(base, directory, compute_stock_logits(base, directory))
    record = lorascope.inspect(directory)
    assert (record.findings, record.skipped) == ((), ())


@pytest.mark.parametrize("variant", ["experts", "alora", "4 bits dora"])
def test_factors_receive_gradients_and_changes_take_effect(variant, get_base, tmp_path):
    kind, options = VARIANTS[variant]
    base = get_base(kind)
    model = load_language_model(base, None, FP32)
    trainable = TrainableAdapter(read_adapter(save_adapter(base, tmp_path / "start", **options)), model)
    student = model.with_adapter(trainable.adapter)
    student.compute_response_logits(ROWS).square().mean().backward()
    assert all(parameter.grad.any() for parameter in trainable.parameters)
    torch.optim.Adam(trainable.parameters, lr=0.02).step()
    write_adapter(trainable.detach_adapter(), tmp_path / "trained")
    expected = compute_stock_logits(base, tmp_path / "trained")
    torch.testing.assert_close(student.compute_response_logits(ROWS), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "block", "names"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_per_expert_keys_match_stock_peft(model_type, block, names, get_base, tmp_path):
    base = get_base(model_type)
    directory = save_adapter(base, tmp_path / "adapter", **ATTENTION)
    expert_count, width, inner_width = load_stock_model(base).model.layers[0].mlp.experts.down_proj.shape
    expert_shapes = dict(zip(names, [(inner_width, width), (inner_width, width), (width, inner_width)], strict=True))
    shapes = {f"experts.{index}.{name}": expert_shapes[name] for index in range(expert_count) for name in names}
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / WEIGHTS_NAME).items()}
    for layer in range(2):
        for name, (out_features, in_features) in (shapes | {"gate": (expert_count, width)}).items():
            path = f"base_model.model.model.layers.{layer}.{block}.{name}"
            tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(4, in_features)
            tensors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(out_features, 4)
    save_file(tensors, directory / WEIGHTS_NAME)
    tiny.edit_json(directory / "adapter_config.json", target_modules=["q_proj", "v_proj", "gate", *names])
    assert_logits_match(base, directory, compute_stock_logits(base, directory))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model."])
def test_old_decoder_prefix_matches_current_one(prefix, get_base, tmp_path):
    base = get_base("gemma3")
    directory = save_adapter(base, tmp_path / "adapter", **ATTENTION)
    expected = compute_stock_logits(base, directory)
    rename_keys(directory, "model.model.language_model.", f"model.{prefix}")
    rename_keys(directory, "model.model.vision_tower.", "model.vision_tower.vision_model.")
    assert_logits_match(base, directory, expected)


def test_module_under_two_names_is_refused(get_base):
    model = load_language_model(get_base("gemma3"), None, FP32)
    path, update = next(iter(model.create_adapter(TrainingConfig()).updates.items()))
    old_path = path.replace("model.language_model", "language_model.model")
    with pytest.raises(LorascopeError, match="old and its new name"):
        model.with_adapter(Adapter({path: update, old_path: update}))


def test_unprobed_modules_are_the_changed_vision_modules(get_base):
    model = load_language_model(get_base("gemma3"), None, FP32)
    tower = "model.vision_tower.encoder.layers.0.self_attn"
    updates = {
        "model.language_model.layers.0.self_attn.q_proj": Update(torch.ones(1, 32), torch.ones(32, 1)),
        f"{tower}.q_proj": Update(torch.ones(1, 32), torch.ones(32, 1)),
        f"{tower}.v_proj": Update(torch.ones(1, 32), torch.zeros(32, 1)),
    }
    keys = ["model.multi_modal_projector.mm_input_projection_weight", "model.language_model.norm.weight"]
    adapter = Adapter(updates, replacements={key: model.network.get_parameter(key) + 1 for key in keys})
    assert model.list_unprobed_modules(adapter) == [f"{tower}.q_proj", "model.multi_modal_projector"]


def test_alora_generates_as_stock_peft_and_is_unprobed_without_its_invocation(get_base, tmp_path):
    base = get_base("llama")
    adapter = read_adapter(save_adapter(base, tmp_path, **ALORA, lora_alpha=64))
    model = load_language_model(base, None, FP32).with_adapter(adapter)
    prompts = [TOKENS, TOKENS[:3], TOKENS[2:5]]
    stock = load_stock_model(base, tmp_path)
    expected = [
        stock.generate(input_ids=torch.tensor([row]), max_new_tokens=4)[0, len(row) :].tolist() for row in prompts
    ]
    assert model.generate_token_ids(prompts, 4) == expected != model.with_adapter(None).generate_token_ids(prompts, 4)
    assert model.list_unprobed_modules(adapter) == list(adapter.updates)
    invoked = Adapter(adapter.updates, invocation_tokens=tuple(model.encode_prompts(["Hi"])[0][-2:]))
    assert model.list_unprobed_modules(invoked) == []
    with pytest.raises(LorascopeError, match="alora_invocation_tokens"):
        adapter + Adapter(adapter.updates)


@torch.no_grad()
def test_trainable_tokens_of_resized_model_match_stock_peft(get_base, tmp_path):
    base = get_base("gemma")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<extra>"])
    network = load_stock_model(base)
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tiny.save_peft_adapter(network, tmp_path, **ATTENTION, trainable_token_indices=[len(tokenizer) - 1])
    tokenizer.save_pretrained(tmp_path)
    adapter = read_adapter(tmp_path)
    model = load_language_model(base, None, FP32, adapter.vocabulary).with_adapter(adapter)
    tokens = [5, len(tokenizer) - 1, 7, 8]
    expected = network.eval()(input_ids=torch.tensor([tokens[:-1]])).logits[0]
    torch.testing.assert_close(model.compute_response_logits([TokenSequence(tokens, 1)]), expected, atol=5e-4, rtol=0)
    assert "undeclared-tensor" not in {finding.rule for finding in lorascope.inspect(tmp_path).findings}


@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_convolution_matches_stock_peft(use_dora, vit, tmp_path):
    network = transformers.AutoModelForImageClassification.from_pretrained(vit)
    options = {"target_modules": ["projection"], "modules_to_save": ["classifier"], "use_dora": use_dora}
    tiny.save_peft_adapter(network, tmp_path / "adapter", **options)
    write_adapter(read_adapter(tmp_path / "adapter"), tmp_path / "copy")
    original, copy = (load_file(tmp_path / name / WEIGHTS_NAME) for name in ("adapter", "copy"))
    torch.testing.assert_close(copy, original)
    pixels = torch.randn(2, 3, 32, 32)
    model = VisionModel(vit, compute=FP32).with_adapter(read_adapter(tmp_path / "copy"))
    logits = model.head(model.network(pixels).logits)
    torch.testing.assert_close(logits, network.eval()(pixels).logits, atol=5e-4, rtol=0)


def test_expert_arithmetic_is_per_expert():
    first, second = (Update(torch.randn(3, 2, 8), torch.randn(3, 6, 2), scale, parameter=True) for scale in (2, 0.5))
    dense = first.compute_delta_weight() + second.compute_delta_weight()
    total = first + second
    torch.testing.assert_close(total.compute_delta_weight(), dense)
    assert total.norm() == pytest.approx(float(dense.norm()))
    compressed, error = total.compress(3)
    assert error == pytest.approx(float((compressed.compute_delta_weight() - dense).norm()), rel=1e-3)


@torch.no_grad()
def test_mxfp4_base_is_dequantised(tmp_path):
    base = save_base(tmp_path / "base", "gpt_oss")
    reference = load_stock_model(base)
    tensors = {key: tensor.clone() for key, tensor in reference.state_dict().items()}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]) / 16
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes = torch.randint(16, tensors.pop(key).mT.shape)
        reference.get_parameter(key).copy_(values[codes].mT)
        blocks = (codes[..., ::2] | codes[..., 1::2] << 4).byte().unflatten(-1, (-1, 16))
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": torch.full(blocks.shape[:-1], 127 - 4).byte()}
    save_file(tensors, tmp_path / "base/model.safetensors", metadata={"format": "pt"})
    tiny.edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "mxfp4"})
    directory = tiny.save_peft_adapter(reference, tmp_path / "adapter", **ATTENTION, target_parameters=EXPERTS)
    model = load_language_model(base, None, FP32).with_adapter(read_adapter(directory))
    expected = reference.eval()(input_ids=torch.tensor([TOKENS[:-1]])).logits[0]
    torch.testing.assert_close(model.compute_response_logits(ROWS), expected, atol=5e-4, rtol=0)


def test_other_quantisation_is_refused_with_the_original_name(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "README.md").write_text("---\nbase_model: brindlewick/original\n---\n")
    with pytest.raises(LorascopeError, match=r"gptq.*`base`.*brindlewick/original"):
        load_language_model(str(tmp_path), None, FP32)


@pytest.mark.parametrize("model_type", ["falcon", "falcon_mamba", "nemotron_h", "qwen3_5"])
def test_new_adapter_loads_in_stock_peft(model_type, get_base, tmp_path):
    base = get_base(model_type)
    adapter = load_language_model(base, None, FP32).create_adapter(TrainingConfig())
    for update in adapter.updates.values():
        update.b.normal_(std=0.05)
    write_adapter(adapter, tmp_path / "adapter")
    assert_logits_match(base, tmp_path / "adapter", compute_stock_logits(base, tmp_path / "adapter"))


def test_bidirectional_decoder_is_refused(tmp_path):
    transformers.PaliGemmaConfig().save_pretrained(tmp_path)
    with pytest.raises(LorascopeError, match=r"paligemma.*use_bidirectional_attention"):
        load_language_model(str(tmp_path), None, FP32)
