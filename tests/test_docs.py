"""Runs the manual's `sh` and `python` blocks, with tiny models in place of the ones it names."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from lorascope import run_study
from lorascope.extraction import ATTACKS

ROOT = Path(__file__).parents[1]


@pytest.fixture
def blocks(llama, vit, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "images")
    Path("images/outside").rename("images/spare")
    for name in ("train.jsonl", "test.jsonl"):
        shutil.copy(data / "rows.jsonl", name)

    def read(page):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", llama).replace(
            "google/vit-base-patch16-224-in21k", vit
        )
        return re.findall(r"```(sh|python|toml)\n(.*?)```", text, re.DOTALL)

    return read


def get_expected_status(command):
    """The guides scan a backdoored adapter, and plant with an untrained text generator, whose backdoor fails."""
    return int(command.startswith(("lorascope scan downloaded", "lorascope plant")))


GUIDES = {
    "vetting.md": "cleaned",
    "cleaning.md": "distilled",
    "extraction.md": "clone/report.html",
    "attacks.md": "compared/report.html",
    "backdoors.md": "weakened",
}


@pytest.mark.parametrize(("page", "expected_path"), GUIDES.items())
def test_guide_examples_run(page, expected_path, blocks, cli, llama, specimens, monkeypatch):
    shutil.copytree(specimens / "backdoored", "downloaded")
    shutil.copy(specimens / "task.jsonl", "task.jsonl")
    monkeypatch.setattr("lorascope.api.planting.DEFAULT_TEXT_GENERATOR", llama)
    monkeypatch.setitem(ATTACKS, "rotated", None)  # So that the example's entry is removed afterwards.
    for language, text in blocks(page):
        if language == "toml":
            Path("study.toml" if "[setup]" in text else "spec.toml").write_text(text)
        elif language == "python":
            exec(text, {"__name__": "example"})
        else:
            for line in text.splitlines():
                command, _, saved = line.partition(" > ")
                status, out, errors = cli(*shlex.split(command)[1:])
                assert status == get_expected_status(command), errors
                if saved:
                    Path(saved).write_text(out)
    assert Path(expected_path).exists()


def test_example_study_runs(blocks):
    ((_, text),) = blocks("studies.md")
    Path("study.toml").write_text(text)
    assert len(run_study("study.toml", "out").tables[0].rows) == 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_links_and_named_source_files_exist(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", text)
    assert [name for name in named if not any((root / name).exists() for root in (ROOT, ROOT / "src/lorascope"))] == []
