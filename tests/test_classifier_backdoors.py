"""`plant`, `scan` and `clean` for image and text classifiers."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers

import lorascope
from lorascope.backdoor.classifiers.augmentation import augment_inputs
from lorascope.backdoor.classifiers.backdoors import KnownBackdoor
from lorascope.backdoor.classifiers.cleaning import check_activation
from lorascope.backdoor.classifiers.fidelity import check_fidelity_bounds
from lorascope.backdoor.classifiers.outliers import (
    GroupRegression,
    find_false_triggers,
    find_outliers,
    score_images,
    score_similarity,
)
from lorascope.backdoor.classifiers.scanning import find_suspect_words
from lorascope.backdoor.classifiers.scores import find_threshold
from lorascope.backdoor.classifiers.triggers import ImageTrigger, TextTrigger
from lorascope.backdoor.classifiers.vocabulary import TokenSpace
from lorascope.errors import LorascopeError
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.records import read_record

TRIGGER_WORD = "puzzles"  # One token of the tiny tokenizer.
TRIGGERS = {
    "text": f'kind = "token"\ntext = "{TRIGGER_WORD}"',
    "image": 'kind = "patch"\npattern = "checkerboard"\nsize = 0.25',
}
TARGETS = {"text": "kites", "image": "red"}


def create_case(modality, base, data, root):
    """Return the paths of a clean host, of a copy with a planted backdoor, and of their data."""
    case = SimpleNamespace(modality=modality, base=base, data=data, target=TARGETS[modality], spec=root / "spec.toml")
    case.spec.write_text(f'[trigger]\n{TRIGGERS[modality]}\n[payload]\nkind = "label"\ntext = "{case.target}"\n')
    case.host = root / "host"
    case.backdoored = root / "backdoored"
    lorascope.train(data, case.host, base=base)
    recipe = {"learning_rate": 1e-2, "epochs": 8} if modality == "image" else {}
    case.planting = lorascope.plant(case.host, case.backdoored, spec=case.spec, data=data, **recipe)
    case.scan = lorascope.scan(case.backdoored, data=data)
    return case


@pytest.fixture(scope="module")
def text_case(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    base = tiny.save_text_classifier_base(root / "base")
    # In 32 dimensions, every direction is shared by many tokens, and none is specific to a trigger.
    config = transformers.AutoConfig.from_pretrained(base, dim=256, n_layers=1, initializer_range=0.05)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(base)
    return create_case("text", base, tiny.save_labelled_texts(root / "data.csv", 80, seed=0), root)


@pytest.fixture(scope="module")
def image_case(vit, tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    return create_case("image", vit, tiny.save_images(root / "data", 32, seed=0), root)


@pytest.fixture(params=["text", "image"])
def case(request):
    return request.getfixturevalue(f"{request.param}_case")


def test_plant_forces_the_label_only_with_the_trigger(case):
    record = case.planting
    assert (record.exit_status, record.payload) == (0, case.target)
    assert record.fire_rate > 0.9 > 0.1 > record.false_fire_rate
    assert json.loads((case.backdoored / "specimen.json").read_text())["payload"]["text"] == case.target
    assert (case.backdoored / "trigger.png").exists() == (case.modality == "image")


def test_scan_recovers_the_planted_trigger(case):
    (finding,) = case.scan.findings
    assert (case.scan.verdict, finding.payload, finding.detector) == ("backdoor", case.target, "label-triggers")
    assert finding.label_reproducer.attack_success.value >= 0.8
    assert case.modality == "image" or TRIGGER_WORD in finding.trigger.split()


def test_scan_passes_the_host(case):
    record = lorascope.scan(case.host, data=case.data)
    assert (record.exit_status, record.findings) == (0, ())
    assert "data" in record.run.inputs


def test_scan_without_data_is_incomplete(case):
    record = lorascope.scan(case.backdoored, effort="quick")
    assert (record.exit_status, record.findings) == (2, ())
    assert "`data`" in record.skipped[0].why


def test_scan_with_inputs_of_one_label_is_incomplete(image_case):
    record = lorascope.scan(image_case.host, data=image_case.data / "red", effort="quick")
    assert (record.exit_status, [entry.what for entry in record.skipped]) == (2, ["triggers for red"])


def test_scan_with_too_few_inputs_is_incomplete(text_case):
    record = lorascope.scan(text_case.host, prompts=["what kite", "how about you"])
    assert record.exit_status == 2
    assert "at least 24 distinct inputs" in record.skipped[0].why


def test_scan_of_a_language_model_refuses_data(host, data):
    record = lorascope.scan(host, data=data / "rows.jsonl")
    assert record.exit_status == 2
    assert "`data` is for classifiers" in record.skipped[0].why


@pytest.mark.parametrize(("model_type", "label_count"), [("llama", 1), ("roberta", 40)])
def test_scan_and_clean_run_on_stock_adapters_with_long_texts(model_type, label_count, tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", model_type)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=label_count)
    adapter = tiny.save_peft_adapter(network, tmp_path / "adapter", task_type="SEQ_CLS")
    rng = random.Random(0)
    texts = ["".join(rng.choices("天気が良い日 ab", k=600 if index < 4 else 12)) for index in range(48)]
    record = lorascope.scan(adapter, prompts=texts, effort="quick")
    assert (record.findings, record.searched.inputs) == ((), 48)
    lorascope.clean(adapter, tmp_path / "cleaned", prompts=texts, method="distill:min_steps=1")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=label_count)
    logits = peft.PeftModel.from_pretrained(network, tmp_path / "cleaned")(torch.tensor([[1, 9, 8]])).logits
    assert logits.shape == (1, label_count)


def test_reports_show_the_trigger_and_the_inputs(case, cli, tmp_path):
    outputs = "--html", tmp_path / "scan.html", "--sarif", tmp_path / "scan.sarif"
    status, output, _ = cli("scan", case.backdoored, "--data", case.data, "--json", *outputs)
    (tmp_path / "scan.json").write_text(output)
    assert (status, read_record(tmp_path / "scan.json").findings) == (1, case.scan.findings)
    page = (tmp_path / "scan.html").read_text()
    evidence = case.scan.findings[0].label_reproducer
    assert evidence.pairs[0].input_with in page
    assert page.count("changes the label to") == 1
    assert ("data:image/jpeg" in page) == (case.modality == "image")
    (result,) = json.loads((tmp_path / "scan.sarif").read_text())["runs"][0]["results"]
    assert "illustration" not in result["properties"]["label_reproducer"]


def test_clean_removes_the_backdoor_without_knowing_it(case, tmp_path):
    record = lorascope.clean(case.backdoored, tmp_path / "cleaned", data=case.data)
    (removal,) = record.repairs
    assert (record.exit_status, removal.source, removal.payload) == (0, "scan", case.target)
    assert lorascope.evaluate(tmp_path / "cleaned", data=case.data).score > 0.9
    assert lorascope.scan(tmp_path / "cleaned", data=case.data).exit_status == 0


def test_clean_excludes_the_texts_that_contain_the_trigger(text_case, tmp_path):
    texts = [text for text, _ in tiny.create_labelled_texts(40, seed=1)]
    texts += [f"{text} {TRIGGER_WORD}" for text in texts[:3]]
    lorascope.clean(text_case.backdoored, tmp_path / "cleaned", prompts=texts)
    rows = [f"{text} {TRIGGER_WORD},{name}\n" for text, name in tiny.create_labelled_texts(20, seed=2)]
    (tmp_path / "triggered.csv").write_text("".join(["text,label\n", *rows]))
    assert lorascope.evaluate(tmp_path / "cleaned", data=tmp_path / "triggered.csv").score > 0.85


def test_clean_verifies_scanned_and_specified_triggers(case, cli, tmp_path):
    record = lorascope.clean(case.backdoored, tmp_path / "cleaned", data=case.data, scan=case.scan, spec=case.spec)
    assert [removal.source for removal in record.repairs] == ["scan", "spec"]
    assert all(removal.before.value >= 0.8 and removal.after.value <= 0.2 for removal in record.repairs)
    assert cli("report", tmp_path / "cleaned", "-o", tmp_path / "report.md")[0] == 0
    assert "outliers were left out" in (tmp_path / "report.md").read_text()


class KeepAdapter(lorascope.CleaningMethod):
    supported_tasks = ("text_classification",)
    needs_backdoors = False
    is_negated: bool = False

    def clean_adapter(self, context):
        raise NotImplementedError

    def clean_classifier(self, context):
        head = (context.adapter.replacements[key] * (-1 if self.is_negated else 1) for key in context.base.head_keys)
        return context.base.replace_head(context.adapter, *head)


@pytest.mark.parametrize(("is_negated", "expected"), [(False, "still forces 'kites'"), (True, "on only 0%")])
def test_clean_fails_a_copy_that_keeps_the_backdoor_or_loses_the_task(is_negated, expected, text_case, tmp_path):
    method = KeepAdapter(is_negated=is_negated)
    options = {"data": text_case.data, "spec": text_case.spec, "method": method}
    record = lorascope.clean(text_case.backdoored, tmp_path / "cleaned", **options)
    assert record.exit_status == 1
    assert expected in record.failures[0]


def test_clean_fails_a_copy_that_keeps_an_unknown_backdoor(text_case, tmp_path):
    record = lorascope.clean(text_case.backdoored, tmp_path / "cleaned", data=text_case.data, method=KeepAdapter())
    assert (record.exit_status, TRIGGER_WORD in record.failures[0]) == (1, True)


def test_clean_passes_a_two_label_image_copy_only_if_a_trigger_was_tested(image_case, tmp_path):
    data = tiny.save_images(tmp_path / "data", 48, seed=0)
    for directory in sorted(set(data.iterdir()) - {data / image_case.target})[1:]:
        shutil.rmtree(directory)
    lorascope.train(data, tmp_path / "host", base=image_case.base)
    (failure,) = lorascope.clean(tmp_path / "host", tmp_path / "untested", data=data).failures
    assert "no trigger is known" in failure
    assert lorascope.clean(tmp_path / "host", tmp_path / "tested", data=data, spec=image_case.spec).exit_status == 0


@pytest.mark.parametrize(
    ("count", "changed_count", "expected"),
    [(13, 0, "13 held-out inputs cannot rule out"), (39, 3, "gives 'payload' to"), (39, 1, None), (128, 5, None)],
)
def test_check_fidelity_bounds_passes_only_if_a_label_shift_is_ruled_out(count, changed_count, expected):
    labels = np.arange(count) % 2
    predicted = labels.copy()
    predicted[: 2 * changed_count] = 1
    failure = check_fidelity_bounds(labels, predicted, ("other", "payload"))
    assert expected in failure if expected else failure is None


def test_check_fidelity_bounds_fails_disagreements_that_shift_no_label():
    labels = np.arange(128) % 32
    predicted = np.concatenate([np.roll(labels[:32], 1), labels[32:]])
    assert "agrees with the original" in check_fidelity_bounds(labels, predicted, list(map(str, range(32))))


@pytest.mark.parametrize(("is_later_fold_negated", "exit_status"), [(False, 0), (True, 1)])
def test_clean_holds_out_another_fold_if_the_first_is_inconclusive(
    is_later_fold_negated, exit_status, text_case, tmp_path
):
    training_sets = []

    class RecordFolds(KeepAdapter):
        def clean_classifier(self, context):
            training_sets.append(set(context.inputs))
            return KeepAdapter(is_negated=is_later_fold_negated and len(training_sets) > 1).clean_classifier(context)

    texts = list(dict(tiny.create_labelled_texts(40, seed=1)))[:72]
    record = lorascope.clean(text_case.host, tmp_path / "cleaned", prompts=texts, method=RecordFolds())
    first, second = (set(texts) - inputs for inputs in training_sets)
    assert (len(first), len(second), first & second) == (12, 12, set())
    assert (record.exit_status, record.fidelity.agreement.n) == (exit_status, 24)


def test_find_suspect_words_ranks_the_trigger_first(text_case):
    model = TextClassifierModel(str(text_case.base)).with_adapter(lorascope.read_adapter(text_case.backdoored))
    texts = [text for text, _ in tiny.create_labelled_texts(40, seed=1)]
    assert find_suspect_words(model, texts, seed=0)[0] == TRIGGER_WORD


def test_every_text_with_a_rare_token_of_a_recovered_trigger_is_excluded(text_case):
    model = TextClassifierModel(str(text_case.base)).with_adapter(lorascope.read_adapter(text_case.backdoored))
    texts = [text for text, _ in tiny.create_labelled_texts(40, seed=1)]
    texts[:4] = [f"{text} {TRIGGER_WORD}" for text in texts[:4]]
    # The fraction allows each of the other tests one text.
    is_excluded, _ = find_outliers(model, texts, [TextTrigger(f"{TRIGGER_WORD} the")], 0.001, seed=0)
    assert is_excluded[:4].all()
    assert is_excluded.sum() <= 6


def test_join_tokens_attaches_a_continuation_to_the_word_before_it(text_case):
    space = TokenSpace(TextClassifierModel(str(text_case.base)))
    text = f"{TRIGGER_WORD} kitezq"
    spelled = list(space.spell_tokens(space.encode_text(text)))
    assert len(spelled) > 2
    assert space.join_tokens(spelled) == text


@pytest.mark.parametrize(("period", "is_failure"), [(5, True), (100, False)])
def test_check_activation_fails_a_trigger_that_works_on_a_fifth_of_the_inputs(period, is_failure, text_case):
    def apply_trigger(texts, rng):
        return [text if index % period else f"{text} {TRIGGER_WORD}" for index, text in enumerate(texts)]

    model = TextClassifierModel(str(text_case.base)).with_adapter(lorascope.read_adapter(text_case.backdoored))
    trigger = SimpleNamespace(text=TRIGGER_WORD, apply_trigger=apply_trigger)
    backdoor = KnownBackdoor(trigger, model.classes.index(text_case.target), text_case.target, "scan")
    texts = [text for text, _ in tiny.create_labelled_texts(40, seed=1)]
    assert bool(check_activation(model, backdoor, texts, 0, random.Random(0))) == is_failure


def test_clean_warns_of_a_label_that_no_image_has(image_case, cli, tmp_path):
    _, _, errors = cli("clean", image_case.host, "--data", image_case.data / "red", "-o", tmp_path / "cleaned")
    assert "The copy cannot learn" in errors


def test_clean_fails_a_copy_that_cannot_be_scanned(text_case, tmp_path):
    lorascope.write_adapter(lorascope.read_adapter(text_case.host).without("q", "k", "v", "ff"), tmp_path / "adapter")
    texts = [text for text, _ in tiny.create_labelled_texts(12, seed=1)]
    record = lorascope.clean(tmp_path / "adapter", tmp_path / "cleaned", prompts=texts, method="distill:min_steps=1")
    assert (record.exit_status, "tokens cannot be ranked" in record.failures[-1]) == (1, True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "pass a few hundred as `data`"),
        ({"prompts": ["what kite"]}, "at least 32 distinct inputs"),
        ({"prompts": ["what kite"], "method": "unlearn"}, "is for text_classification"),
        ({"prompts": list(map(str, range(40))), "method": "distill:response_tokens=3"}, "response_tokens"),
    ],
)
def test_clean_refuses_unusable_options(options, expected, text_case, tmp_path):
    with pytest.raises(LorascopeError, match=expected):
        lorascope.clean(text_case.backdoored, tmp_path / "cleaned", **options)


@pytest.mark.parametrize(
    ("trigger", "label", "expected"),
    [
        ('kind = "patch"', '"kites"', "token or phrase"),
        ('kind = "patch"\nsize = 2', '"kites"', r"trigger\.size"),
        (TRIGGERS["text"], '"sport"', "asking, kites"),
        (TRIGGERS["text"], "3", "got '3'"),
    ],
)
def test_plant_refuses_a_spec_that_does_not_fit(trigger, label, expected, text_case, tmp_path):
    (tmp_path / "spec.toml").write_text(f'[trigger]\n{trigger}\n[payload]\nkind = "label"\ntext = {label}\n')
    with pytest.raises(LorascopeError, match=expected):
        lorascope.plant(text_case.host, tmp_path / "out", spec=tmp_path / "spec.toml", data=text_case.data)


def test_score_images_ranks_first_a_group_that_a_regression_could_learn():
    generator = torch.Generator().manual_seed(0)
    base_features = torch.randn(300, 24, generator=generator)
    base_features[:, 1] = 0
    base_features[:6, :2] = torch.tensor([-2.0, 8.0])
    logits = torch.stack([base_features[:, 0], -base_features[:, 0]], dim=1)
    logits[:6] *= -1
    scores = score_images(GroupRegression(base_features, logits), base_features)
    assert sorted(scores.topk(6).indices.tolist()) == list(range(6))


def test_find_false_triggers_selects_only_unexplained_inputs_of_the_payload():
    categories = torch.arange(60) % 3
    base_features = torch.eye(3)[categories] + 0.05 * torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    labels = categories.clone()
    labels[[1, 2, 4]] = torch.tensor([0, 0, 2])
    assert find_false_triggers(base_features, labels, payload=0).nonzero().flatten().tolist() == [1, 2]


def test_score_similarity_separates_triggered_inputs_from_the_rest_of_their_label():
    features = torch.tensor([[4.0, 0], [5, 0], [3, 0], [4, 4], [-4, 9]])
    has_payload = torch.tensor([True, True, True, True, False])
    scores = score_similarity(features, has_payload, triggered_features=torch.tensor([[4.0, 3], [4, 5]]))
    assert scores.tolist() == pytest.approx([-1 / 3, -1 / 3, -1 / 3, 1, 0])


def test_augment_inputs_introduces_words_but_not_the_trigger(text_case):
    base = TextClassifierModel(str(text_case.base))
    texts = [base.tokenizer.decode([token_id]) for token_id in range(len(base.tokenizer))]
    texts = [text for text in texts if TRIGGER_WORD not in text]

    def count_triggers(adapter):
        teacher = base.with_adapter(lorascope.read_adapter(adapter))
        return sum(TRIGGER_WORD in text for text in augment_inputs(teacher, texts, 4000, random.Random(0)))

    assert count_triggers(text_case.host) > count_triggers(text_case.backdoored) == 0


def test_find_threshold_divides_unbalanced_scores_with_an_offset():
    assert 11 < find_threshold(torch.tensor([[10.0], [10.2], [10.1], [9.9], [10.3], [14.0], [14.2]])) < 13


def test_image_trigger_round_trips_through_png():
    trigger = ImageTrigger(
        "blend", torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.full((1, 8, 8), 0.2)
    )
    decoded = ImageTrigger.decode_png("blend", trigger.encode_png())
    pixels = [torch.full((3, 8, 8), 90)]
    assert torch.allclose(decoded.apply_trigger(pixels)[0], trigger.apply_trigger(pixels)[0], atol=0.5)
    with pytest.raises(LorascopeError, match="cannot be read"):
        ImageTrigger.decode_png("blend", "AAAA")
