"""Several defences in order, settings that would have no effect, and which images the watermark stores."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from test_defences import PIXEL_IMAGES, create_table_victim

import lorascope
from lorascope import LorascopeError
from lorascope.data import open_picture, read_pool
from lorascope.extraction import Victim
from lorascope.extraction.defences.chain import chain_defences
from lorascope.extraction.watermarking.evidence import read_evidence

IMAGES = PIXEL_IMAGES[:200]


def query_chain(specifications, victim=None):
    defence, _ = chain_defences(specifications)
    return defence.wrap(victim or create_table_victim(), 0).predict(IMAGES)


def read_pixel_buffers(images):
    return {open_picture(image).tobytes() for image in images}


@pytest.fixture
def audit_options(data):
    return {"test": data / "test", "pool": data / "pool", "budget": 8, "steps": 1, "attacks": ["probe"]}


def test_chain_applies_defences_in_order():
    noisy_labels = torch.eye(8)[query_chain("noise:sigma=100").argmax(dim=1)]
    assert torch.equal(query_chain(["noise:sigma=100", "label-only"]), noisy_labels)
    assert torch.equal(query_chain(["label-only", "noise:sigma=100"]), query_chain("label-only"))


def test_chain_stages_sample_independently():
    difference = query_chain(["noise", "noise"]).log() - create_table_victim().predict(IMAGES).log()
    assert float(difference.var(dim=1).mean()) == pytest.approx(2 * 0.5**2, rel=0.15)


def test_chain_keeps_key_and_calibration_after_dual_lora():
    victim = create_table_victim()
    victim = replace(victim, predict_second=victim.predict)
    first, second = (query_chain(["dual-lora", "gate", "noise"], replace(victim, key=key)) for key in (b"a", b"b"))
    assert not torch.allclose(first, second)


@pytest.mark.parametrize(
    ("specifications", "message"), [(["noise", "dual-lora"], "must be first"), (["top-k:k=1,k=2"], "sets k twice")]
)
def test_chain_defences_refuses_setting_that_would_be_dropped(specifications, message):
    with pytest.raises(LorascopeError, match=message):
        chain_defences(specifications)


def test_extract_applies_repeated_defence_option(cli, victim, data):
    options = ["--test", data / "test", "--pool", data / "pool", "--budget", 8, "--steps", 1, "--json"]
    record = json.loads(cli("extract", victim, *options, "--defence", "noise:sigma=100", "--defence", "label-only")[1])
    assert record["defence"] == "noise:sigma=100 then label-only"
    assert record["run"]["settings"]["defence"] == {"defences": [{"sigma": 100}, {}]}
    assert record["victim_accuracy"] < 0.6


@pytest.mark.parametrize(
    ("specification", "min_class_count"),
    [
        ("top-k", 5),
        ("top-k:k=1", 3),
        ("top-k:k=9", 11),
        ("watermark:rate=0.005", 3),
        ("adaptive-misinformation:threshold=0.25", 5),
    ],
)
def test_defence_is_refused_below_its_minimum_class_count(specification, min_class_count):
    def create_victim(class_count):
        return Victim(tuple(map(str, range(class_count))), lambda images: torch.rand(len(images), class_count))

    assert query_chain(specification, create_victim(min_class_count)).shape[1] == min_class_count
    for class_count in range(2, min_class_count):
        with pytest.raises(LorascopeError, match=specification.partition(":")[0]):
            query_chain(specification, create_victim(class_count))


def test_watermark_stores_no_calibration_image(tmp_path):
    query_chain([f"watermark:rate=1,marks={tmp_path}", "adaptive-misinformation", "gate"])
    assert read_pixel_buffers(read_evidence(tmp_path).images) == read_pixel_buffers(IMAGES)


@pytest.mark.parametrize("command", ["extract", "defend"])
def test_watermark_stores_only_attacker_queries(command, victim, data, audit_options, tmp_path):
    defences = {"defence" if command == "extract" else "defences": [f"watermark:rate=0.7,marks={tmp_path}"]}
    getattr(lorascope, command)(victim, **defences, **audit_options)
    stored = read_pixel_buffers(read_evidence(tmp_path).images)
    assert 0 < len(stored) <= audit_options["budget"]
    assert stored <= read_pixel_buffers(read_pool(data / "pool").value.pictures)


@pytest.mark.parametrize("role", ["victim", "test", "pool", "calibration"])
@pytest.mark.parametrize("output_kind", ["output", "marks"])
def test_extract_refuses_output_inside_input(role, output_kind, victim, data, audit_options, tmp_path):
    options = audit_options | {"victim": victim, "calibration": data / "outside"}
    options[role] = shutil.copytree(options[role], tmp_path / role)
    output_directory = options[role] / "new"
    options |= (
        {"output": output_directory} if output_kind == "output" else {"defence": f"watermark:marks={output_directory}"}
    )
    with pytest.raises(LorascopeError, match="would change the input"):
        lorascope.extract(**options)
    assert not output_directory.exists()


def test_extract_refuses_marks_inside_output(victim, audit_options, tmp_path):
    with pytest.raises(LorascopeError, match="overlap"):
        lorascope.extract(victim, output=tmp_path / "a", defence=f"watermark:marks={tmp_path}/a/b", **audit_options)


def test_defend_refuses_marks_inside_victim(victim, audit_options, tmp_path):
    adapter = shutil.copytree(victim, tmp_path / "victim")
    with pytest.raises(LorascopeError, match="would change the input"):
        lorascope.defend(adapter, defences=[f"watermark:marks={adapter}/marks"], **audit_options)
