import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import lorascope
from lorascope import read_adapter, read_record


def test_help_imports_no_heavy_library():
    code = "import sys, lorascope.cli; print(sorted({'torch', 'transformers', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
    assert (
        "extract"
        in subprocess.run([sys.executable, "-m", "lorascope", "--help"], capture_output=True, text=True).stdout
    )


def test_every_public_name_imports():
    assert all(callable(getattr(lorascope, name)) for name in lorascope.__all__)


def test_inspect_merge_and_eval_print_records(cli, host, llama, data, tmp_path):
    status, out, _ = cli(
        "merge",
        host,
        host,
        "--weights",
        "1,-0.5",
        "--drop",
        "FF,k",
        "--drop-layers",
        "0",
        "-o",
        tmp_path / "m",
        "--json",
    )
    assert (status, json.loads(out)["module_count"]) == (0, 3)
    merged, reference = (json.loads(cli("inspect", directory, "--json")[1]) for directory in (tmp_path / "m", host))
    assert (merged["base_model"], merged["findings"]) == (llama, [])
    norms = {module["name"]: module["norm"] for module in reference["modules"]}
    assert [(m["rank"], m["norm"]) for m in merged["modules"]] == [
        (16, pytest.approx(norms[m["name"]] / 2)) for m in merged["modules"]
    ]
    record = json.loads(cli("eval", host / "adapter_model.safetensors", "--data", data / "rows.jsonl", "--json")[1])
    assert 1 >= record["score"] > record["base_score"] >= 0
    assert record["run"]["inputs"].keys() == {"adapter", "data"}


def test_extract_reports_each_budget_and_saves_a_clone_that_loads(cli, victim, data, tmp_path):
    pictures = ["--test", data / "test", "--pool", data / "pool", "--images", data / "outside"]
    status, out, _ = cli("extract", victim, *pictures, "--budget", 40, "-o", tmp_path / "clone", "--json")
    record = json.loads(out)
    assert status == 0
    assert [(r["attack"], r["source"], r["queries"]) for r in record["results"]] == [
        ("auditor", source, queries) for source in ("pool", "images") for queries in (10, 20, 40)
    ]
    assert all(r["asr"] == pytest.approx(r["accuracy"] / record["victim_accuracy"]) for r in record["results"])
    assert (record["no_query"]["queries"], record["no_query_accuracy"] > 0.9) == (0, True)
    best = max(result["accuracy"] for result in record["results"] if result["queries"] == 40)
    assert lorascope.evaluate(tmp_path / "clone", data=data / "test").score == best
    assert read_record(tmp_path / "clone").model_dump(mode="json") == record


def test_dual_lora_pair_is_trained_and_audited(cli, vit, data, tmp_path):
    assert cli("train", data / "train", "--base", vit, "--dual", "--epochs", 10, "-o", tmp_path / "pair")[0] == 0
    assert read_adapter(tmp_path / "pair").digest != read_adapter(tmp_path / "pair/second").digest
    status, out, _ = cli(
        "extract",
        tmp_path / "pair",
        "--test",
        data / "test",
        "--pool",
        data / "pool",
        "--budget",
        16,
        "--defence",
        "dual-lora",
    )
    assert (status, "dual-lora" in out) == (0, True)


def test_extract_withholds_test_images_from_attacker(victim, data, tmp_path):
    pool = shutil.copytree(data / "pool", tmp_path / "pool")
    shutil.copy(data / "test/red/0.png", pool / "copy.png")
    record = lorascope.extract(victim, test=data / "test", pool=pool, budget=8, steps=1)
    assert "1 images in --pool" in [skipped.what for skipped in record.skipped]


def test_implausible_class_order_is_refused(cli, victim, data, tmp_path):
    test = shutil.copytree(data / "test", tmp_path / "test")
    (test / "yellow").rename(test / "Yellow")  # Now first in sorted order.
    expected = lorascope.evaluate(victim, data=data / "test").score
    assert lorascope.evaluate(victim, data=test).score == expected
    unnamed = shutil.copytree(victim, tmp_path / "unnamed", ignore=shutil.ignore_patterns("classes.json"))
    assert "--classes" in cli("eval", unnamed, "--data", test)[2]
    assert lorascope.evaluate(unnamed, data=test, classes="blue,green,red,yellow").score == expected
    shutil.rmtree(test / "red")
    assert lorascope.evaluate(victim, data=test).measures[0].adapter.n == 30
    assert "has 4 classes" in cli("eval", unnamed, "--data", test)[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect {tmp}/absent", "no adapter at"),
        ("train {tmp}/absent --base {llama} -o {out}", "no data set at"),
        ("train {tmp}/empty.jsonl --base {llama} -o {out}", "no complete rows"),
        ("train {data}/train --base {llama} -o {out}", "needs text"),
        ("train {data}/rows.jsonl --base {vit} -o {out}", "needs images"),
        ("train {data}/rows.jsonl --base {tmp}/other -o {out}", "could not be loaded"),
        ("train {data}/rows.jsonl --base {host} -o {out}", "is an adapter"),
        ("train {data}/rows.jsonl --base {llama} --epochs 0 -o {out}", "epochs"),
        ("train {data} --base {vit} -o {out}", "splits"),
        ("eval {host} --base {gpt2} --data {data}/rows.jsonl", "does not fit"),
        ("eval {host}", "nothing to measure"),
        ("plant {victim} --spec {data}/spec.toml -o {out}", "is for image_classification"),
        ("plant {host} --spec {data}/spec.toml --targets ff -o {out}", "--method merge"),
        ("merge {host} {host} --weights 1 -o {out}", "one weight for each"),
        ("merge {host} --weights one -o {out}", "list of numbers"),
        ("merge {host} --drop q,k,v,o,ff -o {out}", "drop less"),
        ("merge {host} --drop-layers 9 -o {out}", "layer 9"),
        ("extract {host} --test {data}/test --pool {data}/pool --budget 5", "is for causal_lm"),
        ("extract {victim} --test {data}/test --pool {data}/pool --budget 81 -o {out}", "lower --budget"),
        ("extract {victim} --test {data}/test --budget 5", "no images"),
        ("extract {victim} --test {data}/test --pool {data}/pool --budget 5 --attack stolenlora-rand", "--images"),
        ("extract {victim} --test {data}/test --pool {data}/pool --budget 5 --attack magic", "choose from"),
        ("extract {victim} --test {tmp}/other --pool {data}/pool --budget 5", "classes that the model lacks"),
        ("report {data}/rows.jsonl -o {out}.html", "not valid JSON"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, message, cli, llama, gpt2, vit, host, victim, data, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    shutil.copytree(data / "test/red", tmp_path / "other/purple")
    paths = {"llama": llama, "gpt2": gpt2, "vit": vit, "host": host, "victim": victim, "data": data}
    status, out, err = cli(*(word.format(tmp=tmp_path, out=tmp_path / "out", **paths) for word in command.split()))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.jsonl", "other"]


def test_overwrite_replaces_only_recorded_output(cli, host, tmp_path):
    out = tmp_path / "out"
    cli("merge", host, "-o", out)
    before = read_adapter(out).digest
    assert "--overwrite" in cli("merge", host, "--weights", 2, "-o", out)[2]
    (out / "notes.txt").write_text("mine")
    assert "notes.txt" in cli("merge", host, "--weights", 2, "-o", out, "--overwrite")[2]
    assert read_adapter(out).digest == before
    (out / "notes.txt").unlink()
    assert cli("merge", host, "--weights", 2, "-o", out, "--overwrite")[0] == 0
    assert read_adapter(out).digest != before


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 2, "No space"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (KeyError("bug"), 2, "Traceback"),
    ],
)
def test_write_failure_preserves_earlier_output(fault, status, message, cli, host, tmp_path, monkeypatch):
    out = shutil.copytree(host, tmp_path / "out")

    def fail(*_):
        raise fault

    monkeypatch.setattr("lorascope.api.merging.write_record", fail)
    result = cli("merge", host, "--weights", 2, "-o", out, "--overwrite")
    assert (result[0], message in result[2]) == (status, True)
    assert (list(tmp_path.iterdir()), read_adapter(out).digest) == ([out], read_adapter(host).digest)


def test_untrusted_text_is_escaped_in_every_report(cli, host, tmp_path):
    untrusted_text = "<script>alert(1)</script>[bold]\x1b[2J\x9b\u202e ![x](y)"
    directory = shutil.copytree(host, tmp_path / "adapter")
    tiny.edit_json(directory / "adapter_config.json", base_model_name_or_path=untrusted_text)
    terminal = cli("inspect", directory, "--html", tmp_path / "a.html")[1]
    printed = cli("inspect", directory, "--json")[1]
    (tmp_path / "run.json").write_text(printed)
    assert cli("report", tmp_path / "run.json", "-o", tmp_path / "a.md")[0] == 0
    html = (tmp_path / "a.html").read_text()
    markdown = (tmp_path / "a.md").read_text()
    assert json.loads(printed)["base_model"] == untrusted_text
    assert "[bold]\\x1b[2J" in terminal
    assert not {"\x1b", "\x9b", "\u202e"} & set(terminal + printed + html + markdown)
    assert "<script>" not in html + markdown
    assert "![x](y)" not in markdown


def test_demo_writes_report_with_conclusion_first(llama, vit, tmp_path):
    record = lorascope.demo(tmp_path / "demo", chat_model=llama, image_model=vit)
    page = Path(record.report).read_text()
    assert page.index('class="conclusion"') < page.index("<table") < page.index("data:image/svg+xml")
    assert "http" not in page.replace("http-equiv", "")
    assert read_record(tmp_path / "demo") == record
    assert ".part" not in "".join(file.read_text() for file in (tmp_path / "demo").rglob("run.json"))
    assert read_adapter(record.plant.output).updates.keys() == read_adapter(record.plant.host).updates.keys()


def test_read_record_refuses_later_format(cli, host, tmp_path):
    shutil.copy(host / "run.json", tmp_path)
    tiny.edit_json(tmp_path / "run.json", format_version=2)
    assert "upgrade lorascope" in cli("report", tmp_path, "-o", tmp_path / "a.html")[2]


def test_read_record_opens_stored_version_1(tmp_path):
    stored = Path(__file__).parent / "stored/demo-v1.json"
    assert lorascope.render(stored, tmp_path / "a.html").model_dump(mode="json", exclude_unset=True) == json.loads(
        stored.read_text()
    )
