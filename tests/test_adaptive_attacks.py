"""The attacker's countermeasures, and what `defend` reports about them."""

import shutil

import pytest
import torch
import torch.nn.functional as F

import lorascope
from lorascope.extraction import DEFENCES
from lorascope.extraction.attacks.countermeasures import invert_perturbation, select_consistent
from lorascope.extraction.victim import recover_logits
from lorascope.extraction.watermarking.evidence import read_evidence
from lorascope.report.defence_views import defend_view


@pytest.fixture
def options(data):
    return {"test": data / "test", "pool": data / "pool", "budget": 24, "steps": 1}


def test_select_consistent_discards_decoys():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 8, generator=generator)
    logits = features @ torch.randn(8, 10, generator=generator)
    logits[:100] = logits[:100].gather(1, torch.rand(100, 10, generator=generator).argsort(dim=1))
    assert (select_consistent(features, logits.softmax(dim=1)) >= 100).all()


@pytest.mark.parametrize("name", ["modelguard-w", "reverse-sigmoid"])
def test_inversion_reduces_logit_error(name):
    logits = 2 * torch.randn(30, 20, generator=torch.Generator().manual_seed(1))
    perturb = DEFENCES.create(name).perturb
    responses = perturb(logits.softmax(dim=1))
    expected = recover_logits(logits.softmax(dim=1))
    inverted_error = F.mse_loss(recover_logits(invert_perturbation(responses, perturb, 0)), expected)
    assert inverted_error < F.mse_loss(recover_logits(responses), expected)


def test_auditor_spreads_queries_over_keys(victim, options, tmp_path):
    lorascope.extract(victim, attacks=["auditor:key_count=3"], defence=f"watermark:marks={tmp_path}", **options)
    evidence = read_evidence(tmp_path)
    assert (len(evidence.signal_seeds), len(evidence.images)) == (3, 24)


def test_defend_names_unstopped_attacker_and_measures_shifted_cost(victim, data, options):
    options |= {"images": data / "outside", "calibration": data / "outside", "pool": None}
    record = lorascope.defend(victim, defences=["gate"], attacks=["auditor"], **options)
    baseline, gated = record.results
    assert baseline.honest.shifted_accuracy_lost.value == 0 < gated.honest.shifted_accuracy_lost.value
    assert "Not stopped: auditor (images)" in defend_view(record).conclusion


def test_defend_trains_lora_clone_on_request(victim, options):
    record = lorascope.defend(victim, defences=["label-only"], attacks=["auditor"], lora_epochs=1, **options)
    assert list(record.run.settings["attacks"]) == ["auditor", "knockoff"]
    assert "images of your classes was not tested" in defend_view(record).conclusion


def test_calibration_excludes_training_images(victim, data, options, tmp_path):
    for split in ("train", "outside"):
        shutil.copytree(data / split, tmp_path / split)
    record = lorascope.defend(victim, defences=["gate"], attacks=["probe"], calibration=tmp_path, **options)
    assert "48 of the 128" in record.skipped[0].why
    assert not record.notes
