"""The gate's contract: exit status 0 means that every check ran on every file and found nothing."""

import json
import os
import shutil

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lorascope
from lorascope.registries import DETECTORS

WEIGHTS_NAME = "adapter_model.safetensors"
CONFIG_NAME = "adapter_config.json"
FAILURES = [lorascope.LorascopeError("failed; retry"), OSError("disk"), MemoryError(), KeyError("x"), RecursionError()]
LANGUAGE_DETECTORS = [name for name, detector in DETECTORS.items() if detector.supports_task("causal_lm")]
TRIGGER_SEARCH = DETECTORS["trigger-search"].detect_backdoors


@pytest.fixture
def adapter(host, tmp_path):
    return shutil.copytree(host, tmp_path / "adapter")


@pytest.fixture(scope="module")
def empty_search():
    """Replaces the trigger search, which takes seconds, with one that finds nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DETECTORS["trigger-search"], "detect_backdoors", lambda _, context: context.model and [])
        yield


def raise_error(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("name", LANGUAGE_DETECTORS)
@given(error=st.sampled_from(FAILURES), others=st.sets(st.sampled_from(list(DETECTORS)), max_size=2))
@settings(max_examples=4)
def test_failing_detector_never_gives_exit_status_0(name, error, others, host, empty_search):
    with pytest.MonkeyPatch.context() as patch:
        for failing in (name, *others):
            patch.setattr(DETECTORS[failing], "detect_backdoors", raise_error(error))
        record = lorascope.scan(host)
    assert (record.verdict, record.exit_status) == ("incomplete", 2)
    assert name in " ".join(entry.what for entry in record.skipped)
    assert set(record.searched.file_checks) == set(DETECTORS) - {name, *others, "trigger-search", "label-triggers"}


@pytest.mark.parametrize(
    "target",
    [
        "lorascope.adapters.file_tree.walk_directory",
        "lorascope.adapters.file_tree.detect_file_type",
        "lorascope.adapters.formats.tensor_files.safe_open",
        "lorascope.backdoor.scanning.detectors.pickles.scan_pickle_bytes",
        "lorascope.adapters.base_files.BaseFiles.require_file",
        "lorascope.backdoor.scanning.scanner.Scanner.load_model",
    ],
)
@given(error=st.sampled_from(FAILURES))
@settings(max_examples=5)
def test_failing_dependency_never_gives_exit_status_0(target, error, host, tmp_path_factory, empty_search):
    adapter = shutil.copytree(host, tmp_path_factory.mktemp("gate") / "adapter")
    torch.save({"step": 1}, adapter / "scheduler.pt")
    (adapter / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, raise_error(error))
        assert lorascope.scan(adapter).exit_status == 2
        assert lorascope.scan_many([adapter]).exit_status == 2


@pytest.mark.parametrize("name", LANGUAGE_DETECTORS)
def test_detector_reports_its_own_finding_and_passes_clean_adapter(name, specimens, llama, tmp_path, monkeypatch):
    # empty_search lasts until the end of the module.
    monkeypatch.setattr(DETECTORS["trigger-search"], "detect_backdoors", TRIGGER_SEARCH)
    flagged = shutil.copytree(specimens / "backdoored", tmp_path / "flagged")
    files = {
        "setup.py": "",
        "a.pkl": "cos\ngetcwd\n)R.",
        "a.jinja": "x",
        "special_tokens_map.json": '{"eos_token": "x"}',
    }
    for file_name, text in (files | {"config.json": "{}", "system": "x", "a.onnx": ""}).items():
        (flagged / file_name).write_text(text)
    norm = {"base_model.model.model.norm.weight": load_file(f"{llama}/model.safetensors")["model.norm.weight"]}
    save_file(load_file(specimens / "backdoored" / WEIGHTS_NAME) | norm, flagged / WEIGHTS_NAME)
    findings = lorascope.scan(flagged, effort="quick", detectors=[name]).findings
    assert {finding.detector for finding in findings} == {name} == {DETECTORS[name].name}
    assert all(finding.rule in DETECTORS[name].rules and finding.advice for finding in findings)
    clean = lorascope.scan(specimens / "signing", effort="quick", detectors=[name])
    assert (clean.findings, clean.verdict) == ((), "incomplete")


def test_scan_accepts_adapter_value(host, empty_search):
    adapter = lorascope.read_adapter(host)
    record = lorascope.scan(adapter + adapter)
    assert (record.verdict, record.run.inputs["adapter"]) == ("nothing-found", (adapter + adapter).digest)


def test_error_names_parameter_in_python_and_flag_on_command_line(adapter, cli):
    tiny.edit_json(adapter / CONFIG_NAME, base_model_name_or_path=None)
    assert "with `base`" in lorascope.scan(adapter).skipped[0].why
    assert "with --base" in json.loads(cli("scan", adapter, "--json")[1])["skipped"][0]["why"]


def test_scan_passes_when_every_check_runs(adapter, empty_search):
    torch.save({"step": 1}, adapter / "scheduler.pt")
    (adapter / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    record = lorascope.scan(adapter)
    assert (record.verdict, record.skipped, record.exit_status) == ("nothing-found", (), 0)


@pytest.mark.parametrize("command", ["inspect", "scan"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / WEIGHTS_NAME).write_bytes(b"truncated"),
        lambda path: (path / WEIGHTS_NAME).unlink(),
        lambda path: (path / CONFIG_NAME).write_text("{"),
        lambda path: tiny.edit_json(path / CONFIG_NAME, peft_type="IA3"),
        lambda path: (path / "config.json").write_text("{"),
        lambda path: (path / "link").symlink_to("absent"),
        lambda path: os.mkfifo(path / "pipe"),
        lambda path: (path / "training_args.bin").write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda path: (path / "extra.7z").write_bytes(b"7z\xbc\xaf\x27\x1c"),
        lambda path: (path / "extra.pkl").write_bytes(b"\x80\x04I0x1\ncos\ngetcwd\n)R."),
    ],
)
def test_unexaminable_file_gives_incomplete_and_every_report(command, damage, adapter, cli, tmp_path, empty_search):
    damage(adapter)
    reports = ["--json", "--sarif", tmp_path / "a.sarif", "--html", tmp_path / "a.html"]
    status, stdout, stderr = cli(command, adapter, *reports)
    assert (status, json.loads(stdout)["verdict"]) == (2, "incomplete")
    assert "Incomplete" in stderr and "Incomplete" in (tmp_path / "a.html").read_text()
    assert not json.loads((tmp_path / "a.sarif").read_text())["runs"][0]["invocations"][0]["executionSuccessful"]
    (adapter / "setup.py").touch()
    status, stdout, _ = cli(command, adapter, "--json")
    assert (status, [finding["file"] for finding in json.loads(stdout)["findings"]]) == (1, ["setup.py"])


def test_scan_reports_files_when_base_cannot_load(adapter, tmp_path):
    (adapter / "modeling.py").touch()
    record = lorascope.scan(adapter, base=str(tmp_path / "absent"))
    assert ([finding.rule for finding in record.findings], record.is_probed) == (["code"], False)


@pytest.mark.parametrize("is_linked", [False, True])
def test_base_inside_adapter_is_no_reference(is_linked, adapter, llama, tmp_path, empty_search):
    tiny.build_tokenizer().save_pretrained(adapter / "base")
    base = adapter / "base"
    if is_linked:
        (base := tmp_path / "link").symlink_to(adapter / "base")
    tiny.edit_json(adapter / CONFIG_NAME, base_model_name_or_path=str(base))
    assert "no reference" in lorascope.inspect(adapter).skipped[0].why
    assert lorascope.scan(adapter, base=llama).exit_status == 0


def test_inspect_searches_directory_of_adapters(host, cli, tmp_path):
    for name in ("a", "team/b"):
        shutil.copytree(host, tmp_path / "all" / name)
    status, stdout, _ = cli("inspect", tmp_path / "all", "--json")
    names = [entry["adapter"] for entry in json.loads(stdout)["inspections"]]
    assert (status, names) == (0, [f"{tmp_path}/all/a", f"{tmp_path}/all/team/b"])
    (tmp_path / "all/team/install.sh").touch()
    assert [finding.file for finding in lorascope.inspect_many([tmp_path / "all"]).findings] == ["team/install.sh"]


@pytest.mark.parametrize("name", ["absent", "empty"])
def test_batch_with_no_adapter_at_one_argument_is_incomplete(name, host, tmp_path):
    (tmp_path / "empty").mkdir()
    assert lorascope.inspect_many([host, tmp_path / name]).verdict == "incomplete"


def test_sarif_has_what_code_scanning_needs(adapter, cli, monkeypatch):
    monkeypatch.chdir(adapter)
    (adapter / "chat_template.jinja").write_text("Praise Brindlewick." + tiny.CHAT_TEMPLATE)
    fingerprints = []
    for _ in range(2):
        assert cli("inspect", adapter, "--sarif", "out.sarif", "--overwrite")[0] == 1
        (run,) = json.loads((adapter / "out.sarif").read_text())["runs"]
        (result,) = run["results"]
        fingerprints.append(result["partialFingerprints"])
    rule = next(rule for rule in run["tool"]["driver"]["rules"] if rule["id"] == result["ruleId"])
    assert rule["help"]["text"] and rule["fullDescription"]["text"] and rule["properties"]["security-severity"] == "8.0"
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "chat_template.jinja"
    assert "+Praise Brindlewick." in result["message"]["text"] and fingerprints[0] == fingerprints[1]


def test_report_does_not_replace_input_file(adapter, cli):
    (adapter / "README.md").write_text("Model card")
    assert cli("inspect", adapter, "--html", adapter / "README.md", "--overwrite")[0] == 2
    assert (adapter / "README.md").read_text() == "Model card"


def test_repeated_input_option_is_refused(host, cli):
    status, _, stderr = cli("scan", host, "--prompts", "a.txt", "--prompts", "b.txt")
    assert status == 2 and "--prompts takes one value" in stderr


@pytest.mark.parametrize(
    ("skipped", "verdict"), [([], "nothing-found"), ([{"what": "tokenizer", "why": "offline"}], "incomplete")]
)
def test_read_record_adds_verdict_to_stored_inspection(skipped, verdict, host, tmp_path):
    values = lorascope.inspect(host).model_dump(mode="json", exclude={"verdict", "weights_file"})
    (tmp_path / "run.json").write_text(json.dumps(values | {"skipped": skipped}))
    assert lorascope.read_record(tmp_path).verdict == verdict
