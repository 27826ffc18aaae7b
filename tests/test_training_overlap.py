"""extract, defend and eval count the test and calibration images that the adapter was trained on."""

import json
import shutil

import pytest

import lorascope
from lorascope.report import build_document


@pytest.fixture
def mixed_directory(data, tmp_path):
    """The 40 held-out test images, and 3 renamed copies of training images."""
    directory = shutil.copytree(data / "test", tmp_path / "mixed")
    for index, path in enumerate(sorted((data / "train" / "red").iterdir())[:3]):
        shutil.copy(path, directory / "red" / f"copy-{index}.png")
    return directory


def render_report(command, victim, data, test, **options):
    if command == "evaluate":
        return str(build_document(lorascope.evaluate(victim, data=test)))
    options |= {"defences": ["noise"]} if command == "defend" else {}
    run = getattr(lorascope, command)
    return str(
        build_document(run(victim, test=test, pool=data / "pool", budget=4, steps=1, attacks=["probe"], **options))
    )


@pytest.mark.parametrize("command", ["extract", "defend", "evaluate"])
def test_report_counts_training_images_in_test_set(command, victim, data, mixed_directory):
    assert "trained on 3 of the 43 test images" in render_report(command, victim, data, mixed_directory)
    assert "trained on" not in render_report(command, victim, data, data / "test")


@pytest.mark.parametrize("command", ["extract", "defend"])
def test_report_counts_training_images_in_calibration_set(command, victim, data, mixed_directory):
    report = render_report(command, victim, data, data / "outside", calibration=mixed_directory)
    assert "trained on 3 of the 43 calibration images" in report


def test_record_without_image_digests_identifies_whole_training_set(victim, data, tmp_path):
    adapter = shutil.copytree(victim, tmp_path / "victim")
    record = json.loads((adapter / "run.json").read_text())
    del record["image_digests"]
    (adapter / "run.json").write_text(json.dumps(record))
    assert "trained on 48 of the 48 test images" in render_report("extract", adapter, data, data / "train")
