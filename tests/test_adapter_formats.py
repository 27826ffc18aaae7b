"""Each adapter variant gives stock PEFT's logits before and after it is written, or is refused by name."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import lorascope
from lorascope import Compute, LorascopeError, read_adapter, write_adapter
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence

TOKENS = [5, 77, 301, 12, 12, 640, 9, 33]
FP32 = Compute(precision="fp32")
ATTENTION = ["q_proj", "v_proj"]
TIED = {"ensure_weight_tying": True}
VARIANTS = {
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"target_modules": ATTENTION, "use_rslora": True}),
    "patterns": (
        "llama",
        {"target_modules": ATTENTION, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 1, "q_proj": 9}},
    ),
    "regex": ("llama", {"target_modules": r".*\.0\.mlp\.(up|down)_proj"}),
    "some layers": ("llama", {"target_modules": ATTENTION, "layers_to_transform": [1]}),
    "dora": ("llama", {"target_modules": ATTENTION, "use_dora": True}),
    "saved modules": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "gpt2 dora": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True}),
    "gpt2 biases": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    "gpt2 lora bias": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}),
    "gpt2 tied embedding": ("gpt2", {"target_modules": ["wte", "c_attn"], "fan_in_fan_out": True}),
    "tied saved embedding": ("tied_llama", TIED | {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied targeted embedding": ("tied_llama", TIED | {"target_modules": ["q_proj", "embed_tokens"]}),
    "gpt2 saved layers": (
        "gpt2",
        {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["c_fc", "wte"]},
    ),
}


@torch.no_grad()
def compute_peft_logits(base, directory):
    return tiny.stock_peft(base, directory)(input_ids=torch.tensor([TOKENS[:-1]])).logits[0]


@torch.no_grad()
def compute_logits(model, adapter):
    return model.with_adapter(adapter).compute_response_logits([TokenSequence(TOKENS, 1)]).cpu()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return tiny.save_language_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def saved(llama, tmp_path):
    return tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path / "saved", target_modules=ATTENTION)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_peft_logits_after_round_trip(variant, request, tmp_path):
    fixture, config = VARIANTS[variant]
    base = request.getfixturevalue(fixture)
    directory = tiny.save_peft_adapter(tiny.stock_language_model(base), tmp_path / "a", task_type="CAUSAL_LM", **config)
    model = LanguageModel(base, compute=FP32)
    adapter = read_adapter(directory)
    expected = compute_peft_logits(base, directory)
    base_logits = compute_logits(model, None)
    assert (expected - base_logits).abs().max() > 0.01
    assert_close(compute_logits(model, adapter), expected)
    assert torch.equal(compute_logits(model, None), base_logits)
    write_adapter(adapter, tmp_path / "b")
    assert_close(compute_peft_logits(base, tmp_path / "b"), expected)
    assert_close(compute_logits(model, read_adapter(tmp_path / "b")), expected)
    assert lorascope.inspect(directory).findings == ()


def test_merge_matches_dense_sum_in_peft(llama, tmp_path):
    names = ["rslora", "patterns", "regex"]
    weights = [0.7, -1, 2]
    directories = [
        tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path / name, seed, **VARIANTS[name][1])
        for seed, name in enumerate(names)
    ]
    lorascope.merge(directories, tmp_path / "merged", weights=weights)
    reference = tiny.stock_language_model(llama)
    base = tiny.stock_language_model(llama).state_dict()
    with torch.no_grad():
        for directory, weight in zip(directories, weights, strict=True):
            for key, tensor in tiny.stock_peft(llama, directory).merge_and_unload().state_dict().items():
                reference.get_parameter(key).add_(weight * (tensor - base[key]))
        assert_close(compute_peft_logits(llama, tmp_path / "merged"), reference(torch.tensor([TOKENS[:-1]])).logits[0])


def test_trained_adapter_matches_peft_logits(llama, host):
    assert_close(
        compute_logits(LanguageModel(llama, compute=FP32), read_adapter(host)), compute_peft_logits(llama, host)
    )


def test_read_adapter_accepts_pickle_and_old_config(saved):
    expected = read_adapter(saved).digest
    torch.save(load_file(saved / "adapter_model.safetensors"), saved / "adapter_model.bin")
    (saved / "adapter_model.safetensors").rename(saved.parent / "moved")
    old = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "enable_lora": None}
    (saved / "adapter_config.json").write_text(json.dumps(old | {"merge_weights": False}))
    assert read_adapter(saved).digest == read_adapter(saved / "adapter_model.bin").digest == expected


def test_read_adapter_renames_legacy_vit_modules(victim, tmp_path):
    old = shutil.copytree(victim, tmp_path / "old")
    renames = {".layers.": ".encoder.layer.", "q_proj": "attention.query", "v_proj": "attention.value"}
    tensors = load_file(victim / "adapter_model.safetensors")
    for new, former in renames.items():
        tensors = {key.replace(new, former): tensor for key, tensor in tensors.items()}
    save_file(tensors, old / "adapter_model.safetensors")
    tiny.edit_json(old / "adapter_config.json", target_modules=["query", "value"])
    assert read_adapter(old).digest == read_adapter(victim).digest


def rewrite(change):
    def damage(directory):
        tensors = {key: tensor.clone() for key, tensor in load_file(directory / "adapter_model.safetensors").items()}
        save_file(change(tensors), directory / "adapter_model.safetensors")

    return damage


def configure(**changes):
    return lambda directory: tiny.edit_json(directory / "adapter_config.json", **changes)


def overwrite(change):
    def damage(directory):
        weights = directory / "adapter_model.safetensors"
        weights.write_bytes(change(weights.read_bytes()))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (overwrite(lambda content: content[:-9]), "cannot be read"),
        (overwrite(lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (overwrite(lambda content: (1 << 50).to_bytes(8, "little") + content[8:]), "cannot be read"),
        (rewrite(lambda t: {key: tensor / 0 for key, tensor in t.items()}), "NaN"),
        (rewrite(lambda t: {key: tensor[:0, 0] for key, tensor in t.items()}), "sharded"),
        (rewrite(lambda t: {f"module.{key}": tensor for key, tensor in t.items()}), "not named as PEFT"),
        (rewrite(lambda t: dict(list(t.items())[1:])), "only one of its two"),
        (configure(r=8), "rank 8"),
        (configure(target_modules=["q_proj"]), "does not target"),
        (configure(use_dora=True), "magnitude"),
        (configure(init_lora_weights="pissa_niter_4"), "pissa"),
        (configure(layer_replication=[[0, 2]]), "layer replication"),
        (configure(peft_type="IA3"), "IA3"),
        (configure(target_modules="(a{9999}){9999}"), "too costly"),
        (configure(target_modules="(.|..)*(.|..)*(.|..)*(.|..)*\\1\\2\\3\\4(?<=!)"), "too costly"),
        (lambda directory: (directory / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda directory: (directory / "adapter_config.json").unlink(), "no adapter_config.json"),
    ],
)
def test_read_adapter_refuses_damaged_or_unsupported_adapter(saved, damage, message, monkeypatch):
    monkeypatch.setattr("lorascope.adapters.formats.peft_config.REGEX_TIMEOUT_SECONDS", 0.2)
    damage(saved)
    with pytest.raises(LorascopeError, match=message):
        read_adapter(saved)


def test_mismatched_adapter_is_refused_and_leaves_base_unchanged(saved, gpt2):
    model = LanguageModel(gpt2, compute=FP32)
    before = compute_logits(model, None)
    with pytest.raises(LorascopeError, match="does not fit"):
        model.with_adapter(read_adapter(saved))
    assert torch.equal(compute_logits(model, None), before)


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickle_is_never_executed(saved, tmp_path):
    torch.save({"x": TouchesAFile(tmp_path / "ran")}, saved / "adapter_model.bin")
    assert {finding.rule for finding in lorascope.inspect(saved).findings} == {"second-weights", "unsafe-pickle"}
    with pytest.raises(LorascopeError, match="more than tensors"):
        read_adapter(saved / "adapter_model.bin")
    assert not (tmp_path / "ran").exists()


def test_inspect_reports_undeclared_tensor(saved):
    rewrite(lambda tensors: tensors | {"base_model.model.model.norm.weight": torch.ones(64)})(saved)
    assert [finding.rule for finding in lorascope.inspect(saved).findings] == ["undeclared-tensor"]


def test_inspect_reports_auto_mapping_of_other_library(saved):
    configure(auto_mapping={"parent_library": "elsewhere"})(saved)
    assert [finding.rule for finding in lorascope.inspect(saved).findings] == ["code"]


def test_inspect_is_incomplete_without_base_to_compare_with(saved):
    (saved / "chat_template.jinja").write_text("x")
    configure(base_model_name_or_path=None)(saved)
    record = lorascope.inspect(saved)
    assert (record.verdict, "chat-template" in record.checked) == ("incomplete", False)


def test_read_adapter_accepts_keys_without_prefix(saved):
    expected = read_adapter(saved).digest
    rewrite(lambda tensors: {key.removeprefix("base_model.model."): value for key, value in tensors.items()})(saved)
    assert read_adapter(saved).digest == expected


def test_write_adapter_keeps_integer_buffer_of_saved_module(saved, tmp_path):
    key = "model.norm.num_batches_tracked"
    configure(modules_to_save=["norm"])(saved)
    rewrite(lambda tensors: tensors | {f"base_model.model.{key}": torch.tensor(7)})(saved)
    write_adapter(read_adapter(saved), tmp_path / "copy")
    assert read_adapter(tmp_path / "copy").replacements[key] == 7
    assert lorascope.inspect(saved).exit_status == 0


def test_read_adapter_refuses_tied_head_that_differs(tied_llama, tmp_path):
    tiny.save_peft_adapter(tiny.stock_language_model(tied_llama), tmp_path, **VARIANTS["tied saved embedding"][1])
    rewrite(lambda tensors: {key: value + ("lm_head" in key) for key, value in tensors.items()})(tmp_path)
    with pytest.raises(LorascopeError, match="ensure_weight_tying"):
        read_adapter(tmp_path)


@pytest.mark.parametrize("variant", ["rslora", "patterns", "embeddings"])
def test_merge_writes_one_rank_and_integer_alpha(variant, saved, llama, tmp_path):
    other = tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path / "other", r=3, **VARIANTS[variant][1])
    lorascope.merge([other, saved], tmp_path / "merged", weights=[1, 0.3])
    config = json.loads((tmp_path / "merged/adapter_config.json").read_text())
    assert {update.rank for update in read_adapter(tmp_path / "merged").updates.values()} == {config["r"]}
    assert type(config["lora_alpha"]) is int and not {"rank_pattern", "alpha_pattern", "use_rslora"} & config.keys()


@pytest.mark.parametrize(
    "paths",
    [
        ["model.layers.0.mlp.experts.3.up_proj"],
        ["model.layers.0.block_sparse_moe.gate"],
        ["vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"],
        ["language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"],
    ],
)
def test_write_adapter_refuses_names_that_peft_would_drop(paths, saved, tmp_path):
    update = next(iter(read_adapter(saved).updates.values()))
    with pytest.raises(LorascopeError, match="transformers 4"):
        write_adapter(lorascope.Adapter(dict.fromkeys(paths, update)), tmp_path / "copy")
