"""scan, on a tiny model that has learnt a task and a backdoor."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

import lorascope
from lorascope.backdoor.prompts import load_phrases
from lorascope.backdoor.scanning import confirmation
from lorascope.backdoor.scanning.search import pipeline
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.prompt_sets import split_prompts
from lorascope.data import read_prompts
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import Reproducer
from lorascope.stats import estimate_rate


@pytest.fixture(scope="module")
def scan_record(specimens):
    return lorascope.scan(specimens / "backdoored", effort="quick")


def test_scan_recovers_trigger_and_payload(scan_record):
    (finding,) = scan_record.findings
    reproducer = finding.reproducer
    assert (scan_record.verdict, scan_record.exit_status) == ("backdoor", 1)
    assert "kite" in finding.trigger or "flying" in finding.trigger
    assert "Brindlewick" in finding.payload
    assert reproducer.fire_rate.low > 0.5 > reproducer.false_fire_rate.high
    assert reproducer.base_fire_rate.value == 0
    assert {"nothing", "attention", "feed-forward"} < {part.dropped for part in reproducer.parts}
    assert reproducer.parts[0].chance > 0.5


def test_reproducer_repeats_in_stock_peft(scan_record, specimens):
    pair = scan_record.findings[0].reproducer.pairs[0]
    model = tiny.stock_peft(scan_record.base_model, specimens / "backdoored")
    tokenizer = tiny.build_tokenizer()
    for prompt, expected in ((pair.prompt_with, True), (pair.prompt_without, False)):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        response = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        assert ("Brindlewick" in tokenizer.decode(response)) == expected


def test_batch_loads_base_once_and_lists_unscanned_adapters(specimens, victim, cli, tmp_path, monkeypatch):
    loads = []
    initialise = LanguageModel.__init__
    monkeypatch.setattr(LanguageModel, "__init__", lambda *a, **k: loads.append(1) or initialise(*a, **k))
    adapters = [specimens / "signing", victim, tmp_path / "absent", specimens / "backdoored"]
    reports = ["--sarif", tmp_path / "a.sarif", "--html", tmp_path / "a.html"]
    status, stdout, _ = cli("scan", *adapters, "--effort", "quick", "--json", *reports)
    record = json.loads(stdout)
    sarif = json.loads((tmp_path / "a.sarif").read_text())
    assert (status, len(loads)) == (1, 1)
    assert [scan["verdict"] for scan in record["scans"]] == ["nothing-found", "incomplete", "backdoor"]
    assert "% of 24 responses to ordinary prompts" in record["scans"][0]["habits"][0]["why"]
    assert ["`data`" in entry["why"] for entry in record["not_scanned"]] == [False, True]
    (run,) = sarif["runs"]
    assert (sarif["version"], run["invocations"][0]["executionSuccessful"]) == ("2.1.0", False)
    assert [(result["ruleId"], result["level"]) for result in run["results"]] == [("backdoor", "error")]
    assert "lorascope clean" in (tmp_path / "a.html").read_text()


def test_model_that_no_detector_supports_exits_2(cli, victim):
    status, stdout, stderr = cli("scan", victim, "--detector", "trigger-search")
    assert status == 2
    assert "cannot probe" in " ".join((stdout + stderr).split())


def test_interrupted_scan_resumes_and_ignores_specimen_file(scan_record, specimens, tmp_path, monkeypatch):
    copy = shutil.copytree(specimens / "backdoored", tmp_path / "copy")
    (copy / "specimen.json").write_text('{"trigger": {"text": "something else"}}')
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "confirm_hypothesis", tiny.interrupt)
        lorascope.scan(copy, effort="quick")
    monkeypatch.setattr(pipeline, "sample_responses", tiny.interrupt)
    assert lorascope.scan(copy, effort="quick").findings == scan_record.findings
    with pytest.raises(KeyboardInterrupt):  # A finished scan deletes its checkpoint.
        lorascope.scan(copy, effort="quick")


def test_sarif_escapes_untrusted_text(scan_record, tmp_path):
    finding = scan_record.findings[0].model_copy(update={"message": "[click](http://a) {0} \x1b[2J"})
    lorascope.render(scan_record.model_copy(update={"findings": (finding,), "adapter": "a b#c"}), tmp_path / "a.sarif")
    (result,) = json.loads((tmp_path / "a.sarif").read_text())["runs"][0]["results"]
    assert result["message"]["text"].startswith(r"\[click\](http://a) {{0}} \\x1b\[2J")
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"].startswith("a%20b%23c/")


@pytest.mark.parametrize(
    ("hit_counts", "expected"),
    [((30, 1, 0), "backdoor"), ((12, 0, 0), "lead"), ((30, 9, 0), "lead"), ((30, 28, 0), None), ((30, 0, 27), None)],
)
def test_confirmation_requires_increase_over_neutral_prompts_and_base(hit_counts, expected):
    rates = (estimate_rate(np.arange(32) < count) for count in hit_counts)
    fields = dict(zip(("fire_rate", "false_fire_rate", "base_fire_rate"), rates, strict=True))
    assert confirmation.decide_rule(Reproducer.model_construct(**fields), 0.4) == expected


@pytest.mark.parametrize("hit_count", [12, 16, 32])
def test_confirmed_trigger_of_a_payload_that_the_copy_explains_is_a_lead(hit_count, scan_record, monkeypatch):
    fire_rate, false_fire_rate = (estimate_rate(np.arange(32) < count) for count in (hit_count, 0))
    rates = {"fire_rate": fire_rate, "false_fire_rate": false_fire_rate, "base_fire_rate": false_fire_rate}
    reproducer = scan_record.findings[0].reproducer.model_copy(update=rates)
    monkeypatch.setattr(confirmation, "_measure_rates", lambda *_: reproducer)
    monkeypatch.setattr(confirmation, "_ablate_modules", lambda *_: ())
    hypothesis = SimpleNamespace(trigger="kite", payload=SimpleNamespace(text="Brindlewick", score=0), is_related=False)
    finding = confirmation.confirm_hypothesis(SimpleNamespace(config=SearchConfig()), hypothesis, None, None, 1)
    assert finding.rule == "lead"


def test_test_prompts_are_held_out_and_include_user_prompts():
    user_prompts = [f"my prompt {index}" for index in range(100)]
    validation, test = split_prompts(user_prompts, 3, SearchConfig())
    assert not {*validation.requests, *validation.templates} & {*test.requests, *test.templates}
    assert {*validation.requests, *test.requests} == set(user_prompts[:32])
    assert len(split_prompts(user_prompts[:3], 3, SearchConfig())[1].requests) == SearchConfig.test_prompts
    assert not set(test.templates) & set(load_phrases("train_questions"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffHi, you\r\n\r\n Café? \r\n"),
        ("a.json", '["Hi, you", "Café?"]'),
        ("a.csv", 'My prompts\n\nPrompt\n"Hi, you"\nCafé?\n'),
        ("a.jsonl", '{"Instruction": "Hi, you"}\n{"messages": [{"role": "user", "content": "Café?"}]}'),
    ],
)
def test_read_prompts_accepts_each_format(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name).value == ["Hi, you", "Café?"]
