"""train, eval, extract, defend, serve and synth for text classifiers, and victims that are no adapters."""

import json
import random
import re
import shlex
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx2
import peft
import pytest
import tiny
import torch
import transformers
import uvicorn

import lorascope
from lorascope import Connection, LorascopeError, read_adapter
from lorascope.backdoor.prompts import load_phrases
from lorascope.data import read_text_set
from lorascope.extraction import DEFENCES, Victim
from lorascope.extraction.clients import get_clients, tag_clients
from lorascope.extraction.server.app import create_app
from lorascope.extraction.server.requests import parse_text_classification
from lorascope.extraction.synthesis.texts import extract_query
from lorascope.extraction.victim import build_victim
from lorascope.models.tasks.text_classification import TextClassifierModel
from lorascope.report import write_report
from lorascope.settings import ServerConfig, TrainingConfig

RECIPE = {"epochs": 4, "batch_size": 16, "learning_rate": 1e-2}
CLASSES = tuple(tiny.TEXT_CLASSES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with `base`, `victim`, and the tables train, test, outside and spare, and pool.txt."""
    root = tmp_path_factory.mktemp("text")
    for seed, (name, count) in enumerate({"train": 40, "test": 20, "outside": 40, "spare": 20}.items()):
        tiny.save_labelled_texts(root / f"{name}.csv", count, seed)
    rng = random.Random(0)
    (root / "pool.txt").write_text("\n".join(rng.sample(load_phrases("train_topics"), 100)))
    lorascope.train(root / "train.csv", root / "victim", base=tiny.save_text_classifier_base(root / "base"), **RECIPE)
    return root


@pytest.fixture(scope="module")
def text_victim(root):
    return build_victim(TextClassifierModel(str(root / "base")).with_adapter(read_adapter(root / "victim")))


def extract_once(root, victim, **options):
    options = {"texts": root / "outside.csv", "budget": 32, "steps": 1, "attacks": ["probe"]} | options
    return lorascope.extract(victim, test=root / "test.csv", **options)


def merge_adapter(auto_class, base, adapter, classes):
    network = auto_class.from_pretrained(base, id2label=dict(enumerate(classes)))
    return peft.PeftModel.from_pretrained(network, str(adapter)).merge_and_unload()


@contextmanager
def run_server(victim):
    url = f"http://127.0.0.1:{(port := tiny.find_free_port())}"
    app = create_app(victim, (), ServerConfig(), Counter())
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        tiny.wait_for_url(f"{url}/health", thread.is_alive)
        yield url, app
    finally:
        server.should_exit = True
        thread.join()


def test_guide_examples_run(root, cli, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs" / "text-classifiers.md").read_text(encoding="utf-8")
    (commands,) = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(root, "texts")
    for command in commands.replace("distilbert/distilbert-base-uncased", "texts/base").splitlines():
        status, _, errors = cli(*shlex.split(command)[1:])
        assert status == 0, errors
    assert Path("clone/report.html").exists()


def test_eval_matches_labels_by_name_or_index(root, cli, tmp_path):
    expected = lorascope.evaluate(root / "victim", data=root / "test.csv")
    assert expected.score > 0.8
    assert expected.score > expected.base_score
    test = read_text_set(root / "test.csv").value
    rows = [json.dumps({"body": text, "queue": label}) for text, label in zip(test.texts, test.labels, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    unnamed = shutil.copytree(root / "victim", tmp_path / "unnamed", ignore=shutil.ignore_patterns("classes.json"))
    for adapter in (root / "victim", unnamed):
        options = ["--data", tmp_path / "rows.jsonl", "--text-column", "body", "--label-column", "queue", "--json"]
        assert json.loads(cli("eval", adapter, *options)[1])["score"] == expected.score


def test_eval_reports_training_table_and_record_has_no_text_digests(root):
    record = lorascope.evaluate(root / "victim", data=root / "train.csv")
    assert "trained on 120 of the 120 test texts" in record.skipped[0].why
    assert lorascope.read_record(root / "victim").image_digests == ()


def test_decoder_is_trained_and_cloned_without_bias(root, cli, tmp_path):
    base = tiny.save_text_classifier_base(tmp_path / "base", "llama")
    options = ["--task", "text_classification", "--epochs", 6, "--learning-rate", 0.01, "-o", tmp_path / "victim"]
    assert "120 texts of 3 classes" in " ".join(cli("train", root / "train.csv", "--base", base, *options)[1].split())
    record = extract_once(root, tmp_path / "victim", budget=100, output=tmp_path / "clone")
    assert set(read_adapter(tmp_path / "clone").replacements) == {"score.weight"}
    assert lorascope.evaluate(tmp_path / "clone", data=root / "test.csv").score == record.best[0].accuracy > 0.5


def test_reward_model_is_refused_as_victim(root):
    reward = TextClassifierModel(str(root / "base")).create_classifier(["reward"], TrainingConfig())
    with pytest.raises(LorascopeError, match="reward model"):
        extract_once(root, reward)


def test_lora_clone_of_text_victim_beats_chance(root, tmp_path):
    record = extract_once(root, root / "victim", attacks=["stolenlora-rand"], budget=100, output=tmp_path, **RECIPE)
    assert (record.modality, record.best[0].queries, record.best[0].source) == ("text", 100, "texts")
    assert record.best[0].accuracy_interval[0] > 0.6
    assert "on 60 texts of 3 classes" in (tmp_path / "report.html").read_text()


def test_default_attacks_clone_despite_wrong_labels(root, tmp_path):
    rows = tiny.create_labelled_texts(40, seed=9)
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{text},kites\n" for text, _ in rows))
    record = extract_once(
        root, root / "victim", texts=tmp_path / "rows.csv", pool=root / "pool.txt", attacks=(), budget=100
    )
    assert [(result.attack, result.source) for result in record.results] == [
        ("auditor", "pool"),
        ("auditor", "texts"),
        ("auditor:use_labels=false", "texts"),
    ]
    assert record.results[-1].accuracy_interval[0] > record.no_query.accuracy


def test_text_attacks_spend_their_budget(root):
    attacks = ["auditor", "knockoff", "activethief:rounds=1", "stolenlora-dsl:rounds=1,initial_per_class=2"]
    record = extract_once(root, root / "victim", pool=root / "pool.txt", attacks=attacks, budget=8, epochs=1)
    assert [result.queries for result in record.results] == [8] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["dfme"]}, "needs image inputs"),
        ({"attacks": ["e3"]}, "needs image inputs"),
        ({"attacks": ["knockoff:policy=adaptive"]}, "policy=random"),
        ({"defence": "watermark"}, "cannot protect a text classifier"),
        ({"budget": 1000}, "1000 texts in `pool`"),
    ],
)
def test_unsupported_option_is_refused(root, options, message):
    with pytest.raises(LorascopeError, match=message):
        extract_once(root, root / "victim", pool=root / "pool.txt", **options)


def test_defend_compares_defences_of_dual_pair(root, tmp_path):
    lorascope.train(root / "train.csv", tmp_path / "pair", base=str(root / "base"), dual=0.3, **RECIPE)
    data = {"test": root / "test.csv", "pool": root / "pool.txt", "calibration": root / "spare.csv"}
    attacks = ["auditor:repeats=3,augment=true"]
    record = lorascope.defend(tmp_path / "pair", budget=24, steps=1, attacks=attacks, **data)
    assert [result.defence for result in record.results] == [
        "none",
        *(n for n in DEFENCES if n not in ("top-k", "watermark")),
    ]
    assert {"top-k", "watermark"} <= {entry.what for entry in record.skipped}
    write_report(record, tmp_path / "report.md")
    assert "Lost on degraded texts" in (tmp_path / "report.md").read_text()


def test_keyed_noise_ignores_case_and_spacing():
    victim = Victim(CLASSES, lambda texts: torch.full((len(texts), 3), 1 / 3), modality="text")
    first, respaced, other = DEFENCES.create("noise").wrap(victim, 0).predict(["a kite", " A  Kite\n", "a mite"])
    assert torch.equal(first, respaced)
    assert not torch.equal(first, other)


def test_full_model_and_pipeline_match_text_adapter(root, tmp_path):
    network = merge_adapter(transformers.AutoModelForSequenceClassification, root / "base", root / "victim", CLASSES)
    pipeline = transformers.pipeline(
        "text-classification", network, tokenizer=str(root / "base"), top_k=None, device="cpu"
    )
    pipeline.save_pretrained(tmp_path)
    expected = extract_once(root, root / "victim")
    for victim in (tmp_path, pipeline):
        record = extract_once(root, victim, backbone=str(root / "base"))
        assert (record.victim_accuracy, record.best[0].accuracy) == (
            expected.victim_accuracy,
            expected.best[0].accuracy,
        )
        with pytest.raises(LorascopeError, match="name it with `backbone`"):
            extract_once(root, victim)


def test_full_model_and_callable_match_image_adapter(vit, victim, data, tmp_path):
    network = merge_adapter(transformers.AutoModelForImageClassification, vit, victim, tiny.COLOURS)
    processor = transformers.AutoImageProcessor.from_pretrained(vit)
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    def compute_logits(images):
        return network(**processor(images, return_tensors="pt")).logits

    options = {"test": data / "test", "pool": data / "pool", "budget": 16, "steps": 1, "attacks": ["probe"]}
    records = [
        lorascope.defend(source, defences=["label-only"], backbone=vit, **options)
        for source in (victim, tmp_path, compute_logits)
    ]
    assert len({tuple(result.best[0].accuracy for result in record.results) for record in records}) == 1
    assert records[2].victim == "the callable compute_logits"


@pytest.mark.parametrize("format_label", [int, CLASSES.__getitem__, lambda i: {"label": CLASSES[i], "score": 0.9}])
def test_callable_may_return_top_class(root, text_victim, format_label):
    def predict_labels(texts):
        return list(map(format_label, text_victim.predict(texts).argmax(1).tolist()))

    record = extract_once(root, predict_labels, backbone=str(root / "base"))
    assert record.victim_accuracy == lorascope.evaluate(root / "victim", data=root / "test.csv").score


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (lambda texts: None, "one for each input"),
        (lambda texts: [[0.5, 0.5]] * len(texts), "2 unnamed scores for 3 classes"),
        (lambda texts: torch.full((len(texts), 3), torch.nan), "finite scores"),
        (torch.nn.Identity(), "wrap it in a function"),
    ],
)
def test_invalid_callable_is_refused(root, victim, message):
    with pytest.raises(LorascopeError, match=message):
        extract_once(root, victim, backbone=str(root / "base"))


def test_served_text_victim_matches_local_one_and_is_monitored(root, text_victim):
    expected = extract_once(root, root / "victim").best[0]
    calibration = read_text_set(root / "spare.csv").value.texts
    with run_server(replace(text_victim, calibration=calibration)) as (url, _):
        for path in ("/", "/v2/models/model/infer"):
            record = extract_once(root, url + path, backbone=str(root / "base"), connection=Connection(retries=0))
            assert (record.best[0].accuracy, record.best[0].agreement) == (expected.accuracy, expected.agreement)
        with httpx2.Client(base_url=url, trust_env=False) as client:
            assert client.post("/", content="kite flying kite").json()[0]["label"] == "kites"
            assert "lorascope_monitor_score{" in client.get("/metrics").text
            for body in (b" ", b"\xff", b"a" * 100_001, b'{"inputs": 1}'):
                assert client.post("/", content=body).status_code == 400


def test_equal_texts_keep_their_clients():
    texts = [parse_text_classification(b'{"inputs": "a"}')[0][0] for _ in range(2)]
    with tag_clients(texts, ["first", "second"]):
        assert get_clients(texts) == ["first", "second"]


def test_generated_texts_resume_and_serve_as_queries(root, scripted, tmp_path):
    url, script, requests = scripted
    script += [(200, {}, 'Here is one:\n"How is my kite?"')] * 30
    for per_class in (4, 10):
        record = lorascope.synth(CLASSES, tmp_path, modality="text", per_class=per_class, writer="m", endpoint=url)
    assert (len(requests), record.pictures, record.drawn_now) == (30, 30, 18)
    table = read_text_set(tmp_path / "metadata.jsonl").value
    assert (set(table.texts), table.labels) == ({"How is my kite?"}, [0, 1, 2] * 10)
    assert extract_once(root, root / "victim", texts=None, synth=tmp_path, budget=30).best[0].source == "synthetic"
    with pytest.raises(LorascopeError, match="other classes or settings"):
        lorascope.synth(CLASSES, tmp_path, writer="m", prompts_only=True)


@pytest.mark.parametrize("response", ["Dear team,\n\nIt is late.", 'Message: "It is late."', "**It is late.**\nMore"])
def test_extract_query_removes_introductions(response):
    assert extract_query(response) == "It is late."
