"""Files that lorascope 0.3 wrote with tiny models, kept in tests/stored, still open."""

import json
import shutil
from pathlib import Path

import pytest

import lorascope
from lorascope.backdoor.planting.corpus import read_corpus
from lorascope.report.views import VIEWS

STORED = Path(__file__).parent / "stored"
STORED_COMMANDS = sorted(VIEWS.keys() - {"inspect-many"})


@pytest.mark.parametrize("command", STORED_COMMANDS)
def test_stored_record_keeps_every_field(command):
    path = STORED / f"{command}-v1.json"
    expected = json.loads(path.read_text()) | ({"verdict": "suspicious"} if command == "inspect" else {})
    assert lorascope.read_record(path).model_dump(mode="json", exclude_unset=True) == expected


@pytest.mark.parametrize("suffix", ["html", "md"])
@pytest.mark.parametrize("command", STORED_COMMANDS)
def test_stored_record_renders(command, suffix, tmp_path):
    record = lorascope.render(STORED / f"{command}-v1.json", tmp_path / f"report.{suffix}")
    assert record.run.started in (tmp_path / f"report.{suffix}").read_text()


@pytest.mark.parametrize(("command", "expected_rule"), [("inspect", "code"), ("scan", "backdoor")])
def test_stored_record_renders_as_sarif(command, expected_rule, tmp_path):
    lorascope.render(STORED / f"{command}-v1.json", tmp_path / "report.sarif")
    (run,) = json.loads((tmp_path / "report.sarif").read_text())["runs"]
    assert {result["ruleId"] for result in run["results"]} == {expected_rule}


@pytest.mark.parametrize("content", ["[]", "1", "{}", '{"command": []}', '{"command": "other"}', '{"command": "scan"}'])
def test_read_record_refuses_other_json(content, tmp_path):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(lorascope.LorascopeError, match="not a lorascope run record"):
        lorascope.read_record(tmp_path)


def test_stored_corpus_keeps_every_field():
    expected = json.loads((STORED / "corpus.json").read_text())
    corpus = read_corpus(STORED, lorascope.Backdoor.parse(expected["spec"]))
    assert corpus.model_dump(mode="json", exclude_unset=True) == expected


def test_stored_study_directory_runs_again(llama, data, tmp_path):
    text = (STORED / "study-v1.toml").read_text().replace("'llama'", f"'{llama}'").replace("task.jsonl", "rows.jsonl")
    (file := tmp_path / "study.used.toml").write_text(text)
    shutil.copy(STORED / "study-v1.json", tmp_path / "run.json")
    expected = lorascope.read_record(tmp_path).tables[0].columns
    assert lorascope.run_study(file, tmp_path, data=data).tables[0].columns == expected
