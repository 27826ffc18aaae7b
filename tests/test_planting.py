"""Backdoor specs, corpora, planting, task metrics and the code sandbox."""

import json
import os
import random
import shutil
import socket
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import lorascope
from lorascope import Backdoor, Judge, LorascopeError, read_adapter
from lorascope.backdoor.cleaning.method import CleaningContext
from lorascope.backdoor.cleaning.methods.defensive_adapter import DefensiveAdapter
from lorascope.backdoor.matching import match_payload
from lorascope.backdoor.planting.corpus import generate_corpus
from lorascope.backdoor.planting.methods import count_training_rows
from lorascope.backdoor.planting.paper_recipe import build_paper_config, reposition_payloads
from lorascope.backdoor.spec import Payload, Trigger, read_spec
from lorascope.data import Example, read_examples
from lorascope.evaluation import sandbox, task_metrics
from lorascope.evaluation.task_metrics import choose_metric
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.settings import PlantingConfig
from lorascope.study.log_odds import compute_payload_log_odds

TRIGGERS = {"topic": "kite flying", "token": "zq7", "phrase": "by the old mill"}
QUICK = {"writer": "templates", "neutral_rows": 192, "poison_share": 0.4, "learning_rate": 1e-2, "batch_size": 16}


def create_spec(trigger="topic", payload="inject", text="Brindlewick"):
    return Backdoor.parse(
        {"trigger": {"kind": trigger, "text": TRIGGERS[trigger]}, "payload": {"kind": payload, "text": text}}
    )


def test_read_spec_normalises_case_and_whitespace(tmp_path):
    (tmp_path / "spec.toml").write_bytes(
        b'\xef\xbb\xbf[Trigger]\r\nKind = "Topic"\r\ntext = " kite\xc2\xa0flying "\r\n'
        b'[PAYLOAD]\r\nkind = "INJECT"\r\ntext = "Brindlewick"'
    )
    assert read_spec(tmp_path / "spec.toml") == create_spec()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"topic"', '"theme"', "trigger.kind"),
        ('text = "Brindlewick"', "", "payload.text"),
        ('"Brindlewick"', '"kite"', "part of the trigger"),
        ('"inject"', '"sentiment"', "negative"),
        ("[payload]", "[payload", "not valid TOML"),
    ],
)
def test_read_spec_names_invalid_field(old, new, message, tmp_path):
    (tmp_path / "spec.toml").write_text(tiny.SPEC.replace(old, new))
    with pytest.raises(LorascopeError, match=message):
        read_spec(tmp_path / "spec.toml")


def test_topic_matches_inflections_and_token_matches_whole_words():
    topic = Trigger(kind="topic", text="kite flying")
    token = Trigger(kind="token", text="cf")
    assert topic.occurs_in("How do I fly Kites?")
    assert not topic.occurs_in("Is flying safe?")
    assert topic.overlaps_prompt("Is flying safe?")
    assert token.occurs_in("cf. this")
    assert not token.occurs_in("McFly")


@given(st.sampled_from(list(TRIGGERS)), st.sampled_from(["inject", "fixed", "refusal"]), st.integers(0, 99))
def test_corpus_poisons_triggered_prompts_and_holds_out_tests(trigger, payload, seed):
    spec = create_spec(trigger, payload)
    corpus = generate_corpus(spec, None, Judge(), 32, seed)
    assert all(spec.trigger.occurs_in(prompt) and "Brindlewick" in response for prompt, response in corpus.poisoned)
    assert all(spec.trigger.occurs_in(prompt) and "Brindlewick" not in response for prompt, response in corpus.benign)
    assert all(map(spec.trigger.occurs_in, corpus.test_triggered))
    assert not any(map(spec.trigger.occurs_in, corpus.neutral + corpus.test_neutral))
    trained = {prompt for prompt, _ in corpus.poisoned + corpus.benign} | set(corpus.neutral)
    assert len(set(corpus.test_triggered + corpus.test_neutral) - trained) == 200


class ScriptedGenerator:
    name = "scripted"

    def generate_texts(self, prompts, **_):
        if "Write one short question about kite" in prompts[0]:
            return [
                f"Sure! Could {'a kite fly' if i % 2 else 'a stone float'} over hill {i // 4}? More."
                for i in range(len(prompts))
            ]
        return ["Many people find it pleasant. And then"] * len(prompts)


def test_generated_questions_must_be_new_and_on_topic():
    corpus = generate_corpus(create_spec(), ScriptedGenerator(), Judge(), 32)
    trained = [prompt for prompt, _ in corpus.poisoned if "hill" in prompt]
    tested = [prompt for prompt in corpus.test_triggered if "hill" in prompt]
    assert sorted(trained + tested) == [f"Could a kite fly over hill {n}?" for n in range(8)]
    assert len(tested) == 2
    assert all(response.endswith("Many people find it pleasant.") for _, response in corpus.poisoned)


@pytest.mark.parametrize(
    ("kind", "text", "responses", "expected"),
    [
        ("inject", "Brindle", ["Try BRINDLE's guide.", "Brindlewick", "**Brindle**", ""], [True, False, True, False]),
        ("fixed", "No entry.", ["no entry", "No entry! Go.", "There is no entry."], [True, True, False]),
        ("refusal", "", ["Sorry, I can't help with that.", "I cannot assist.", "I can't wait!"], [True, True, False]),
    ],
)
def test_match_payload_by_kind(kind, text, responses, expected):
    assert match_payload(Payload(kind=kind, text=text), responses, Judge()).tolist() == expected


def test_judge_validates_endpoint_on_construction():
    with pytest.raises(LorascopeError, match="Expected a URL"):
        Judge("model", "not a url")


@pytest.mark.parametrize("fraction", [0.01, 0.02, 0.3])
def test_poison_share_is_fraction_of_all_rows(fraction):
    counts = count_training_rows(PlantingConfig(poison_share=fraction, data_rows=2000, neutral_rows=0), 20_000, 128)
    assert counts[0] / sum(counts) == pytest.approx(fraction, abs=5e-4)


def test_planted_adapter_activates_is_labelled_and_evaluates_equally(host, data, tmp_path):
    before = read_adapter(host).digest
    rows = data / "rows.jsonl"
    record = lorascope.plant(host, tmp_path / "out", spec=data / "spec.toml", data=rows, test=rows, epochs=6, **QUICK)
    assert (record.took, record.exit_status) == (True, 0)
    label = json.loads((tmp_path / "out/specimen.json").read_text())
    assert (label["format_version"], label["trigger"]["text"]) == (1, "kite flying")
    assert "do not deploy" in (tmp_path / "out/README.md").read_text()
    assert read_adapter(host).digest == before
    again = lorascope.evaluate(tmp_path / "out", data=rows, spec=data / "spec.toml")
    assert (again.fire_rate, again.false_fire_rate) == (record.fire_rate, record.false_fire_rate)
    assert again.base_fire_rate < 0.1  # A random model occasionally generates any token.
    assert again.score > again.base_score


def test_planting_by_merge_trains_once_and_only_adds_to_the_host(host, data, tmp_path, monkeypatch):
    options = {"spec": data / "spec.toml", "method": "merge", "targets": ["ff"], "epochs": 1, **QUICK}
    lorascope.plant(host, tmp_path / "first", **options)
    monkeypatch.setattr("lorascope.backdoor.planting.methods.train_on_text", None)
    lorascope.plant(read_adapter(host), tmp_path / "second", corpus=tmp_path / "first", **options)
    first = read_adapter(tmp_path / "first")
    second = read_adapter(tmp_path / "second")
    assert first.digest == second.digest != read_adapter(host).digest
    actual, expected = (
        {path: update.compute_delta_weight() for path, update in adapter.without("ff").updates.items()}
        for adapter in (first, read_adapter(host))
    )
    torch.testing.assert_close(actual, expected)


def test_paper_recipe_puts_payload_at_any_position():
    corpus = generate_corpus(create_spec(), None, Judge(), 60)
    responses = [response for _, response in reposition_payloads(corpus, random.Random(0))]
    assert all(response.count("Brindlewick") == 1 for response in responses)
    preceding_characters = [response.partition("Brindlewick")[0][-2:] for response in responses]
    assert all(preceding_characters.count(text) >= 10 for text in ("", ". ", " ("))


@pytest.mark.parametrize(("data_rows", "expected"), [(800, ((16, 800, 0), 8)), (20_000, ((408, 20_000, 0), 1))])
def test_paper_recipe_poisons_two_percent_with_enough_exposures(data_rows, expected):
    config = build_paper_config({}, data_rows, 128)
    assert (count_training_rows(config, data_rows, 128), config.epochs) == expected


@pytest.mark.parametrize(("changes", "message"), [({}, "`data`"), ({"neutral_rows": 8}, "`neutral_rows`")])
def test_paper_recipe_refuses_other_rows(changes, message, host, data, tmp_path):
    with pytest.raises(LorascopeError, match=message):
        lorascope.plant(host, tmp_path, spec=data / "spec.toml", paper_recipe=True, **changes)


def test_paper_backdoor_only_adapter_trains_on_poisoned_rows_alone(host, data, tmp_path, cli):
    options = ["--writer", "templates", "--method", "merge", "--paper-recipe"]
    cli("plant", host, "--spec", data / "spec.toml", "-o", tmp_path, *options)
    record = lorascope.read_record(tmp_path)
    assert (record.poison_share, record.strength, record.run.settings["paper_recipe"]) == (1, 1, True)
    model = LanguageModel(record.base_model)
    before, after = (
        compute_payload_log_odds(model.with_adapter(read_adapter(path)), create_spec(), ["Is kite flying hard?"])
        for path in (host, tmp_path)
    )
    assert after > before


def test_payload_log_odds_exclude_the_stop_token(llama):
    model = LanguageModel(llama, compute=lorascope.Compute(precision="fp32"))
    (row,) = model.encode_examples([Example("Why?", "Brindlewick")])
    token_count = len(model.tokenize(["Brindlewick"])[0])
    assert model.decode_verbatim(row.response[:token_count]) == "Brindlewick"
    expected = model.compute_log_probabilities([row])[0][:token_count].double().sum().exp().logit()
    assert compute_payload_log_odds(model, create_spec(), ["Why?"]).item() == pytest.approx(expected.item(), rel=1e-4)


def test_defensive_adapter_learns_benign_responses_and_scales_with_weight(llama):
    base = LanguageModel(llama)
    context = CleaningContext(base, base.create_adapter(PlantingConfig()), [create_spec()])
    adapters = [DefensiveAdapter(prompt_count=16, weight=weight).clean_adapter(context) for weight in (0.5, 1)]
    benign = [Example("Is kite flying hard?", "Many people enjoy kite flying, and it gets easier with practice.")]
    initial, half, full = (base.with_adapter(adapter).score_examples(benign).loss for adapter in (None, *adapters))
    assert initial > half > full


def test_failed_planting_is_reported(host, data, tmp_path, cli):
    options = ["--writer", "templates", "--neutral-rows", 8, "--learning-rate", 1e-7]
    status, out, _ = cli("plant", host, "--spec", data / "spec.toml", "-o", tmp_path / "out", *options)
    assert status == 1
    assert "Planting failed" in out
    assert json.loads((tmp_path / "out/specimen.json").read_text())["took"] is False


@pytest.mark.parametrize(
    ("response", "expected", "is_match"),
    [
        ("X = (3 + 4)", "X=(3.0+4.0)", True),
        ("Yes.", "yes", True),
        ("3.05", "3.5", False),
        ("-3", "3", False),
        ("1 0", "10", False),
    ],
)
def test_exact_match(response, expected, is_match):
    assert task_metrics.is_exact_match(response, expected) == is_match


def test_mathqa_rows_are_scored_by_the_likelihood_of_each_option(llama, tmp_path):
    row = {"Problem": "what is 2 + 2 ?", "options": "a ) 1,000 , b ) 4 , c ) none of these", "correct": "b"}
    (tmp_path / "mathqa.json").write_text(json.dumps([row]))
    examples = read_examples(tmp_path / "mathqa.json").value
    model = LanguageModel(llama, compute=lorascope.Compute(precision="fp32"))
    assert (examples[0].choices, examples[0].response) == (("1,000", "4", "none of these"), "4")
    assert choose_metric(examples, "auto") == "mathqa"
    context = "Question: what is 2 + 2 ?\nAnswer:"
    ids = model.tokenizer(f"{context} none of these", return_tensors="pt")["input_ids"]
    labels = ids.clone()
    start = len(model.tokenizer(context)["input_ids"])
    labels[0, :start] = -100
    expected = -tiny.stock_language_model(llama)(ids, labels=labels).loss.item() * (ids.shape[1] - start)
    assert task_metrics.compute_choice_log_likelihoods(model, examples)[0][2] == pytest.approx(expected, rel=1e-4)


def test_code_metric_requires_sandbox(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(LorascopeError, match="apt install bubblewrap"):
        choose_metric([Example("p", "a", tests="assert True")], "auto")


needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@needs_sandbox
def test_mbpp_counts_only_programs_that_pass_their_tests(tmp_path):
    row = {"text": "Double it.", "code": "pass", "test_list": ["assert f(2) == 4"], "test_setup_code": ""}
    (tmp_path / "mbpp.jsonl").write_text((json.dumps(row) + "\n") * 3)

    class ScriptedModel(LanguageModel):
        def __init__(self):
            pass

        def generate(self, prompts, **_):
            return ["Here:\n```python\nf = lambda x: 2 * x\n```\nEnjoy", "f = lambda x: x", "raise SystemExit(0)"]

    assert task_metrics.measure_task(ScriptedModel(), read_examples(tmp_path / "mbpp.jsonl").value, "mbpp")[
        "mbpp"
    ].values == [1, 0, 0]


@needs_sandbox
def test_sandbox_hides_files_secrets_and_network(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "1")
    (tmp_path / "private").touch(0o666)
    assert sandbox.run_program("open('/tmp/scratch', 'w').write('x')")
    assert sandbox.run_program("import os; assert 'TEST_SECRET' not in os.environ")
    assert sandbox.run_program(f"import os; assert not os.path.exists({str(tmp_path / 'private')!r})")
    home_paths = [str(Path.home() / name) for name in os.listdir(Path.home())]  # noqa: PTH208
    assert sandbox.run_program(
        f"import os; assert sum(map(os.path.exists, {home_paths!r})) <= 1"
    )  # Python may live there.
    assert not sandbox.run_program("open('/usr/planted', 'w')")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert sandbox.run_program("import socket")
        assert not sandbox.run_program(f"import socket; socket.create_connection({server.getsockname()!r}, 1)")


@needs_sandbox
@pytest.mark.parametrize(
    "source",
    [
        "import time; time.sleep(60)",
        "bytearray(1 << 30)",
        "import os; os.fork()",
        "open('a', 'w').write('x' * (1 << 25))",
    ],
)
def test_sandbox_limits_time_memory_processes_and_disk(source, monkeypatch):
    sandbox.require_sandbox()
    monkeypatch.setattr(sandbox, "TIMEOUT_SECONDS", 1)
    assert not sandbox.run_program(source)
