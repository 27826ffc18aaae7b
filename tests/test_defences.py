"""The behaviour that all defences share, individual defences, and the defend and watermark commands."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lorascope
from lorascope import LorascopeError
from lorascope.data import open_picture
from lorascope.extraction import DEFENCES, Defence, OutputPerturbation, Victim, create_keyed_rngs
from lorascope.extraction.pipeline import select_strongest
from lorascope.extraction.watermarking.attribution import compute_p_value
from lorascope.extraction.watermarking.evidence import read_evidence
from lorascope.records import CloneResult, QueryRequirement
from lorascope.report import defence_views
from lorascope.report.extraction_views import format_requirement
from lorascope.stats import estimate_rate

CLASSES = tuple("abcdefgh")
PIXEL_IMAGES = [Image.new("RGB", (1, 1), (index % 256, index // 256, 0)) for index in range(2000)]


def create_table_victim(seed=0, sharpness=2):
    """Return a victim that looks up each of PIXEL_IMAGES in a random table."""
    table = (
        sharpness * torch.randn(len(PIXEL_IMAGES), len(CLASSES), generator=torch.Generator().manual_seed(seed))
    ).softmax(1)

    def predict(images):
        return table[[red + 256 * green for red, green, _ in (open_picture(p).getpixel((0, 0)) for p in images)]]

    return Victim(CLASSES, predict, lambda images: predict(images).roll(1, 1), calibration=PIXEL_IMAGES[-100:])


def apply_defence(name, victim, seed=0):
    return DEFENCES.create(name).wrap(victim, seed).predict


@pytest.mark.parametrize("name", [*DEFENCES, "watermark:rate=0.5", "gate:false_alarms=0.5"])
def test_defence_returns_probabilities_independent_of_query_order(name):
    victim = create_table_victim()
    undefended = victim.predict(PIXEL_IMAGES[:60])
    responses = apply_defence(name, victim)(PIXEL_IMAGES[:60])
    assert responses.shape == undefended.shape and responses.min() >= 0 and responses.max() <= 1
    assert torch.allclose(apply_defence(name, victim)(PIXEL_IMAGES[59::-1]).flip(0), responses, atol=1e-6)
    assert torch.equal(victim.predict(PIXEL_IMAGES[:60]), undefended)


@pytest.mark.parametrize("name", DEFENCES)
def test_default_defence_changes_responses(name):
    """Gate changes about 0.5% of the responses. One call to modelguard-w solves a linear program."""
    images = PIXEL_IMAGES[: 60 if name == "modelguard-w" else 1900]
    victim = create_table_victim()
    assert (apply_defence(name, victim)(images) - victim.predict(images)).abs().max() > 0.01


@given(st.integers(0, 1000), st.sampled_from([0.01, 1, 30]))
@pytest.mark.parametrize("name", ["label-only", "top-k:k=1", "rounding", "modelguard-w:epsilon=0.6"])
def test_defence_preserves_top_class(name, seed, sharpness):
    victim = create_table_victim(seed, sharpness)
    assert torch.equal(
        apply_defence(name, victim)(PIXEL_IMAGES[:2]).argmax(1), victim.predict(PIXEL_IMAGES[:2]).argmax(1)
    )


def test_perturbations_match_worked_examples():
    def perturb(name, row):
        return DEFENCES.create(name).perturb(torch.tensor([row]))[0].tolist()

    assert perturb("top-k:k=2", [0.1, 0.6, 0.3]) == pytest.approx([0, 0.6, 0.3])
    assert perturb("rounding", [0.34, 0.33, 0.33]) == pytest.approx([0.3, 0.2, 0.2])
    expected = 0.9 - 0.5 * (1 / (1 + 9**-0.5) - 0.5)
    assert perturb("reverse-sigmoid:beta=0.5,gamma=0.5", [0.9, 0.1]) == pytest.approx([expected, 1 - expected])
    # Half of epsilon moves from the likeliest class to the least likely.
    assert perturb("modelguard-w:epsilon=0.4", [0.8, 0.15, 0.05]) == pytest.approx([0.6, 0.15, 0.25])


def test_misinformation_activates_only_below_threshold():
    victim = create_table_victim()
    undefended = victim.predict(PIXEL_IMAGES[:200])
    responses = apply_defence("adaptive-misinformation:threshold=0.5", victim)(PIXEL_IMAGES[:200])
    is_unambiguous = (undefended.amax(1) - 0.5).abs() > 0.02
    assert torch.equal(
        (responses.argmax(1) == undefended.argmax(1))[is_unambiguous], (undefended.amax(1) > 0.5)[is_unambiguous]
    )


def test_gate_calibrates_false_positive_rate():
    victim = replace(create_table_victim(), calibration=PIXEL_IMAGES[1000:])
    changed = apply_defence("gate:false_alarms=0.1", victim)(PIXEL_IMAGES[:1000]) != victim.predict(PIXEL_IMAGES[:1000])
    assert float(changed.any(1).float().mean()) == pytest.approx(0.1, abs=0.04)
    with pytest.raises(LorascopeError, match="`calibration`"):
        apply_defence("gate", replace(victim, calibration=()))


def test_noise_depends_only_on_key_and_pixels(tmp_path):
    victim = replace(create_table_victim(), key=b"one")
    PIXEL_IMAGES[5].save(tmp_path / "a.png")
    response = apply_defence("noise", victim)([PIXEL_IMAGES[5]])
    assert torch.equal(apply_defence("noise", victim, seed=9)([tmp_path / "a.png"]), response)
    assert not torch.equal(apply_defence("noise", replace(victim, key=b"two"))([PIXEL_IMAGES[5]]), response)


def test_watermark_false_positive_rate_is_within_level():
    """The worst-case independent model never predicts the victim's class, and so can match a watermark sample."""
    victim = create_table_victim()
    flagged = []
    undefended = victim.predict(PIXEL_IMAGES[:40])
    for key in range(300):
        labels = apply_defence("watermark:rate=1", victim, seed=key)(PIXEL_IMAGES[:40]).argmax(1)
        assert (labels != undefended.argmax(1)).all()
        flagged.append(compute_p_value(-undefended, labels.tolist()) <= 0.1)
    assert 0 < np.mean(flagged) <= 0.1


def test_p_value_uses_ranks_and_ignores_ties():
    ranking = torch.arange(100.0).repeat(8, 1)
    assert compute_p_value(ranking, [98] * 8) < 1e-5 < 0.5 < compute_p_value(ranking, [50] * 8)
    assert compute_p_value(torch.zeros(8, 100), [98] * 8) == 1


def test_watermark_flags_clone_but_not_independent_model(cli, vit, victim, data, tmp_path):
    options = {"test": data / "test", "pool": data / "pool", "budget": 24, "steps": 1, "attacks": ["knockoff"]}
    defence = f"watermark:amplitude=0,rate=0.9,marks={tmp_path / 'marks'}"
    lorascope.extract(victim, defence=defence, output=tmp_path / "clone", epochs=60, rank=16, **options)
    lorascope.train(data / "outside", tmp_path / "independent", base=vit, seed=1)
    clone = cli("watermark", tmp_path / "clone", "--marks", tmp_path / "marks", "--json")
    independent = cli("watermark", tmp_path / "independent", "--marks", tmp_path / "marks", "--json")
    assert (clone[0], independent[0]) == (1, 0)
    assert json.loads(clone[1])["matched"]["n"] == len(read_evidence(tmp_path / "marks").images)
    assert lorascope.verify_watermark(lorascope.read_adapter(tmp_path / "clone"), marks=tmp_path / "marks").is_clone
    assert "cannot reach --level" in cli("watermark", victim, "--marks", tmp_path / "marks", "--level", 1e-30)[2]


def test_defend_recommends_within_max_loss_and_lists_skipped_defences(cli, victim, data, tmp_path):
    options = ["--test", data / "test", "--pool", data / "pool", "--budget", 24, "--steps", 2, "--price", 2]
    status, out, _ = cli("defend", victim, *options, "--json", "--html", tmp_path / "a.html")
    record = json.loads(out)
    results = {result["defence"]: result for result in record["results"]}
    assert status == 0 and {*results, *(s["what"] for s in record["skipped"])} == {"none", *DEFENCES}
    assert {s["what"] for s in record["skipped"]} == {"gate", "adaptive-misinformation", "dual-lora", "top-k"}
    assert results[record["recommended"]]["honest"]["accuracy_lost"]["value"] <= 0.01
    needed = results["none"]["needed"][0]
    assert needed["cost"] == needed["queries"] * 2 / 1000
    assert "<svg" in (page := (tmp_path / "a.html").read_text()) or "image/svg" in page


def test_defend_recommends_lossy_defence_only_within_max_loss(victim, data):
    options = {"test": data / "test", "pool": data / "pool", "budget": 24, "steps": 1, "attacks": ["auditor"]}
    records = [
        lorascope.defend(victim, defences=["noise:sigma=100"], max_loss=loss, **options) for loss in (0.01, 0.99)
    ]
    assert [record.recommended for record in records] == ["none", "noise:sigma=100"]


def test_gate_weakens_pool_attack_on_trained_victim(victim, data):
    options = {"test": data / "test", "pool": data / "pool", "budget": 24, "steps": 1, "calibration": data / "outside"}
    baseline, gated = lorascope.defend(victim, defences=["gate"], attacks=["auditor"], **options).results
    assert gated.honest.accuracy.value > 0.9 and gated.strongest_clone.accuracy < baseline.strongest_clone.accuracy


class Tempered(OutputPerturbation):
    temperature: float = 4

    def perturb(self, probabilities):
        return (probabilities.log() / self.temperature).softmax(dim=1)


class RandomUniform(Defence):
    rate: float = 0.1

    def wrap(self, victim, seed):
        def predict(images):
            is_hidden = torch.tensor([rng.random() < self.rate for rng in create_keyed_rngs(victim, seed, images)])
            return victim.predict(images).masked_fill(is_hidden[:, None], 1 / len(victim.classes))

        return replace(victim, predict=predict)


def test_defend_accepts_third_party_defences(victim, data, monkeypatch):
    monkeypatch.setitem(DEFENCES, "tempered", Tempered)
    options = {"test": data / "test", "pool": data / "pool", "budget": 8, "steps": 1, "attacks": ["probe"]}
    defences = ["tempered:temperature=2", Tempered(), RandomUniform(rate=0.5)]
    _, *results = lorascope.defend(lorascope.read_adapter(victim), defences=defences, **options).results
    assert [result.defence for result in results] == ["tempered:temperature=2", "tempered", "randomuniform:rate=0.5"]
    assert all(result.honest.distortion.value > 0 for result in results)


def test_select_strongest_uses_agreement():
    results = [CloneResult.model_construct(budget=8, accuracy=a, agreement=b) for a, b in ((0.9, 0.5), (0.6, 0.7))]
    assert select_strongest(results)[0].accuracy == 0.6


def test_report_marks_small_test_set_as_inconclusive():
    def create_clone(correct_count):
        rate = estimate_rate(torch.arange(12) < correct_count)
        values = {
            "accuracy": rate.value,
            "accuracy_interval": (rate.low, rate.high),
            "asr_interval": (rate.low, rate.high),
        }
        return SimpleNamespace(budget=16, queries=16, **values)

    def create_result(name, correct_count):
        honest = SimpleNamespace(accuracy=estimate_rate([True] * 12), accuracy_lost=SimpleNamespace(value=0))
        return SimpleNamespace(defence=name, honest=honest, strongest_clone=create_clone(correct_count))

    def format_conclusion(correct_count):
        results = [create_result("none", 10), create_result("gate", correct_count)]
        record = SimpleNamespace(results=results, recommended="none", max_loss=0.01, modality="image")
        return defence_views._format_conclusion(record)

    assert "gate did best" in format_conclusion(5) and "No defence" in format_conclusion(9)
    unreached = QueryRequirement(asr=0.9, queries=None, cost=None)
    assert [format_requirement(unreached, [create_clone(correct_count)]) for correct_count in (10, 5)] == [
        "not reached, but 16 may be enough",
        "over 16",
    ]


def test_misinformation_caps_calibrated_threshold():
    victim = create_table_victim(sharpness=4)
    confidence = victim.predict(PIXEL_IMAGES).amax(1)
    victim = replace(victim, calibration=[PIXEL_IMAGES[index] for index in confidence.topk(21).indices])
    is_unchanged = apply_defence("adaptive-misinformation", victim)(PIXEL_IMAGES).argmax(1) == victim.predict(
        PIXEL_IMAGES
    ).argmax(1)
    assert is_unchanged[confidence > 0.6].all() and not is_unchanged[confidence < 0.5].any()
