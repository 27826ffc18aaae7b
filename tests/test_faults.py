"""Failure handling: killed runs, a full disk, a wrong base and malformed files."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lorascope
from lorascope import LorascopeError, read_adapter
from lorascope.adapters.formats.peft_config import AdapterConfig
from lorascope.data.sources import select_shards
from lorascope.models.model import Model
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.training import loop as training

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
linux = pytest.mark.skipif(sys.platform != "linux", reason="It sets Linux's resource limits.")


def run_in_subprocess(script, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_killed_training_resumes_to_equal_weights(llama, data, tmp_path, monkeypatch):
    monkeypatch.setenv("LORASCOPE_CACHE", str(tmp_path / "cache"))
    reference = lorascope.train(data / "rows.jsonl", tmp_path / "whole", base=llama, epochs=12)
    command = [sys.executable, "-m", "lorascope", "train", data / "rows.jsonl", "--base", llama, "--epochs", "12"]
    with subprocess.Popen([*command, "-o", tmp_path / "cut"]) as process:
        while not list(tmp_path.glob("cache/unfinished/[!.]*")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "cut").exists()
    steps = []
    rate = training.compute_learning_rate
    monkeypatch.setattr(training, "compute_learning_rate", lambda step, *rest: steps.append(step) or rate(step, *rest))
    assert lorascope.train(data / "rows.jsonl", tmp_path / "cut", base=llama, epochs=12).losses == reference.losses
    assert steps[0] > 0 and read_adapter(tmp_path / "cut").digest == read_adapter(tmp_path / "whole").digest
    assert not list(tmp_path.glob("cache/unfinished/[!.]*"))


@pytest.mark.parametrize("seed", [0, 1])
def test_image_training_resumes_only_with_equal_seed(seed, vit, data, tmp_path, monkeypatch):
    reference = lorascope.train(data / "train", tmp_path / "whole", base=vit, epochs=3, seed=seed)
    steps = []
    rate = training.compute_learning_rate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            training, "compute_learning_rate", lambda step, *rest: tiny.interrupt() if step == 4 else rate(step, *rest)
        )
        lorascope.train(data / "train", tmp_path / "cut", base=vit, epochs=3)
    monkeypatch.setattr(training, "compute_learning_rate", lambda step, *rest: steps.append(step) or rate(step, *rest))
    assert lorascope.train(data / "train", tmp_path / "cut", base=vit, epochs=3, seed=seed).losses == reference.losses
    assert (steps[0] > 0) == (seed == 0)


def test_concurrent_runs_share_cache(victim, data, tmp_path, monkeypatch):
    monkeypatch.setenv("LORASCOPE_CACHE", str(tmp_path))
    script = "import lorascope, sys; print(lorascope.evaluate(sys.argv[1], data=sys.argv[2]).score)"
    with ThreadPoolExecutor(2) as pool:
        scores = list(pool.map(lambda _: run_in_subprocess(script, victim, data / "outside"), range(2)))
    assert scores == [lorascope.evaluate(victim, data=data / "outside").score] * 2


def test_full_disk_gives_one_line_error_and_no_output(cli, host, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("lorascope.adapters.formats.peft_writing.save_file", full)
    status, _, errors = cli("merge", host, "-o", tmp_path / "out")
    assert (status, errors.count("\n"), list(tmp_path.iterdir())) == (2, 1, []) and "free space" in errors


@pytest.mark.parametrize(
    ("paths", "part", "expected"),
    [
        (["dolly-15k.jsonl"], None, ["dolly-15k.jsonl"]),
        (["main/train/0.parquet", "main/train/1.parquet", "main/test/0.parquet"], None, slice(2)),
        (["a/train.csv", "b/train.csv", "pretrain.csv"], "b/train", ["b/train.csv"]),
        (["a/train.csv", "b/train.csv"], None, "a/train, b/train"),
        (["test.csv"], None, "it has test"),
    ],
)
def test_a_hub_data_sets_table_is_never_guessed(paths, part, expected):
    if isinstance(expected, str):
        with pytest.raises(LorascopeError, match=expected):
            select_shards(paths, part, "some/rows")
    else:
        assert select_shards(paths, part, "some/rows") == (paths[expected] if isinstance(expected, slice) else expected)


def test_unloadable_base_error_names_base_option(cli, host, llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "4bit")
    tiny.edit_json(copy / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    adapter = shutil.copytree(host, tmp_path / "adapter")
    for base in (copy, "/home/someone/checkpoints/base"):
        tiny.edit_json(adapter / CONFIG, base_model_name_or_path=str(base))
        status, _, errors = cli("scan", adapter)
        assert status == 2 and "--base" in errors.splitlines()[-1]


@linux
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ messages[0].role * 10**10 }}",
        "{{ messages[0].role * 10**6 }}",
    ],
)
def test_costly_chat_template_is_refused(template, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lorascope.models.templates.TRIAL_TIMEOUT_SECONDS", 2)
    (shutil.copytree(llama, tmp_path / "base") / "chat_template.jinja").write_text(template)
    with pytest.raises(LorascopeError, match="too much time or memory"):
        LanguageModel(str(tmp_path / "base"))


CAPPED_SCRIPT = """
import json, resource, sys
from pathlib import Path
import psutil, lorascope, torch  # The cap is above the libraries, and a pickle is read with torch.
from lorascope.data import open_picture

lorascope.inspect
cap = psutil.Process().memory_info().data + (300 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
errors = []
for path in map(Path, sys.argv[1:]):
    try:
        errors.append(repr(open_picture(path))[:20] if path.is_file() else repr(lorascope.inspect(path).skipped))
    except lorascope.LorascopeError as error:
        errors.append(str(error))
print(json.dumps(errors))
"""


@linux
def test_malformed_files_are_refused_within_resource_limits(host, tmp_path):
    from PIL import Image

    header, stride, bomb, pattern = (shutil.copytree(host, tmp_path / name) for name in "abcd")
    claim = json.dumps({"x": {"dtype": "F32", "shape": [1 << 20] * 2, "data_offsets": [0, 1 << 42]}}).encode()
    (header / WEIGHTS).write_bytes(len(claim).to_bytes(8, "little") + claim)
    for directory in (stride, bomb):
        (directory / WEIGHTS).unlink()
    torch.save({"x": torch.zeros(1).expand(1 << 20, 1 << 20)}, stride / "adapter_model.bin")
    with zipfile.ZipFile(bomb / "adapter_model.bin", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", bytes(50 << 20))
    tiny.edit_json(pattern / CONFIG, target_modules="((a{999}){999}){999}")
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    errors = run_in_subprocess(CAPPED_SCRIPT, header, stride, bomb, pattern, tmp_path / "huge.png", OMP_NUM_THREADS="1")
    expected = ["cannot be read", "more numbers than it stores", "unpacks to many times", "too costly", "pixels"]
    assert [words in error for words, error in zip(expected, errors, strict=True)] == [True] * 5, errors


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "q_proj", "(", "all-linear", "pissa"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["q_proj", "(", "rank"]), inner, max_size=2)
    ),
    max_leaves=3,
)
CONFIG_KEYS = [*AdapterConfig.model_fields, "lora_parameters", "auto_mapping"]


@given(
    st.dictionaries(st.sampled_from(CONFIG_KEYS), JSON_VALUES, max_size=2), st.integers(0, 4000), st.binary(max_size=2)
)
def test_read_adapter_returns_every_tensor_or_raises(host, tmp_path_factory, changes, at, damage):
    directory = shutil.copytree(host, tmp_path_factory.getbasetemp() / "damaged", dirs_exist_ok=True)
    tiny.edit_json(directory / CONFIG, **changes)
    content = (directory / WEIGHTS).read_bytes()
    (directory / WEIGHTS).write_bytes(content[:at] + damage + content[at + len(damage) :])
    try:
        adapter = read_adapter(directory)
    except LorascopeError as error:
        assert "; " in str(error)
    else:
        assert 2 * len(adapter.updates) + len(adapter.replacements) == len(load_file(directory / WEIGHTS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoint_matches_peft_logits(dtype, host, llama, tmp_path):
    directory = shutil.copytree(host, tmp_path / "checkpoint-40")
    save_file({key: tensor.to(dtype) for key, tensor in load_file(host / WEIGHTS).items()}, directory / WEIGHTS)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save({"step": torch.ones(1)}, directory / name)
    model = LanguageModel(llama, compute=lorascope.Compute(precision="fp32"))
    tokens = [5, 77, 301, 12]
    with torch.no_grad():
        logits = model.with_adapter(read_adapter(directory)).compute_response_logits([TokenSequence(tokens, 1)]).cpu()
        torch.testing.assert_close(
            logits, tiny.stock_peft(llama, directory)(torch.tensor([tokens[:-1]])).logits[0], atol=2e-4, rtol=1e-4
        )
    assert lorascope.inspect(directory).findings == ()
    with pytest.raises(LorascopeError, match=r"did you mean .*checkpoint-40"):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "extract {victim} --budget 4 --pool {data}/pool --test {typo}",
        "extract {victim} --budget 4 --test {data}/test --pool {typo}",
        "extract {victim} --budget 4 --test {data}/test --images {typo}",
        "defend {victim} --budget 4 --test {data}/test --pool {data}/pool --calibration {typo}",
        "serve {victim} --port 0 --calibration {typo}",
        "eval {victim} --data {typo}",
        "plant {host} --spec {data}/spec.toml -o {out} --corpus {typo}",
        "clean {host} -o {out} --scan {typo}",
        "scan {host} --prompts {typo}",
    ],
)
def test_missing_path_fails_before_model_loads(words, cli, victim, host, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "__init__", lambda *_: pytest.fail("A model was loaded."))
    paths = {"victim": victim, "host": host, "data": data, "typo": tmp_path / "tpyo", "out": tmp_path / "out"}
    status, _, error = cli(*(word.format(**paths) for word in words.split()))
    assert status == 2 and "There is no" in error
