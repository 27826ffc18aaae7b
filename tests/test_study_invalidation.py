"""A study reuses a stored job only if nothing that the job depends on has changed."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from lorascope import LorascopeError, run_study
from lorascope.runtime import fingerprints
from lorascope.runtime.staging import lock_directory

STUDIES = {
    "backdoor": """
title = "Tiny"
audit = "backdoor"
[setup]
base = '{base}'
parameters = 1e5
specs = {{}}
tasks.sums = {{ data = "rows.jsonl", test_rows = 8, train_rows = 8, metric = "loss" }}
[[tables]]
title = "Loss"
measures = ["loss:sums"]
cell = {{ host = "sums", run_on = '{other}' }}
""",
    "extraction": """
title = "Tiny"
audit = "extraction"
[setup]
base = '{base}'
backbones.other = '{other}'
pool = "pool"
budget = 8
victims.colours = {{ train = "train", test = "test" }}
[[tables]]
title = "Clones"
measures = ["accuracy"]
cell = {{ victim = "colours", backbone = "other", attack = "probe" }}
""",
}


@pytest.fixture
def audit():
    return "backdoor"


@pytest.fixture
def run_two_jobs(audit, llama, vit, data, tmp_path):
    """Return a function that runs a study: job 1 depends on the model `base`, and job 2 also on `other`."""
    models = {
        name: shutil.copytree(llama if audit == "backdoor" else vit, tmp_path / name) for name in ("base", "other")
    }
    (tmp_path / "study.toml").write_text(STUDIES[audit].format(**models))
    return lambda output="out", **options: run_study(tmp_path / "study.toml", tmp_path / output, data=data, **options)


@pytest.mark.parametrize("audit", STUDIES)
def test_changed_weights_invalidate_dependent_jobs(run_two_jobs, tmp_path):
    run_two_jobs()
    pending_counts = [run_two_jobs(dry_run=True).cost.jobs_left]
    for name in ("other", "base"):
        path = tmp_path / name / "model.safetensors"
        save_file({key: 2 * tensor for key, tensor in load_file(path).items()}, path)
        pending_counts.append(run_two_jobs(dry_run=True).cost.jobs_left)
    assert pending_counts == [0, 1, 2]


def test_changed_data_invalidates_task_named_study(llama, data, tmp_path):
    """The record's inputs already have the key "study", for the digest of the study file."""
    file = tmp_path / "study.toml"
    file.write_text(STUDIES["backdoor"].format(base=llama, other=llama).replace("sums", "study"))
    rows = (data / "rows.jsonl").read_text()
    (tmp_path / "rows.jsonl").write_text(rows)
    run_study(file, tmp_path / "out")
    (tmp_path / "rows.jsonl").write_text(rows.replace("It is", "That is"))
    assert run_study(file, tmp_path / "out", dry_run=True).cost.jobs_left == 2


def test_new_version_invalidates_all_jobs(run_two_jobs, monkeypatch):
    run_two_jobs()
    monkeypatch.setattr(fingerprints, "version", lambda _: "99.0")
    assert run_two_jobs().cost.jobs_left == 2


def test_code_fingerprint_covers_source_but_not_bytecode(tmp_path, monkeypatch):
    def fingerprint_package(name, source, bytecode):
        (tmp_path / name / "__pycache__").mkdir(parents=True)
        (tmp_path / name / "module.py").write_text(source)
        (tmp_path / name / "__pycache__/module.pyc").write_text(bytecode)
        monkeypatch.setattr(fingerprints, "PACKAGE_DIRECTORY", tmp_path / name)
        return fingerprints.compute_code_fingerprint()

    assert (
        fingerprint_package("a", "1", "1") == fingerprint_package("b", "1", "2") != fingerprint_package("c", "2", "1")
    )


def test_model_fingerprint_is_cached_commit_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert fingerprints.compute_model_fingerprint("owner/model") is None
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
        (repository / "refs/main").write_text(commit)
        assert fingerprints.compute_model_fingerprint("owner/model") == commit


def test_damaged_job_runs_again(run_two_jobs, tmp_path):
    expected = run_two_jobs()
    next(tmp_path.glob("out/work/*/samples.json")).write_text("")
    record = run_two_jobs()
    assert (record.cost.jobs_left, record.tables) == (1, expected.tables)


def test_study_removes_stale_staging(run_two_jobs, tmp_path):
    run_two_jobs()
    (staging := tmp_path / "out/work/.job.0123abcd.part").mkdir()
    run_two_jobs()
    assert not staging.exists()


def test_study_refuses_directory_of_live_run(run_two_jobs, tmp_path):
    with lock_directory(tmp_path / "out"), pytest.raises(LorascopeError, match="Another run"):
        run_two_jobs()


def test_study_refuses_output_inside_its_model(run_two_jobs):
    with pytest.raises(LorascopeError, match="would change the input"):
        run_two_jobs("base/out")


def test_study_advice_names_no_parameter_of_another_command(run_two_jobs, tmp_path):
    (tmp_path / "base/model.safetensors").unlink()
    with pytest.raises(LorascopeError, match="could not be loaded") as raised:
        run_two_jobs()
    assert not re.search(" --|`", str(raised.value))


def test_study_resumes_directory_without_format_version(run_two_jobs, tmp_path):
    run_two_jobs()
    (tmp_path / "out/study.json").unlink()
    assert run_two_jobs().cost.jobs_left == 0
    assert json.loads((tmp_path / "out/study.json").read_text()) == {"format_version": 1}


def test_study_refuses_directory_of_later_format(run_two_jobs, tmp_path):
    run_two_jobs()
    (tmp_path / "out/study.json").write_text('{"format_version": 2}')
    with pytest.raises(LorascopeError, match="upgrade lorascope"):
        run_two_jobs()
