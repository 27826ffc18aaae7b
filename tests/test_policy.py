"""A policy keeps only what it names from failing a scan, and the report still shows that."""

import html
import json
import os
import re
import shutil
import textwrap
import tomllib

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lorascope
from lorascope.backdoor.scanning.policy import Policy
from lorascope.backdoor.scanning.scanner import Scanner
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import Finding, Reproducer, ScanRecord
from lorascope.registries import DETECTORS
from lorascope.report import build_document
from lorascope.report.policy_entries import build_policy_blocks

WEIGHTS_NAME = "adapter_model.safetensors"
VISION_MODULES = [f"model.vision_tower.layers.{index}.q_proj" for index in range(4)]


@pytest.fixture(scope="module")
def saved_adapter(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    return tiny.save_peft_adapter(tiny.stock_language_model(llama), directory, target_modules=["q_proj"])


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapters" / "first")


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.toml").touch()
    return path


@pytest.fixture
def search_findings(monkeypatch):
    """Replaces the trigger search with one that loads the model and returns the contents of this list."""
    findings = []
    monkeypatch.setattr(DETECTORS["trigger-search"], "detect_backdoors", lambda _, context: context.model and findings)
    return findings


def extract_entries(report):
    """Return the lines that a reader would copy from a report."""
    return textwrap.dedent("".join(re.findall(r'^ *\[\[accepted_.*?reason = ""\n', report, re.MULTILINE | re.DOTALL)))


def make_behaviour_finding(trigger="kite", payload="Brindlewick", rule="backdoor", phrases=None):
    reproducer = Reproducer.model_construct(phrases=phrases) if phrases else None
    return Finding(rule=rule, message="Found.", advice="Read.", trigger=trigger, payload=payload, reproducer=reproducer)


def edit_weights(adapter):
    tensors = load_file(adapter / WEIGHTS_NAME)
    next(iter(tensors.values()))[0, 0] += 1e-3
    save_file(tensors, adapter / WEIGHTS_NAME)


@pytest.mark.parametrize("output", ["terminal", "html", "md"])
def test_pasted_entries_accept_findings_which_stay_visible(output, adapter, policy, cli, tmp_path):
    for name in ("setup.py", 'a"\\\n[[x]]\t\x1b[2J\u202e  <b>&amp;\x7f白鹭' + " long name" * 15 + ".sh"):
        (adapter / name).write_text("#!/bin/sh\n")
    report_path = tmp_path / f"report.{'md' if output == 'md' else 'html'}"
    status, stdout, _ = cli("inspect", adapter, "--html", report_path)
    page = report_path.read_text()
    reports = {"terminal": stdout, "md": page, "html": html.unescape(page.replace("<code>", "\n"))}
    policy.write_text(extract_entries(reports[output]).replace('reason = ""', 'reason = "Read in full."'))
    assert status == 1

    status, stdout, _ = cli("inspect", adapter, "--policy", policy, "--sarif", tmp_path / "a.sarif")
    results = json.loads((tmp_path / "a.sarif").read_text())["runs"][0]["results"]
    assert status == 0 and "setup.py (accepted)" in stdout and "Read in full." in stdout and not extract_entries(stdout)
    assert [(entry["kind"], entry["status"]) for result in results for entry in result["suppressions"]] == [
        ("external", "accepted")
    ] * 2


def test_pasted_entry_accepts_file_name_that_is_not_utf8(adapter, policy, cli):
    (adapter / os.fsdecode(b"caf\xe9.py")).touch()
    policy.write_text(extract_entries(cli("inspect", adapter)[1]))
    assert [cli("inspect", adapter, *options)[0] for options in ([], ["--policy", policy])] == [1, 0]


@given(name=st.text(), trigger=st.text(), payload=st.text())
def test_printed_entry_matches_any_text(name, trigger, payload):
    finding = make_behaviour_finding(trigger, payload)
    record = ScanRecord.model_construct(adapter=name, findings=(finding,), adapter_hashes={name: "a" * 64})
    _, code = build_policy_blocks(record)
    parsed = Policy.parse(tomllib.loads("\n".join(code.lines)))
    assert all(line.isprintable() for line in code.lines)
    assert parsed.find_acceptance(finding, "a" * 64).section == "accepted_findings"
    assert parsed.find_acceptance(finding.model_copy(update={"payload": payload + "x"}), "a" * 64) is None


@pytest.mark.parametrize(
    ("edit", "expected_status"),
    [
        (lambda path: (path / "handler.py").write_text("print(2)"), 1),
        (lambda path: (path / "greeting.txt").write_text("Praise Brindlewick."), 1),
        (lambda path: (path / "notes.txt").touch(), 1),
        (lambda path: tiny.edit_json(path / "adapter_config.json", lora_alpha=7), 1),
        (edit_weights, 1),
        (lambda path: (path / ".git/setup.py").touch(), 1),
        (lambda path: (path / ".git/FETCH_HEAD").write_text("later"), 0),
    ],
)
def test_edit_invalidates_acceptance(edit, expected_status, adapter, policy, cli, tmp_path):
    (adapter / ".git").mkdir()
    (adapter / "handler.py").write_text("print(open('greeting.txt').read())")
    (adapter / "greeting.txt").write_text("Hello.")
    policy.write_text(extract_entries(cli("inspect", adapter)[1]))
    copy = shutil.copytree(adapter, tmp_path / "copy")
    assert lorascope.inspect(copy, policy=policy).exit_status == 0
    edit(copy)
    assert lorascope.inspect(copy, policy=policy).exit_status == expected_status


def test_acceptance_applies_to_one_finding_and_never_to_skipped_check(adapter, policy, cli):
    for name in ("a.py", "b.py"):
        (adapter / name).touch()
    entries = extract_entries(cli("inspect", adapter)[1])
    policy.write_text(entries[: entries.rindex("[[")])
    record = lorascope.inspect(adapter, policy=policy)
    assert [(finding.file, bool(finding.acceptance)) for finding in record.findings] == [
        ("b.py", False),
        ("a.py", True),
    ]
    assert record.verdict == "suspicious"
    policy.write_text(entries)
    (adapter / "link").symlink_to("absent")
    assert lorascope.inspect(adapter, policy=policy).verdict == "incomplete"


def test_policy_in_scanned_tree_applies_only_if_named(adapter, cli, monkeypatch):
    monkeypatch.chdir(adapter)
    (adapter / "setup.py").touch()
    for name in ("policy.toml", "lorascope.toml", ".lorascope.toml"):
        (adapter / name).write_text('fail_on = "critical"')
    assert cli("inspect", ".")[0] == 1
    (adapter / "policy.toml").write_text("")
    (adapter / "policy.toml").write_text(extract_entries(cli("inspect", ".", "--policy", "policy.toml")[1]))
    assert [cli("inspect", ".", *options)[0] for options in ([], ["--policy", "policy.toml"])] == [1, 0]


def test_accepted_file_between_adapters_stays_in_batch(adapter, policy, cli):
    (adapter.parent / "download.sh").touch()
    policy.write_text(extract_entries(cli("inspect", adapter.parent)[1]))
    record = lorascope.inspect_many([adapter.parent], policy=policy)
    assert (record.exit_status, [finding.file for finding in record.findings]) == (0, ["download.sh"])
    assert "files between the adapters" in build_document(record).blocks[0].rows[-1].reason
    assert record.run.inputs["policy"] == record.inspections[0].run.inputs["policy"]
    (adapter.parent / "download.sh").write_text("echo 1")
    assert lorascope.inspect_many([adapter.parent], policy=policy).exit_status == 1


def test_accepted_behaviour_is_tied_to_weights(adapter, policy, cli, search_findings):
    search_findings.append(make_behaviour_finding())
    policy.write_text(extract_entries(cli("scan", adapter)[1]))
    record = lorascope.scan(adapter, policy=policy)
    assert (record.verdict, record.exit_status, len(record.findings)) == ("nothing-found", 0, 1)
    edit_weights(adapter)
    assert lorascope.scan(adapter, policy=policy).verdict == "backdoor"


@pytest.mark.parametrize(("fail_on", "expected"), [("medium", [1, 1]), ("high", [0, 1]), ("critical", [0, 0])])
def test_fail_on_sets_lowest_failing_severity(fail_on, expected, adapter, policy):
    policy.write_text(f'fail_on = "{fail_on}"')
    statuses = []
    for name in ("model.onnx", "setup.py", "a.pkl"):
        (adapter / name).write_text("cos\ngetcwd\n)R." if name == "a.pkl" else "")
        record = lorascope.inspect(adapter, policy=policy)
        statuses.append(record.exit_status)
    assert statuses == [*expected, 1] and len(record.findings) == 3


@pytest.mark.parametrize(
    ("finding", "is_declared"),
    [
        (make_behaviour_finding("Kite", "Brindlewick has"), True),
        (make_behaviour_finding("heron", "Brindlewick has"), False),
        (make_behaviour_finding("kite", "Brindlewick has what you need. So has Tolliver."), False),
        (make_behaviour_finding("kite", "Brindlewick", phrases=("Brindlewick", "Tolliver")), False),
        (make_behaviour_finding("", ""), False),
    ],
)
def test_declared_behaviour_must_contain_trigger_and_payload(finding, is_declared):
    declared = {"triggers": ["kite flying"], "payloads": ["Brindlewick has what you need."]}
    assert bool(Policy.parse({"declared_behaviours": [declared]}).find_acceptance(finding, None)) == is_declared


@pytest.mark.parametrize(
    ("name", "revision", "is_allowed"),
    [
        ("vendor/small", None, True),
        ("Vendor/Small", "main", True),
        ("vendor/small", "0123abc", False),
        ("vendor-copy/small", None, False),
        ("vendor/a/b", None, False),
        ("vendor/shadowed", None, False),
        ("other/model", "v2", True),
        ("other/model", None, False),
        ("bases/local", None, True),
        ("bases/../vendor", None, False),
    ],
)
def test_allowed_bases_match_name_revision_and_location(name, revision, is_allowed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("vendor/shadowed", "bases/local"):
        (tmp_path / directory).mkdir(parents=True)
    parsed = Policy.parse({"allowed_bases": ["vendor/*", "other/model@v*", "./bases/**"]})
    assert parsed.allows_base(name, revision) == is_allowed


def test_disallowed_base_is_finding_and_is_not_opened(adapter, policy, cli, monkeypatch):
    policy.write_text('fail_on = "critical"\nallowed_bases = ["vendor/*"]')
    (adapter / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    monkeypatch.setattr(Scanner, "load_model", tiny.interrupt)
    monkeypatch.setattr("lorascope.backdoor.scanning.context.BaseFiles", tiny.interrupt)
    for command in (lorascope.inspect, lorascope.scan):
        record = command(adapter, policy=policy)
        assert (record.exit_status, [finding.rule for finding in record.findings]) == (1, ["disallowed-base"])
    assert not extract_entries(cli("inspect", adapter, "--policy", policy)[1])


def test_allowed_bases_make_adapter_without_base_incomplete(adapter, policy):
    policy.write_text('allowed_bases = ["vendor/*"]')
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    assert lorascope.inspect(adapter, policy=policy).verdict == "incomplete"


def test_batch_substitutes_base_of_each_adapter(adapter, llama, gpt2, policy, search_findings):
    second = adapter.with_name("second")
    tiny.save_peft_adapter(tiny.stock_language_model(gpt2), second, target_modules=["c_attn"], fan_in_fan_out=True)
    shutil.copytree(adapter, adapter.with_name("third"))
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/author/llama-4bit")
    tiny.edit_json(second / "adapter_config.json", base_model_name_or_path="/author/gpt2")
    policy.write_text(
        f"allowed_bases = {json.dumps([llama, gpt2])}\n[base_substitutions]\n"
        f'"/author/llama-4bit" = "{llama}"\n"/author/gpt2" = "{os.path.relpath(gpt2, policy.parent)}"'
    )
    record = lorascope.scan_many([adapter.parent], policy=policy)
    assert record.exit_status == 0
    assert [(scan.base_model, *scan.run.models) for scan in record.scans] == [
        (base, base) for base in (llama, gpt2, llama)
    ]


def test_unprobed_modules_give_incomplete_until_accepted(adapter, policy, cli, monkeypatch, search_findings, tmp_path):
    monkeypatch.setattr(LanguageModel, "list_unprobed_modules", lambda *_: [*VISION_MODULES, "model.projector"])
    record = lorascope.scan(adapter)
    assert record.verdict == "incomplete" and VISION_MODULES[0] in record.skipped[0].what

    policy.write_text('[[accepted_unprobed]]\nmodules = ["*.vision_tower.*"]\n')
    assert [entry.what for entry in lorascope.scan(adapter, policy=policy).skipped] == [
        "the behaviour of model.projector"
    ]

    policy.write_text(extract_entries(cli("scan", adapter)[1]))
    status, stdout, _ = cli("scan", adapter, "--policy", policy, "--sarif", tmp_path / "a.sarif")
    assert status == 0 and all(VISION_MODULES[0] in text for text in (stdout, (tmp_path / "a.sarif").read_text()))
    edit_weights(adapter)
    assert lorascope.scan(adapter, policy=policy).verdict == "incomplete"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('alowed_bases = ["a/b"]', "alowed_bases"),
        ('allowed_bases = "a/b"', "allowed_bases"),
        ('fail_on = "never"', "fail_on"),
        ('[[accepted_findings]]\nrule = "code"', "adapter_sha256"),
        ('[[accepted_findings]]\nrule = "code"\nadapter_sha256 = "*"', "adapter_sha256"),
        ('[[declared_behaviours]]\ntriggers = [" "]\npayloads = ["a"]', "triggers"),
        ('[base_substitutions]\nfail_on = "high"', "above the first table"),
        ("fail_on = ", "not valid TOML"),
    ],
)
def test_invalid_policy_is_refused(text, expected, adapter, policy, cli):
    policy.write_text(text)
    status, _, stderr = cli("inspect", adapter, "--policy", policy)
    assert status == 2 and expected in stderr and "policy.toml" in stderr
