"""Progress bars appear on a terminal under `show_progress`, and nowhere else."""

import io
import re
import sys
import time

import pytest

import lorascope
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.runtime import progress_bars
from lorascope.runtime.progress import log, show_progress, track_progress

SHOW_CURSOR = "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def draw_bars_at_once(monkeypatch):
    monkeypatch.setattr(progress_bars, "MIN_VISIBLE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")


def run_nested_loops(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    with show_progress():
        for _ in track_progress(range(2), "Outer [bold]"):
            log.info("Message")
            assert list(track_progress("abc", "Inner")) == ["a", "b", "c"]
            time.sleep(0.01)
    return stream.getvalue()


def test_terminal_shows_nested_bars_with_estimate_after_first_item(monkeypatch):
    output = run_nested_loops(Terminal(), monkeypatch)
    assert re.search(r"Outer \[bold\].*1/2 \d:\d\d:\d\d left\nInner", output)
    assert output.count("Message\n") == 2


def test_pipe_gets_only_the_log(monkeypatch):
    assert run_nested_loops(io.StringIO(), monkeypatch) == "Message\nMessage\n"


def test_short_loop_has_no_bar(monkeypatch):
    monkeypatch.setattr(progress_bars, "MIN_VISIBLE_SECONDS", 3600)
    assert "left" not in run_nested_loops(Terminal(), monkeypatch)


def test_exception_restores_cursor(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(ValueError), show_progress():
        next(iterator := track_progress(range(2), "Outer"))
        raise ValueError
    assert SHOW_CURSOR in terminal.getvalue()
    iterator.close()


def test_rows_beyond_one_chunk_have_a_bar_for_the_whole_job(llama, monkeypatch):
    monkeypatch.setattr("lorascope.models.prompting.MAX_ROWS_IN_MEMORY", 2)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with show_progress():
        LanguageModel(llama).generate(["Hello"] * 5, max_new_tokens=2)
    assert re.search(r"Processing chunks of rows.*0/3", terminal.getvalue())


def test_batch_of_adapters_has_bar_only_on_command_line(host, cli, monkeypatch):
    adapters = [host, host / "adapter_model.safetensors"]
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    lorascope.inspect_many(adapters)
    assert terminal.getvalue() == ""
    cli("inspect", *adapters)
    assert "Inspecting adapters" in terminal.getvalue()
