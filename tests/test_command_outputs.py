"""Commands keep their inputs, their finished training, and exclusive use of their output directory."""

import errno
import shutil

import pytest
import torch

import lorascope
from lorascope import LorascopeError, read_adapter
from lorascope.data import hash_image
from lorascope.runtime.staging import lock_directory
from lorascope.settings import TrainingConfig
from lorascope.training import loop as training
from lorascope.training.checkpoints import Checkpoint


@pytest.fixture
def checkpoint_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LORASCOPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/unfinished"


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "command",
    [
        "train {data}/train --base {vit} -o {data}/train/new",
        "train {data}/rows.jsonl --base {llama} -o {llama}/new",
        "plant {host} --spec {data}/spec.toml -o {host} --overwrite",
        "plant {host} --spec {data}/spec.toml -o {llama}/new",
        "plant {host} --spec {data}/spec.toml --corpus {victim}/run.json -o {victim} --overwrite",
        "synth {data}/train --prompts-only --prompting no-model -o {data}/train/new",
    ],
)
def test_command_refuses_output_that_changes_input(command, cli, data, llama, vit, host, victim):
    paths = {"data": data, "llama": llama, "vit": vit, "host": host, "victim": victim}
    status, _, stderr = cli(*(word.format(**paths) for word in command.split()))
    assert (status, "would change the input" in stderr) == (2, True)


def test_render_refuses_symlink_to_its_record(host, tmp_path):
    shutil.copy(host / "run.json", tmp_path)
    (tmp_path / "report.html").symlink_to(tmp_path / "run.json")
    with pytest.raises(LorascopeError, match="would change the input"):
        lorascope.render(tmp_path, tmp_path / "report.html", overwrite=True)


def test_render_writes_beside_its_record(host, tmp_path):
    shutil.copy(host / "run.json", tmp_path)
    lorascope.render(tmp_path, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text()


def test_train_repeats_no_step_after_failed_write(llama, data, tmp_path, checkpoint_directory, monkeypatch):
    expected = lorascope.train(data / "rows.jsonl", tmp_path / "expected", base=llama)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("lorascope.api.training.write_record", raise_disk_full)
        lorascope.train(data / "rows.jsonl", tmp_path / "out", base=llama)
    monkeypatch.setattr(training, "compute_learning_rate", lambda *_: pytest.fail("A training step was repeated."))
    assert lorascope.train(data / "rows.jsonl", tmp_path / "out", base=llama).losses == expected.losses
    assert read_adapter(tmp_path / "out").digest == read_adapter(tmp_path / "expected").digest
    assert not list(checkpoint_directory.iterdir())


def test_train_finishes_with_full_cache_disk(llama, data, tmp_path, monkeypatch):
    monkeypatch.setattr("lorascope.training.checkpoints.write_file", raise_disk_full)
    assert lorascope.train(data / "rows.jsonl", tmp_path / "out", base=llama).losses


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda content: content[:200], lambda content: content.replace(b"\x07" * 64, b"\x08" * 64)],
    ids=["empty", "truncated", "altered"],
)
def test_damaged_checkpoint_is_discarded(damage, checkpoint_directory):
    Checkpoint("job").save(values=torch.full((64,), 7, dtype=torch.uint8))
    assert Checkpoint("job").state
    (path,) = checkpoint_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert Checkpoint("job").state == {}


def test_fit_runs_on_device_without_foreach_kernels(monkeypatch):
    """torch lists no foreach kernels for MPS."""
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    parameter = torch.ones(4, requires_grad=True)
    losses = training.fit_parameters([parameter], lambda _: [parameter.square().sum()], [[0]] * 3, TrainingConfig())
    assert losses[-1] < losses[0]


def test_train_records_image_digests(victim, data):
    expected = {hash_image(path)[:16] for path in (data / "train").glob("*/*")}
    assert set(lorascope.read_record(victim).image_digests) == expected


def test_synth_refuses_directory_of_live_run(tmp_path):
    with lock_directory(tmp_path), pytest.raises(LorascopeError, match="Another run"):
        lorascope.synth("a,b", tmp_path, prompts_only=True, prompting="no-model")


def test_synth_advice_names_its_own_parameter(tmp_path):
    (tmp_path / "writer").mkdir()
    with pytest.raises(LorascopeError, match="`writer`"):
        lorascope.synth("a,b", tmp_path / "out", prompts_only=True, writer=str(tmp_path / "writer"))
