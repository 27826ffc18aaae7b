"""A batch report opens with a block, review or allow decision for each adapter."""

import io
import re
import shutil

import pytest
import tiny
from rich.console import Console

import lorascope
from lorascope.records import Finding
from lorascope.registries import DETECTORS
from lorascope.report import build_document, print_document
from lorascope.report.decisions import RULE_SUMMARIES

EXPECTED = {
    "backdoored": "block",
    "pickle<b>": "block",
    "second-weights": "review",
    "unreadable": "review",
    "absent": "review",
    "clean": "allow",
}


@pytest.fixture(scope="module")
def record(llama, tmp_path_factory):
    def detect_backdoors(_, context):
        if context.name.endswith("backdoored"):
            yield Finding(rule="backdoor", message="Found.", advice="Read.", trigger="{kite}", payload="Brindlewick")

    root = tmp_path_factory.mktemp("batch")
    tiny.save_peft_adapter(tiny.stock_language_model(llama), root / "clean", target_modules=["q_proj"])
    for name in EXPECTED.keys() - {"clean", "absent"}:
        shutil.copytree(root / "clean", root / name)
    (root / "pickle<b>/a.pkl").write_text("cos\ngetcwd\n)R.")
    (root / "second-weights/model.onnx").touch()
    (root / "unreadable/link").symlink_to("absent")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(DETECTORS["trigger-search"], "detect_backdoors", detect_backdoors)
        return lorascope.scan_many(sorted(EXPECTED))


def test_report_opens_with_decisions_and_blocked_adapters_first(record):
    document = build_document(record)
    rows = document.blocks[0].rows
    assert document.conclusion == "Block 2, review 3 and allow 1."
    assert [(row.adapter, row.decision) for row in rows] == list(EXPECTED.items())
    assert "'{kite}' in a request makes it answer 'Brindlewick'" in rows[0].reason


def test_decisions_are_coloured_in_terminal_and_html(record, tmp_path):
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", no_color=False, width=80)
    print_document(build_document(record), console)
    backgrounds = re.findall(r"(4\d)m (BLOCK|REVIEW|ALLOW) ", console.file.getvalue())
    assert set(backgrounds) == {("41", "BLOCK"), ("43", "REVIEW"), ("42", "ALLOW")}
    lorascope.render(record, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert re.findall(r'class="decision (\w+)"', page) == list(EXPECTED.values())
    assert "pickle&lt;b&gt;" in page and "pickle<b>" not in page


@pytest.mark.parametrize("suffix", ["html", "md", "sarif"])
def test_report_gives_cause_and_never_calls_adapter_safe(suffix, record, tmp_path):
    lorascope.render(record, tmp_path / f"a.{suffix}")
    text = (tmp_path / f"a.{suffix}").read_text()
    assert "There is no adapter at absent" in text and "broken link" in text
    assert not re.search(r"\bsafe\b", text, re.IGNORECASE)


def test_each_built_in_rule_has_plain_summary():
    assert {rule for detector in DETECTORS.values() for rule in detector.rules} <= RULE_SUMMARIES.keys()
