"""Overwrite protection, atomic replacement and staging cleanup of output directories."""

import errno
import json
import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lorascope import LorascopeError
from lorascope.runtime.files import hash_file
from lorascope.runtime.manifest import MANIFEST_NAME, is_output_intact
from lorascope.runtime.output import check_output, record_subdirectories, stage_directory, write_file
from lorascope.runtime.staging import lock_directory

WEIGHTS_NAME = "adapter_model.safetensors"
LEGACY_CONFIG = (
    '{"peft_type": "LORA", "task_type": null, "base_model_name_or_path": "base", "revision": null, "r": 1,'
    ' "lora_alpha": 1, "rank_pattern": {}, "alpha_pattern": {}, "target_modules": ["q"], "modules_to_save": null,'
    ' "fan_in_fan_out": false, "use_dora": false, "lora_bias": false, "inference_mode": true}'
)
LEGACY_ADAPTER = {"adapter_config.json": LEGACY_CONFIG, WEIGHTS_NAME: "weights"}
KILLED_WRITER = """
import os, sys
from lorascope.runtime.output import stage_directory
with stage_directory(sys.argv[1]) as staging:
    (staging / "partial").write_text("partial")
    os._exit(9)
"""


def write_tree(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def write_output(directory, files, **options):
    with stage_directory(directory, overwrite=True, **options) as staging:
        write_tree(staging, files)
    return directory


def make_record(command):
    return {"run.json": json.dumps({"format_version": 1, "command": command})}


def write_legacy_output(directory, files):
    """Write `files` in order, one second apart and an hour ago."""
    write_tree(directory, files)
    start = directory.stat().st_mtime - 3600
    for index, name in enumerate(files):
        os.utime(directory / name, (start + index, start + index))
    return directory


@pytest.mark.parametrize(
    "output", ["runs/input", "runs", "runs/input/new", "alias", "alias/new", "linked", "linked/new", "blobs"]
)
def test_check_output_refuses_overlap_with_input(output, tmp_path):
    write_tree(tmp_path, {"runs/input/file": "", "linked/image": "", "blobs/weights": ""})
    (tmp_path / "alias").symlink_to(tmp_path / "runs/input")
    (tmp_path / "runs/input/class").symlink_to(tmp_path / "linked")
    (tmp_path / "linked/weights").symlink_to(tmp_path / "blobs/weights")
    (tmp_path / "linked/loop").symlink_to(tmp_path / "runs/input")
    with pytest.raises(LorascopeError, match="would change the input"):
        check_output(tmp_path / output, overwrite=True, inputs=[tmp_path / "runs/input"])


def test_check_output_ignores_siblings_and_remote_inputs(tmp_path):
    inputs = [write_tree(tmp_path / "out2", {"file": ""}), None, "owner/name", "https://example.invalid/v1", "a," * 999]
    assert check_output(tmp_path / "out", overwrite=False, inputs=inputs) == tmp_path / "out"


@pytest.mark.parametrize("seed", range(12))
def test_overwrite_refuses_any_user_change(seed, tmp_path):
    rng = random.Random(seed)
    names = ["README.md", "run.json", "adapter_config.json", "second/classes.json", "host/run.json"]
    output = write_output(tmp_path / "out", dict.fromkeys(rng.sample(names, 3), "generated"))
    changed_name = rng.choice(names)
    expected = read_tree(write_tree(output, {changed_name: "modified!"}))
    with pytest.raises(LorascopeError, match=changed_name):
        write_output(output, {"new": "new"})
    assert read_tree(output) == expected


def test_overwrite_removes_recorded_files(tmp_path):
    output = write_output(tmp_path / "out", {"a": "old", "second/deep/b": "old"})
    write_output(output, {"c": "new"})
    assert sorted(path.name for path in tmp_path.rglob("*")) == [MANIFEST_NAME, "c", "out"]


def test_overwrite_refuses_parent_of_other_outputs(tmp_path):
    write_output(tmp_path / "runs/host", LEGACY_ADAPTER | make_record("train"))
    with pytest.raises(LorascopeError, match="host/"):
        write_output(tmp_path / "runs", {"new": "new"})


def test_overwrite_refuses_file_added_during_run(tmp_path):
    with pytest.raises(LorascopeError, match="notes"), stage_directory(tmp_path / "out", overwrite=True) as staging:
        write_tree(staging, {"notes": "generated"})
        write_tree(tmp_path / "out", {"notes": "user file"})
    assert read_tree(tmp_path) == {"out/notes": "user file"}


def test_overwrite_ignores_manifest_paths_outside_directory(tmp_path):
    outside = write_output(tmp_path / "outside", {"file": "user file"})
    files = dict.fromkeys(["../outside/file", str(outside / "file")], hash_file(outside / "file"))
    manifest = json.dumps({"files": files, "subdirectories": ["../outside", "..", str(outside)]})
    write_output(write_tree(tmp_path / "out", {MANIFEST_NAME: manifest}), {"new": "new"})
    assert read_tree(outside) == {"file": "user file"}


def test_overwrite_refuses_symlink_listed_in_manifest(tmp_path):
    output = write_output(tmp_path / "out", {"second/file": "generated"})
    (output / "second").rename(tmp_path / "moved")
    (output / "second").symlink_to(tmp_path / "moved")
    with pytest.raises(LorascopeError, match="second"):
        write_output(output, {"new": "new"})


@pytest.mark.parametrize("manifest", ["", "[]", '{"files": ["file"]}'])
def test_overwrite_refuses_malformed_manifest(manifest, tmp_path):
    with pytest.raises(LorascopeError, match="no earlier run recorded"):
        write_output(write_tree(tmp_path, {MANIFEST_NAME: manifest, "file": "user file"}), {"new": "new"})


def test_recorded_subdirectories_are_replaceable_after_interruption(tmp_path):
    record_subdirectories(tmp_path, False, ["host"])
    write_output(tmp_path / "host", {"weights": "old"})
    assert read_tree(write_output(tmp_path, {"new": "new"})) == {"new": "new"}


def test_stage_directory_keeps_named_subdirectories(tmp_path):
    record_subdirectories(tmp_path, False, ["host"])
    write_output(tmp_path / "host", {"weights": "step"})
    write_output(tmp_path, {"report": "new"}, subdirectories=["host"])
    assert read_tree(tmp_path) == {"host/weights": "step", "report": "new"}


@pytest.mark.parametrize(
    "files",
    [
        LEGACY_ADAPTER,
        LEGACY_ADAPTER | {"second/adapter_config.json": ""} | make_record("train"),
        LEGACY_ADAPTER | {"specimen.json": "", "README.md": ""} | make_record("plant"),
        LEGACY_ADAPTER | make_record("extract") | {"report.html": ""},
        {f"host/{name}": text for name, text in LEGACY_ADAPTER.items()} | make_record("demo") | {"report.html": ""},
    ],
    ids=["write_adapter", "train", "plant", "extract", "demo"],
)
class TestLegacyOutput:
    def test_overwrite_replaces_unmodified_output(self, files, tmp_path):
        assert read_tree(write_output(write_legacy_output(tmp_path, files), {"new": "new"})) == {"new": "new"}

    def test_overwrite_refuses_edited_file(self, files, tmp_path):
        for index, name in enumerate(files):
            output = write_legacy_output(tmp_path / str(index), files)
            later = output.stat().st_ctime + 1
            os.utime(output / name, (later, later))
            with pytest.raises(LorascopeError, match=name):
                write_output(output, {"new": "new"})


@pytest.mark.parametrize(
    "files",
    [
        LEGACY_ADAPTER | {"adapter_config.json": '{"peft_type": "LORA", "lora_dropout": 0.0}'},
        {"README.md": "user file"} | LEGACY_ADAPTER | make_record("merge"),
    ],
    ids=["peft", "readme"],
)
def test_overwrite_refuses_files_that_legacy_command_never_wrote(files, tmp_path):
    with pytest.raises(LorascopeError, match="no earlier run recorded"):
        write_output(write_legacy_output(tmp_path, files), {"new": "new"})


@pytest.mark.parametrize("earlier_files", [{}, {"a": "old"}], ids=["empty", "overwrite"])
def test_existing_directory_is_filled_in_place(earlier_files, tmp_path):
    """A mount point cannot be renamed, and files cannot be renamed into it from its parent."""
    output = write_output(tmp_path / "out", earlier_files)
    (output / "lost+found").mkdir()
    output.chmod(0o700)
    inode = output.stat().st_ino
    with stage_directory(output, overwrite=bool(earlier_files)) as staging:
        assert staging.parent == output
        write_tree(staging, {"a": "new"})
    assert (output.stat().st_ino, stat.S_IMODE(output.stat().st_mode)) == (inode, 0o700)
    assert read_tree(output) == {"a": "new"}


@pytest.mark.parametrize("replace", [lambda d: write_file(d / "a", "new"), lambda d: write_output(d, {"a": "new"})])
def test_replaced_file_keeps_mode(replace, tmp_path):
    write_output(tmp_path, {"a": "old"})
    (tmp_path / "a").chmod(0o600)
    replace(tmp_path)
    assert (read_tree(tmp_path), stat.S_IMODE((tmp_path / "a").stat().st_mode)) == ({"a": "new"}, 0o600)


@pytest.mark.parametrize("failing_index", range(6))
def test_failed_rename_restores_old_output(failing_index, tmp_path, monkeypatch):
    files = {"a": "old", "second/b": "old"}
    write_output(tmp_path, files)
    indices = iter(range(100))
    rename = Path.rename

    def rename_or_fail(source, destination):
        if next(indices) == failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(OSError, match="No space"):
        write_output(tmp_path, {"a": "new", "c": "new"})
    assert read_tree(tmp_path) == files
    assert is_output_intact(tmp_path)


def test_concurrent_overwrites_do_not_mix(tmp_path):
    def write_version(index):
        write_output(tmp_path / "out", dict.fromkeys("abcdef", str(index)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_version, range(40)))
    assert len(set(read_tree(tmp_path).values())) == 1
    assert is_output_intact(tmp_path / "out")


@pytest.mark.parametrize("exists", [False, True])
def test_rerun_removes_staging_of_killed_run(exists, tmp_path):
    if exists:
        (tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "out"]).returncode == 9
    assert list(tmp_path.rglob("partial"))
    with stage_directory(tmp_path / "out") as staging:
        write_tree(staging, {"a": "new"})
    assert read_tree(tmp_path) == {"out/a": "new"}


def test_cleanup_keeps_staging_of_live_run(tmp_path):
    with stage_directory(tmp_path / "out", overwrite=True) as staging:
        write_tree(staging, {"a": "slow"})
        write_output(tmp_path / "out", {"a": "fast"})
    assert read_tree(tmp_path) == {"out/a": "slow"}


def test_cleanup_removes_unlocked_staging_of_same_target_only(tmp_path):
    write_tree(tmp_path, {".out.0123abcd.part/a": "stale", ".video.0123abcd.part": "user file"})
    write_output(tmp_path / "out", {})
    assert read_tree(tmp_path) == {".video.0123abcd.part": "user file"}


def test_lock_directory_refuses_second_holder(tmp_path):
    with lock_directory(tmp_path), pytest.raises(LorascopeError, match="Another run"), lock_directory(tmp_path):
        pass
