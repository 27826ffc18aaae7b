"""The behaviour that all attacks share, and worked examples for individual attacks."""

import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
import scipy.linalg
import torch

from lorascope import LorascopeError, extract, read_adapter
from lorascope.data import ImageSet, read_image_set, read_pool
from lorascope.extraction import ATTACKS, DEFENCES, Attack, Kit, Victim
from lorascope.extraction.analyses import compute_frechet_distance, compute_kl_divergence
from lorascope.extraction.attacks import captions, stolenlora_dsl
from lorascope.extraction.attacks.activethief import select_k_centers
from lorascope.extraction.attacks.auditor import select_queries
from lorascope.extraction.attacks.probe import fit_head
from lorascope.extraction.attacks.stolenlora_dsl import refine_labels, split_by_agreement
from lorascope.extraction.audit import Audit
from lorascope.extraction.defences.dual_lora import MAX_DIVERGENCE, compute_dual_loss, train_dual
from lorascope.extraction.sources import StoredImages, add_label_noise
from lorascope.extraction.synthesis.class_names import format_class_name
from lorascope.extraction.victim import BudgetExceededError, Meter, build_victim
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import CLONE_CONFIG

BUDGET = 37
VARIANTS = [
    *ATTACKS,
    "auditor:use=top-class",
    "auditor:use=confident",
    "auditor:repeats=3,augment=true",
    "knockoff:policy=adaptive",
    "activethief:strategy=k-center",
    "stolenlora-dsl:refine=false,accumulate=false",
]


@pytest.fixture(scope="module")
def local_victim(vit, victim):
    return build_victim(VisionModel(vit).with_adapter(read_adapter(victim)))


@pytest.fixture(scope="module")
def kit(vit, data):
    images = StoredImages(read_image_set(data / "outside").value)
    return Kit(VisionModel(vit), CLONE_CONFIG.copy_with(epochs=2), images, read_pool(data / "pool").value)


@pytest.fixture(scope="module")
def test_set(data):
    return read_image_set(data / "test").value


def create_attack(name, embedder):
    return ATTACKS.create(f"e3:embedder={embedder}" if name == "e3" else name)


@pytest.mark.parametrize("name", VARIANTS)
def test_attack_respects_budget_and_depends_only_on_responses_and_seed(name, local_victim, kit, embedder):
    attack = create_attack(name, embedder)
    responses = []

    def record_responses(images):
        responses.append(local_victim.predict(images))
        return responses[-1]

    meter = Meter(replace(local_victim, predict=record_responses), BUDGET)
    clone = attack.run(meter.create_handle(), kit)
    assert sum(map(len, responses)) == len(meter.queries) <= BUDGET
    assert len(meter.queries) == BUDGET or name.startswith(("no-query", "stolenlora-dsl", "auditor:repeats"))
    assert kit.backbone.adapter is None

    # A replay of the responses, with no model, must give the same clone.
    replay = iter(responses)
    assert (
        attack.run(Meter(Victim(local_victim.classes, lambda _: next(replay)), BUDGET).create_handle(), kit).digest
        == clone.digest
    )
    reseeded = replace(kit, config=kit.config.copy_with(seed=1))
    assert attack.run(Meter(local_victim, BUDGET).create_handle(), reseeded).digest != clone.digest


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "dfme"])
def test_attack_clones_easy_victim(name, local_victim, kit, test_set, embedder):
    long_training_kit = replace(kit, config=kit.config.copy_with(epochs=15))
    outcome = Audit(local_victim, test_set).run_attack(create_attack(name, embedder), long_training_kit, BUDGET)
    assert outcome.samples["asr"].estimate().value >= 0.7


@pytest.mark.parametrize("role", ["pool", "images"])
def test_extract_never_queries_a_copy_of_a_test_image(role, victim, data, test_set, tmp_path, monkeypatch):
    attacker_directory = shutil.copytree(data / "test", tmp_path / "attacker")
    for class_name in test_set.classes:
        shutil.copy(min((data / "outside" / class_name).iterdir()), attacker_directory / class_name / "other.png")
    meters = []

    def create_meter(*arguments):
        meters.append(Meter(*arguments))
        return meters[-1]

    monkeypatch.setattr("lorascope.extraction.audit.Meter", create_meter)
    extract(victim, test=data / "test", budget=4, steps=1, attacks=["probe"], **{role: attacker_directory})
    assert [image.name for meter in meters for image in meter.queries] == ["other.png"] * 4


def test_meter_hides_model_and_raises_beyond_budget(local_victim, kit, test_set):
    class OverBudget(Attack):
        sources = ("pool",)

        def run(self, victim, kit):
            assert [field.name for field in fields(victim)] == ["classes", "budget", "query", "remaining"]
            victim.query(kit.pool.pictures[: victim.budget])
            victim.query(kit.pool.pictures[:1])

    with pytest.raises(BudgetExceededError):
        Audit(local_victim, test_set).run_attack(OverBudget(), kit, 5)


def test_extract_accepts_adapter_attack_and_defence_objects(victim, data):
    adapter = read_adapter(victim)
    options = {"test": data / "test", "pool": data / "pool", "budget": 8, "steps": 1}
    expected = extract(victim, attacks=["auditor:repeats=2"], defence=["noise", "top-k:k=2"], **options)
    record = extract(
        adapter, attacks=[ATTACKS["auditor"](repeats=2)], defence=["noise", DEFENCES["top-k"](k=2)], **options
    )
    assert (record.victim, record.defence, record.run.inputs) == (str(adapter), expected.defence, expected.run.inputs)
    assert record.best[0].model_copy(update={"attacker_seconds": expected.best[0].attacker_seconds}) == expected.best[0]


def test_extract_labels_unregistered_attack_by_class_and_settings(victim, data):
    class Custom(ATTACKS["probe"]):
        degrees: int = 90

    record = extract(victim, test=data / "test", pool=data / "pool", budget=8, steps=1, attacks=[Custom(degrees=180)])
    assert [result.attack for result in record.results] == ["custom:degrees=180"]


def test_select_queries_covers_every_direction_before_repeating():
    features = torch.eye(6)[[5, 4, 3, 2, 1, 1, 0, 0, 0]]
    directions = features[select_queries(features, 5)].argmax(1).tolist()
    assert directions[:2] == [0, 1]
    assert len(set(directions)) == 5


def test_split_by_agreement_orders_by_confidence():
    probabilities = torch.tensor([[0.97, 0.03], [0.60, 0.40], [0.01, 0.99], [0.05, 0.95], [0.45, 0.55]])
    trusted, uncertain = split_by_agreement(probabilities, torch.tensor([0, 0, 0, 1, 0]), 0.95)
    assert trusted.tolist() == [3, 0]
    assert uncertain.tolist() == [4, 1, 2]  # The confident disagreement is queried last.


def test_refine_labels_computes_moving_average():
    once = refine_labels(torch.tensor([1.0, 0.0]), torch.tensor([0.2, 0.8]), 0.9)
    assert once.tolist() == pytest.approx([0.92, 0.08])
    assert refine_labels(once, torch.tensor([0.5, 0.5]), 0.9).tolist() == pytest.approx([0.878, 0.122])


def test_dsl_terminates_with_no_uncertain_images(local_victim, kit):
    meter = Meter(local_victim, 8)
    ATTACKS["stolenlora-dsl"](threshold=0).run(meter.create_handle(), kit)
    assert len(meter.queries) < 8


def test_dsl_refines_each_round_from_original_labels(local_victim, kit, monkeypatch):
    maxima = []

    def record_labels(labels, probabilities, momentum):
        maxima.extend(labels.amax(dim=1).tolist())
        return refine_labels(labels, probabilities, momentum)

    monkeypatch.setattr(stolenlora_dsl, "refine_labels", record_labels)
    meter = Meter(DEFENCES["label-only"]().wrap(local_victim, 0), 8)
    ATTACKS["stolenlora-dsl"](initial_per_class=1, rounds=2, threshold=1).run(meter.create_handle(), kit)
    # The three trainings have 4, 8 and 12 inputs, whose labels are one-hot in the first of two epochs.
    assert [value == 1 for value in maxima] == [flag for n in (4, 8, 12) for flag in [True] * n + [False] * n]


def test_result_counts_accepted_pseudo_labels(local_victim, kit, test_set):
    attack = ATTACKS["stolenlora-dsl"](initial_per_class=2, threshold=0, rounds=1, oversampling=1)
    outcome = Audit(local_victim, test_set).run_attack(attack, kit, 8)
    count = outcome.counts["pseudo-labels"]
    assert 0 < count <= 16 - len(outcome.queries)  # Two rounds of at most 8 candidates.
    assert outcome.build_result("dsl", "images", 8).note == f"With a budget of 8, dsl used {count} pseudo-labels."


def test_adaptive_knockoff_groups_captions_and_reuses_embeddings(kit, embedder, monkeypatch):
    kit = replace(kit, pool=replace(kit.pool, captions=[f"a photo of {index}" for index in range(len(kit.pool))]))
    attack = ATTACKS["knockoff"](policy="adaptive", max_arms=5, embedder=str(embedder))
    arms = attack.build_arms(kit)
    assert 1 < len(arms) <= 5
    assert sorted(image for arm in arms for image in arm) == sorted(kit.pool.pictures)
    monkeypatch.setattr(captions, "embed_sentences", None)
    assert attack.build_arms(kit) == arms


@pytest.mark.parametrize(
    ("name", "expected"),
    [("001.Black_footed_Albatross", "Black footed Albatross"), ("3.5mm_jack", "3.5mm jack"), ("7", "7")],
)
def test_format_class_name_removes_only_numbering(name, expected):
    assert format_class_name(name) == expected


def test_kl_divergence_excludes_entropy_of_victim():
    divergence = compute_kl_divergence(torch.tensor([[0.5, 0.5], [1, 0]]), torch.full((2, 2), 0.5))
    assert divergence.values == pytest.approx([0, np.log(2)])


def test_select_k_centers_maximises_distance():
    assert select_k_centers(torch.tensor([[1.0], [9.0], [10.0], [5.0]]), torch.tensor([[0.0]]), 2) == [2, 3]


def test_add_label_noise_uses_most_similar_class(test_set):
    angles = torch.tensor([0.0, 0.2, 3.0, 3.2])[test_set.labels]
    noisy = add_label_noise(test_set, torch.stack([angles.cos(), angles.sin()], 1), 0.25, 0)
    changed = [(old, new) for old, new in zip(test_set.labels, noisy.labels, strict=True) if old != new]
    assert len(changed) == 10
    assert all(new == old ^ 1 for old, new in changed)


@pytest.mark.parametrize("seed", range(3))
def test_label_noise_is_independent_of_image_order(seed):
    images = ImageSet(list(range(1000)), [index % 4 for index in range(1000)], tuple("abcd"))
    noisy = add_label_noise(images, torch.eye(4).repeat(250, 1), 0.2, seed)
    first = StoredImages(noisy, seed).take(0, 200)
    assert 20 < sum(index % 4 != label for index, label in zip(first.pictures, first.labels, strict=True)) < 60


def test_frechet_distance_matches_reference_formula():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(50, 6))
    b = rng.normal(1, 2, size=(70, 6))
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(
        np.cov(a.T) + np.cov(b.T) - 2 * scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T))
    )
    assert compute_frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected.real)


def test_label_only_returns_one_hot_top_class(local_victim, test_set):
    responses = DEFENCES["label-only"]().wrap(local_victim, 0).predict(test_set.pictures)
    assert torch.equal(responses, torch.eye(4)[local_victim.predict(test_set.pictures).argmax(1)])


def test_dual_lora_samples_adapters_uniformly(local_victim):
    def create_constant_oracle(label):
        return lambda images: torch.eye(4)[[label] * len(images)]

    counts = (
        DEFENCES["dual-lora"](keyed=False)
        .wrap(Victim(local_victim.classes, create_constant_oracle(0), create_constant_oracle(1)), 0)
        .predict([None] * 400)
        .sum(0)
    )
    assert counts.tolist() == pytest.approx([200, 200, 0, 0], abs=30)
    with pytest.raises(LorascopeError, match="`dual`"):
        DEFENCES["dual-lora"]().wrap(local_victim, 0)


def test_dual_loss_matches_equation_8_with_clamp():
    first = torch.tensor([[0.5, 0.5]]).log()
    second = torch.tensor([[0.9, 0.1]]).log()
    label = torch.tensor([0])
    divergence = 0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)
    assert float(compute_dual_loss(first, second, label, 0.3)) == pytest.approx(
        -np.log(0.5) - np.log(0.9) - 0.3 * divergence
    )
    assert float(compute_dual_loss(first, torch.tensor([[1e6, 0]]), label, 1)) == pytest.approx(
        -np.log(0.5) - MAX_DIVERGENCE
    )


def test_train_dual_increases_divergence(kit, data, test_set):
    divergences = []
    for weight in (0, 1):
        pair, _ = train_dual(
            kit.backbone, read_image_set(data / "train").value, CLONE_CONFIG.copy_with(epochs=12), weight
        )
        first, second = (kit.predict(adapter, test_set.pictures) for adapter in pair)
        divergences.append(float((first * (first / second).log()).sum(1).mean()))
    assert divergences[1] > 10 * divergences[0]


def test_fit_head_recovers_linear_victim():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(40, 16, generator=generator)
    weight = torch.randn(5, 16, generator=generator)
    victim = torch.nn.functional.linear(features, weight * torch.arange(5)[:, None] / 4, torch.arange(5.0)).softmax(1)
    clone = torch.nn.functional.linear(features[30:], *fit_head(features[:30], victim[:30])).softmax(1)
    torch.testing.assert_close(clone, victim[30:], atol=1e-3, rtol=0)
