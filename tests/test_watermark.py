"""Attribution of a clone to an API key, and the evidence directory."""

import json
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from scipy.stats import kstest
from test_defences import PIXEL_IMAGES

import lorascope
from lorascope import LorascopeError
from lorascope.data import open_picture
from lorascope.extraction import DEFENCES, Victim
from lorascope.extraction.attacks.probe import fit_head
from lorascope.extraction.clients import tag_clients
from lorascope.extraction.defences.chain import chain_defences
from lorascope.extraction.victim import recover_logits
from lorascope.extraction.watermarking.attribution import Attribution, SignalTest
from lorascope.extraction.watermarking.evidence import SignalSamples, read_evidence
from lorascope.extraction.watermarking.labels import (
    calibrate_inverse_temperature,
    compute_sampled_p_value,
    sample_label,
)

MARGIN_SETTINGS = ",amplitude=0,rate=0.01,sampling=margin"
LEVEL = 0.001
FEATURES = torch.randn(len(PIXEL_IMAGES), 64, generator=torch.Generator().manual_seed(0))


def embed_images(images):
    return FEATURES[[red + 256 * green for red, green, _ in (open_picture(p).getpixel((0, 0)) for p in images)]]


def create_linear_victim(class_count=8):
    weight = 0.25 * torch.randn(class_count, 64, generator=torch.Generator().manual_seed(1))
    classes = tuple("abcdefgh"[:class_count])
    return Victim(classes, lambda images: (embed_images(images) @ weight.T).softmax(dim=1), embed=embed_images)


def serve_watermark(directory, settings="", class_count=8):
    victim = replace(create_linear_victim(class_count), calibration=PIXEL_IMAGES[-200:])
    return DEFENCES.create(f"watermark:marks={directory}{settings}").wrap(victim, 0)


def query_as(served, client, images):
    with tag_clients(images, [client] * len(images)):
        return served.predict(images)


def fit_clone(images, responses):
    weight, bias = fit_head(embed_images(images), responses)
    return lambda queries: (embed_images(queries) @ weight.T + bias).softmax(dim=1)


def find_keys(directory, predict):
    evidence = read_evidence(directory)
    tests = Attribution(evidence).test_suspect(predict(evidence.images), LEVEL)
    return {test.key for test in tests if test.p_value <= LEVEL}


@pytest.mark.parametrize("class_count", [2, 8])
def test_default_watermark_names_key_despite_other_traffic(class_count, tmp_path):
    served = serve_watermark(tmp_path, class_count=class_count)
    queries = PIXEL_IMAGES[:100]
    clone = fit_clone(queries, query_as(served, "attacker", queries))
    query_as(served, "same-images", queries)
    query_as(served, "heavy-user", PIXEL_IMAGES[100:400])
    victim = create_linear_victim(class_count)
    assert find_keys(tmp_path, clone) == {"attacker"}
    assert find_keys(tmp_path, victim.predict) == set()
    assert find_keys(tmp_path, fit_clone(queries, victim.predict(queries))) == set()


@pytest.mark.parametrize(
    ("settings", "class_count"), [(",amplitude=0,rate=0.1", 8), (MARGIN_SETTINGS, 8), (MARGIN_SETTINGS, 2)]
)
def test_label_mode_names_key_despite_other_traffic(settings, class_count, tmp_path):
    served = serve_watermark(tmp_path, settings, class_count)
    victim = create_linear_victim(class_count)
    queries = PIXEL_IMAGES[:200]
    memorised = dict(zip((image.tobytes() for image in queries), query_as(served, "attacker", queries), strict=True))
    query_as(served, "other", PIXEL_IMAGES[:1000])

    def predict(images):
        rows = zip(images, victim.predict(images), strict=True)
        labels = [int(memorised.get(open_picture(image).tobytes(), row).argmax()) for image, row in rows]
        return torch.eye(class_count)[labels]

    assert find_keys(tmp_path, predict) == {"attacker"}
    assert find_keys(tmp_path, victim.predict) == set()
    assert read_evidence(tmp_path).samples is None


def test_margin_sampling_loses_rate_and_repeats_its_labels():
    images = PIXEL_IMAGES[:500]
    victim = replace(create_linear_victim(), calibration=images)
    served = DEFENCES.create("watermark:rate=0.01,sampling=margin").wrap(victim, 0)
    posterior = victim.predict(images)
    labels = torch.stack([query_as(served, client, images).argmax(dim=1) for client in "abcdefgh"], dim=1)
    losses = posterior.amax(dim=1, keepdim=True) - posterior.gather(1, labels)
    assert float(losses.mean()) == pytest.approx(0.01, abs=0.003)  # The standard error is 0.001.
    assert torch.equal(query_as(served, "a", images).argmax(dim=1), labels[:, 0])


def test_few_confident_calibration_responses_give_higher_inverse_temperature():
    few, many = (calibrate_inverse_temperature(torch.eye(10).repeat(count, 1), 0.004) for count in (2, 100))
    assert few > 3 * many


def test_margin_sampling_requires_rate_and_calibration():
    with pytest.raises(LorascopeError, match="`rate` > 0"):
        DEFENCES.create("watermark:sampling=margin")
    with pytest.raises(LorascopeError, match="`calibration`"):
        DEFENCES.create("watermark:rate=0.004,sampling=margin").wrap(create_linear_victim(), 0)


def test_sampled_p_value_equals_null_probability_of_lower_p_values():
    rng = torch.Generator().manual_seed(0)
    suspect, distributions = torch.randn(2, 4, 3, generator=rng, dtype=torch.float64).softmax(dim=2)
    outcomes = torch.tensor(list(product(range(3), repeat=4)))
    null_probabilities = distributions[torch.arange(4), outcomes].prod(dim=1).numpy()
    p_values = np.array([compute_sampled_p_value(suspect, labels, distributions) for labels in outcomes])
    assert len(set(p_values)) > 20
    assert p_values == pytest.approx([null_probabilities[p_values <= p_value].sum() for p_value in p_values])


def test_rarely_stored_label_has_conditional_distribution():
    distribution = torch.tensor([0.992, 0.006, 0.002], dtype=torch.float64)
    rng = np.random.default_rng(0)
    samples = [sample_label(distribution, rng) for _ in range(2000)]
    assert {label for label, stored in samples if stored is None} == {0}
    assert {tuple(stored.round(decimals=6).tolist()) for label, stored in samples if label} == {(0, 0.75, 0.25)}


@pytest.mark.parametrize(("label", "distribution"), [(8, [0.125] * 8), (0, [1.0]), (0, [0.0, 1.0] + [0.0] * 6)])
def test_impossible_sampled_label_is_refused(label, distribution, tmp_path):
    query_as(serve_watermark(tmp_path, MARGIN_SETTINGS), "a", PIXEL_IMAGES[:30])
    tensors = {"label": torch.tensor(label), "distribution": torch.tensor(distribution)}
    safetensors.torch.save_file(tensors, min(tmp_path.rglob("*.safetensors")))
    with pytest.raises(LorascopeError, match="distribution cannot produce"):
        read_evidence(tmp_path)


def test_clone_of_two_keys_names_both(tmp_path):
    served = serve_watermark(tmp_path)
    responses = [query_as(served, str(index), PIXEL_IMAGES[100 * index :][:100]) for index in range(3)]
    assert find_keys(tmp_path, fit_clone(PIXEL_IMAGES[:200], torch.cat(responses[:2]))) == {"0", "1"}


def test_z_scores_of_independent_suspect_are_standard_normal():
    images = PIXEL_IMAGES[:100]
    logits = recover_logits(create_linear_victim().predict(images))
    test = SignalTest(SignalSamples(images, embed_images(images), logits))
    z_scores = test.compute_z_scores(test.compute_residuals(logits.relu()), [b"%d" % index for index in range(2000)])
    assert kstest(z_scores, "norm").pvalue > 0.01


def test_p_value_is_multiplied_by_key_count(tmp_path):
    served = serve_watermark(tmp_path)
    for client in "abc":
        query_as(served, client, PIXEL_IMAGES[:8])
    evidence = read_evidence(tmp_path)
    strongest = Attribution(evidence).test_suspect(query_as(served, "b", evidence.images), LEVEL)[0]
    assert strongest.key == "b"
    assert strongest.p_value == pytest.approx(
        3 * float(torch.special.log_ndtr(-torch.tensor(strongest.z_score)).exp()), rel=1e-3, abs=0
    )


def test_signal_preserves_top_class_and_omitted_classes():
    victim = create_linear_victim()
    truncated = DEFENCES.create("top-k").wrap(victim, 0).predict(PIXEL_IMAGES[:200])
    marked = chain_defences(["top-k", "watermark:amplitude=3"])[0].wrap(victim, 0).predict(PIXEL_IMAGES[:200])
    assert torch.equal(marked.argmax(dim=1), truncated.argmax(dim=1))
    assert torch.equal(marked == 0, truncated == 0)
    assert torch.allclose(marked.sum(dim=1), truncated.sum(dim=1))


@pytest.mark.parametrize("settings", [",samples=8", f",samples=8{MARGIN_SETTINGS}"])
def test_stored_samples_are_bounded_and_independent_of_order_and_restarts(settings, tmp_path):
    query_as(serve_watermark(tmp_path / "once", settings), "a", PIXEL_IMAGES[:60])
    for images in (PIXEL_IMAGES[30:60], PIXEL_IMAGES[:30]):
        query_as(serve_watermark(tmp_path / "restarted", settings), "a", images)
    once, restarted = (sorted(path.name for path in (tmp_path / name).rglob("*.png")) for name in ("once", "restarted"))
    assert len(once) == 8
    assert once == restarted


def test_large_query_is_stored_downscaled(tmp_path):
    query_as(serve_watermark(tmp_path), "a", [Image.new("RGB", (2000, 1000))])
    assert read_evidence(tmp_path).images[0].size == (512, 256)


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.png", "client.json"])
def test_damaged_evidence_is_refused(pattern, tmp_path):
    query_as(serve_watermark(tmp_path), "a", PIXEL_IMAGES[:3])
    (damaged := min(tmp_path.rglob(pattern))).write_bytes(b"{}")
    with pytest.raises(LorascopeError, match=damaged.stem):
        read_evidence(tmp_path)


@pytest.mark.parametrize(
    "choices", [["watermark", "label-only"], ["label-only", "watermark"], ["watermark:amplitude=0"]]
)
def test_watermark_with_no_effect_is_refused(choices):
    with pytest.raises(LorascopeError, match="rate"):
        chain_defences(choices)


def test_format_1_samples_verify_before_and_after_new_evidence(tmp_path):
    marks = shutil.copytree(Path(__file__).parent / "stored" / "marks", tmp_path / "marks")
    ((client, legacy),) = read_evidence(marks).wrong_labels
    assert (client, len(legacy)) == (None, 3)
    query_as(serve_watermark(marks, class_count=3), "a", PIXEL_IMAGES[:5])
    evidence = read_evidence(marks)
    responses = torch.cat([torch.full((5, 3), 1 / 3), torch.eye(3)[list(legacy.labels)]])
    strongest = Attribution(evidence).test_suspect(responses, LEVEL)[0]
    # Three matches at a chance of 1/2, doubled for the two statistics and again for the two tests.
    assert (strongest.key, strongest.matched.value, strongest.p_value) == (None, 1, pytest.approx(0.5))
    assert json.loads((marks / "watermark.json").read_text()) == {"format_version": 2}


@pytest.mark.parametrize(("version", "is_readable"), [(1, True), (3, False)])
def test_format_version_is_checked(version, is_readable, tmp_path):
    marks = shutil.copytree(Path(__file__).parent / "stored" / "marks", tmp_path / "marks")
    (marks / "watermark.json").write_text(json.dumps({"format_version": version}))
    if is_readable:
        assert len(read_evidence(marks).images) == 3
        return
    for open_directory in (read_evidence, lambda path: serve_watermark(path, class_count=3)):
        with pytest.raises(LorascopeError, match="format version 3"):
            open_directory(marks)


def test_command_attributes_default_clone(cli, victim, data, tmp_path):
    marks = tmp_path / "marks"
    options = {"test": data / "test", "pool": data / "pool", "budget": 64, "steps": 1, "attacks": ["auditor"]}
    lorascope.extract(victim, defence=f"watermark:marks={marks}", output=tmp_path / "clone", **options)
    status, output, _ = cli("watermark", tmp_path / "clone", "--marks", marks, "--json")
    assert (status, json.loads(output)["attributed_keys"]) == (1, ["anonymous"])
    assert "anonymous" in cli("watermark", tmp_path / "clone", "--marks", marks)[1]
    assert cli("watermark", victim, "--marks", marks)[0] == 0


def test_command_refuses_evidence_that_cannot_reach_level(victim, tmp_path):
    query_as(serve_watermark(tmp_path), "a", PIXEL_IMAGES[:1])
    with pytest.raises(LorascopeError, match="cannot reach `level`"):
        lorascope.verify_watermark(victim, marks=tmp_path)
