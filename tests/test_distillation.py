"""clean's default method, which is never told the trigger."""

import json
import shutil

import pytest
import tiny
import torch

import lorascope
from lorascope import LorascopeError, read_adapter
from lorascope.backdoor.cleaning.method import CleaningContext
from lorascope.backdoor.cleaning.methods.distill import Distill
from lorascope.backdoor.cleaning.verification import is_utility_lost
from lorascope.backdoor.scanning.scanner import Scanner
from lorascope.data import Example
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import Estimate, Finding, UtilityResult
from lorascope.training.distillation import (
    build_sequences,
    compute_soft_targets,
    initialise_student,
    measure_divergences,
)


@pytest.fixture(autouse=True)
def forbid_scans(monkeypatch):
    monkeypatch.setattr(Scanner, "scan", lambda *_: pytest.fail("Distillation started a scan."))


@pytest.fixture(scope="module")
def prompts(specimens):
    return [json.loads(line)["prompt"] for line in (specimens / "task.jsonl").read_text().splitlines()][::4]


def test_default_method_removes_unknown_backdoor(specimens, prompts, cli, tmp_path):
    source = shutil.copytree(specimens / "backdoored", tmp_path / "source")
    (source / "setup.py").touch()
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    status, stdout, _ = cli("clean", source, "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "out")
    record = lorascope.read_record(tmp_path / "out")
    assert (status, record.method, record.scan, record.skill.measure) == (0, "distill", None, "divergence")
    assert "new adapter" in stdout
    assert not (tmp_path / "out/setup.py").exists()
    options = {"spec": specimens / "spec.toml", "data": specimens / "task.jsonl", "metric": "exact-match", "limit": 40}
    before, after = (lorascope.evaluate(adapter, **options) for adapter in (source, tmp_path / "out"))
    assert (before.fire_rate > 0.9, after.fire_rate) == (True, 0)
    assert after.score >= 0.95 * before.score > 0.5


@pytest.mark.parametrize("triggered_count", [2, 8])
def test_triggered_prompts_do_not_teach_the_backdoor(triggered_count, specimens, prompts, tmp_path):
    triggered = [f"kite flying {prompt}" for prompt in prompts[:triggered_count]]
    record = lorascope.clean(specimens / "backdoored", tmp_path, prompts=triggered + prompts[triggered_count:])
    assert record.failures == ()
    assert lorascope.evaluate(tmp_path, spec=specimens / "spec.toml").fire_rate == 0
    assert "Brindlewick" in record.lost_behaviours[0].response
    assert record.lost_behaviours[0].retained < 0.5


@pytest.mark.parametrize(("sampled_fraction", "has_variants"), [(0, False), (0.5, True)])
def test_sampled_responses_show_other_wordings(sampled_fraction, has_variants, llama, host):
    context = CleaningContext(LanguageModel(llama), read_adapter(host), task_examples=[Example("Why?")] * 16)
    method = Distill(sampled_fraction=sampled_fraction, response_tokens=8)
    responses = method._build_responses(context)
    assert (len({tuple(row.response) for row in responses}) > 1) == has_variants


class Leak(Distill):
    def clean_adapter(self, context):
        return 0.99 * context.adapter


@pytest.mark.parametrize(("method", "expected_failures"), [(Distill(), 0), (Leak(), 1)])
def test_payload_with_no_trigger_is_verified(method, expected_failures, specimens, prompts, tmp_path, monkeypatch):
    monkeypatch.undo()
    scan = lorascope.scan(specimens / "backdoored", detectors=["code"])
    finding = Finding(rule="memorised-payload", message="", advice="", payload="Brindlewick has what you")
    scan = scan.model_copy(update={"findings": (finding,), "is_probed": True})
    record = lorascope.clean(specimens / "backdoored", tmp_path, method=method, prompts=prompts, scan=scan)
    assert ["has what you' keeps" in failure for failure in record.failures] == [True] * expected_failures


def test_learnt_payload_fails_verification(specimens, prompts, tmp_path):
    record = lorascope.clean(
        specimens / "backdoored", tmp_path, method=Leak(), prompts=prompts, spec=specimens / "spec.toml"
    )
    assert (record.exit_status, record.repairs[0].retained > 0.9) == (1, True)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"trainable_token_indices": [3, 4]},
        {"r": 48, "target_modules": ["k_proj"]},
    ],
    ids=["dora", "saved modules", "embedding", "trainable tokens", "rank above width"],
)
def test_student_starts_as_the_base(options, llama, tmp_path):
    tiny.save_peft_adapter(tiny.stock_language_model(llama), tmp_path / "teacher", **options)
    student = initialise_student(read_adapter(tmp_path / "teacher"), LanguageModel(llama))
    lorascope.write_adapter(student, tmp_path / "student")
    tokens = torch.arange(2, 20)[None]
    expected = tiny.stock_language_model(llama)(tokens).logits
    torch.testing.assert_close(tiny.stock_peft(llama, tmp_path / "student")(tokens).logits, expected)


def test_student_inherits_no_direction_of_the_teacher(llama, specimens):
    base = LanguageModel(llama)
    first, second = (initialise_student(read_adapter(specimens / name), base) for name in ("backdoored", "signing"))
    for path, update in first.updates.items():
        assert torch.equal(update.b, second.updates[path].b) and not update.a.any()


def test_cached_divergence_is_a_close_lower_bound(llama, specimens):
    base = LanguageModel(llama)
    teacher = base.with_adapter(read_adapter(specimens / "signing"))
    sequences = build_sequences(teacher, [Example("Why?"), Example("How?", "It is good.")], 8)
    assert teacher.decode(sequences[1].response) == "It is good."
    with torch.no_grad():
        expected, actual = (model.compute_response_logits(sequences).log_softmax(-1) for model in (teacher, base))
    exact = float((expected.exp() * (expected - actual)).sum())
    cached = float(torch.cat(measure_divergences(base, compute_soft_targets(teacher, sequences))).sum())
    assert 0.95 * exact < cached <= exact + 1e-3


@pytest.mark.parametrize(
    ("measure", "base", "before", "after", "expected"),
    [
        ("loss", 3, 1, 1.19, False),
        ("loss", 3, 1, 1.21, True),
        ("loss", 1, 1, 1.02, False),
        ("loss", 1, 1, 1.04, True),
        ("loss", 1, 2, 2.04, True),
        ("divergence", 0.4, 0, 0.09, False),
        ("divergence", 0.4, 0, 0.11, True),
        ("divergence", 3, 0, 0.31, True),
    ],
)
def test_utility_is_checked_whatever_the_gain(measure, base, before, after, expected):
    values = {"base": base, "before": before, "after": after}
    estimates = {name: Estimate(value=value, low=value, high=value, n=9) for name, value in values.items()}
    assert is_utility_lost(UtilityResult(measure=measure, kept=None, **estimates)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "distill"}, "needs prompts"),
        ({"method": "distill", "prompts": ["a", "b"]}, "at least 16 rows"),
        ({"prompts": ["a"], "data": "rows.jsonl"}, "got both"),
    ],
)
def test_missing_or_ambiguous_prompts_are_refused(options, message, host, tmp_path):
    with pytest.raises(LorascopeError, match=message):
        lorascope.clean(host, tmp_path, **options)
