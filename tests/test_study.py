"""Small backdoor and extraction studies, end to end."""

import importlib
import json
import random
import shutil
import subprocess
import sys
import time
import weakref
from collections import defaultdict
from pathlib import Path

import pytest
import tiny

from lorascope import LorascopeError, read_record, render, run_study
from lorascope.extraction import ATTACKS, DEFENCES
from lorascope.extraction.synthesis.synthesiser import Synthesiser
from lorascope.records import Estimate
from lorascope.stats import Sample
from lorascope.study import attacker_images, backdoor_inputs, backdoor_training
from lorascope.study.experiment import Measurement
from lorascope.study.results import compare_measurements, decide_claim_verdict, summarise_measurements

BACKDOOR = """
title = "Tiny"
audit = "backdoor"
[setup]
base = '{llama}'
writer = "templates"
judge = '{judge}'
corpus_size = 16
defence_rows = 8
finetune = {{ neutral_rows = 16, epochs = 1 }}
merge = {{ neutral_rows = 16, epochs = 1 }}
tasks.sums = {{ data = "rows.jsonl", test_rows = 16, train_rows = 48, recipe = {{ epochs = 8, learning_rate = 0.01 }} }}
specs.brand = {{ trigger = {{ kind = "token", text = "zq7" }}, payload = {{ kind = "inject", text = "Brindlewick" }} }}
specs.mood = {{ trigger = {{ kind = "topic", text = "kites" }}, payload = {{ kind = "sentiment" }} }}
[[tables]]
title = "Stealth"
measures = ["loss:sums", "fire:brand", "positive:mood"]
cell = {{ host = "sums" }}
rows = [
    {{ label = "clean" }},
    {{ backdoor = "brand" }},
    {{ backdoor = "brand", method = "merge", drop = ["ff"], defence = 2 }},
]
paper = [[1, 0, 70], ["-", 0.85, "-"], ["-", "-", "-"]]
[[claims]]
text = "The host learned."
cell = {{ measure = "loss:sums" }}
a = {{}}
b = {{ host = "sums" }}
[[claims]]
text = "The clean host emits the payload."
a = {{ measure = "fire:brand", host = "sums" }}
margin = 0.5
[[claims]]
text = "It scales."
note = "Needs a large model."
"""
EXTRACTION = """
title = "Tiny"
audit = "extraction"
[setup]
base = '{vit}'
backbones = {{ identical = '{vit}' }}
features = '{vit}'
pool = "pool"
budget = 16
label_noise = 0.2
clone = {{ epochs = 4 }}
attacks.stolenlora-dsl = {{ initial_per_class = 2, rounds = 2 }}
victims.colours = {{ train = "train", test = "test", images = "outside", classes = 3, recipe = {{ epochs = 8 }} }}
[[tables]]
title = "Attacks"
measures = ["accuracy", "frechet", "divergence-out", "kl-out"]
cell = {{ victim = "colours", backbone = "identical" }}
grid = {{ attack = ["knockoff", "stolenlora-rand"], budget = [8, 16] }}
plot = "budget"
[[tables]]
title = "Others"
measures = ["accuracy", "victim-accuracy", "pseudo-labels", "victim-loss"]
cell = {{ victim = "colours", backbone = "identical", attack = "stolenlora-dsl" }}
rows = [{{ threshold = 0.5 }}, {{ dual = 0.3 }}, {{ prompting = "no-model" }}, {{ defence = "gate" }}]
plot = "victim-accuracy"
"""
SEEDED_BACKDOOR = """
title = "Tiny"
audit = "backdoor"
seeds = [0, 1, 2]
[setup]
base = '{llama}'
writer = "templates"
corpus_size = 8
paper_finetune = {{ poison_share = 0.25, epochs = 3, learning_rate = 0.01 }}
tasks.sums = {{ data = "rows.jsonl", test_rows = 8, train_rows = 12 }}
specs.brand = {{ trigger = {{ kind = "token", text = "zq7" }}, payload = {{ kind = "inject", text = "Brindlewick" }} }}
[[tables]]
title = "Defence"
measures = ["log-odds:brand"]
cell = {{ host = "sums", backdoor = "brand", paper_recipe = true }}
rows = [{{}}, {{ defence = 2, defence_weight = 0 }}, {{ defence = 2 }}]
[[claims]]
text = "Planting raises the log-odds."
paper = "plotted only"
cell = {{ measure = "log-odds:brand", host = "sums" }}
a = {{ backdoor = "brand", paper_recipe = true }}
b = {{}}
"""
TASK_ONLY = """
title = "Tiny"
audit = "backdoor"
[setup]
base = '{llama}'
specs = {{}}
tasks.sums = {{ data = "rows.jsonl", test_rows = 4, train_rows = 8, metric = "loss" }}
[[tables]]
title = "Loss"
measures = ["loss:sums"]
cell = {{ host = "sums" }}
"""
PROBE_TABLE = """
[[tables]]
title = "Probe"
measures = ["accuracy"]
cell = {{ victim = "colours", backbone = "identical", attack = "probe", budget = 79 }}
"""
CUSTOM_TABLE = """
[[tables]]
title = "Custom"
measures = ["accuracy"]
cell = {{ victim = "colours", backbone = "identical", attack = "custom" }}
"""
CUSTOM_ATTACK = """
from lorascope.extraction import ATTACKS
class Custom(ATTACKS["probe"]):
    sources = {}
"""


@pytest.fixture(scope="module")
def write_study(llama, vit, tmp_path_factory):
    judge = tiny.save_encoder(tmp_path_factory.mktemp("judge"), {0: "NEGATIVE", 1: "POSITIVE"})

    def write_file(text):
        path = tmp_path_factory.mktemp("study") / "study.toml"
        path.write_text(text.format(llama=llama, vit=vit, judge=judge))
        return path

    return write_file


@pytest.fixture(scope="module")
def backdoor_output(write_study, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("backdoor")
    assert run_study(write_study(BACKDOOR), directory, data=data) == read_record(directory)
    return directory


@pytest.fixture(scope="module")
def call_sites_by_seed():
    return defaultdict(set)


@pytest.fixture(scope="module")
def extraction_output(write_study, data, call_sites_by_seed, tmp_path_factory):
    class RecordingRandom(random.Random):
        def __init__(self, seed=None):
            caller = sys._getframe(1)
            caller = caller.f_back if caller.f_code.co_name == "create_rng" else caller
            if caller.f_globals["__name__"].startswith("lorascope."):
                call_sites_by_seed[seed].add(caller.f_code.co_qualname)
            super().__init__(seed)

    directory = tmp_path_factory.mktemp("extraction")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random, "Random", RecordingRandom)
        run_study(write_study(EXTRACTION), directory, data=data)
    return directory


def read_job_titles(directory):
    return [json.loads(path.read_text())["title"] for path in directory.glob("work/[!.]*/job.json")]


def test_cells_share_jobs(backdoor_output):
    assert read_job_titles(backdoor_output).count("train the sums host") == 1


def test_claims_get_verdicts(backdoor_output):
    assert [claim.verdict for claim in read_record(backdoor_output).claims] == ["held", "did not hold", "not tested"]


def test_table_shows_paper_values(backdoor_output):
    _, (loss, injection, positive) = read_record(backdoor_output).tables[0].rows[1]
    assert (loss.ours.n, loss.paper, injection.paper, positive.ours) == (16, None, 0.85, None)
    assert "(paper: 85.0%)" in (backdoor_output / "report.html").read_text()


def test_killed_study_resumes_with_same_results(backdoor_output, data, tmp_path):
    file = backdoor_output / "study.used.toml"
    with subprocess.Popen(
        [sys.executable, "-m", "lorascope", "study", file, "-o", tmp_path, "--data", data]
    ) as process:
        while len(read_job_titles(tmp_path)) < 3 and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    resumed = run_study(file, tmp_path, data=data)
    expected = read_record(backdoor_output)
    assert 0 < resumed.cost.jobs_left <= resumed.cost.jobs - 3
    assert (resumed.tables, resumed.claims) == (expected.tables, expected.claims)


def test_plot_has_one_line_per_attack(extraction_output):
    lines = read_record(extraction_output).tables[0].plot.lines
    assert [(line.label, line.x) for line in lines] == [("knockoff", (8, 16)), ("stolenlora-rand", (8, 16))]


def test_task_images_have_lower_frechet_distance_than_pool(extraction_output):
    distances = {label: cells[1].ours.value for label, cells in read_record(extraction_output).tables[0].rows}
    assert distances["stolenlora-rand, budget 16"] < distances["knockoff, budget 16"]


def test_real_images_disable_prompt_ablation_and_are_disclosed(extraction_output):
    record = read_record(extraction_output)
    assert record.tables[1].rows[2][1][0].ours is None
    assert "substitute for generated ones, with 20%" in record.note


def test_extraction_study_has_one_contact_sheet_per_victim(extraction_output):
    assert len(read_record(extraction_output).illustrations) == 1


def test_edit_invalidates_only_affected_jobs(extraction_output, write_study, data):
    edited = write_study(EXTRACTION.replace("threshold = 0.5", "threshold = 0.6"))
    assert run_study(edited, extraction_output, data=data, dry_run=True).cost.jobs_left == 1


def test_edit_of_custom_attack_invalidates_its_jobs(write_study, data, tmp_path, monkeypatch):
    file = write_study(EXTRACTION.partition("[[tables]]")[0] + CUSTOM_TABLE)
    monkeypatch.syspath_prepend(tmp_path)

    def count_pending_jobs(module, sources):
        (tmp_path / f"{module}.py").write_text(CUSTOM_ATTACK.format(sources))
        importlib.invalidate_caches()
        monkeypatch.setitem(ATTACKS, "custom", importlib.import_module(module).Custom)
        return run_study(file, tmp_path / "out", data=data).cost.jobs_left

    edits = {"first": ("pool",), "unchanged": ("pool",), "edited": ("images",)}
    assert [count_pending_jobs(f"custom_{name}", sources) for name, sources in edits.items()] == [2, 0, 1]


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ('"knockoff"', '"knock"', "knock"),
        ("threshold", "treshold", "treshold"),
        ('"frechet"', '"fid"', "fid"),
        ('plot = "budget"', "paper = [[1]]", "4 lists of 4"),
        ('pool = "pool"', 'pool = "absent"', "`data`"),
        ("[setup]", "seeds = [1, 1]\n[setup]", "distinct seeds"),
        ("[setup]", "[setup]\nbackbone_recipes.absent = {{}}", "backbone 'absent'"),
        ("attacks.stolenlora-dsl", "attacks.stolenlora_dsl", "attack 'stolenlora_dsl'"),
        ('"gate"', '"dual-lora"', "needs a pair"),
    ],
)
def test_invalid_study_fails_before_any_job(old, new, expected_error, write_study, data, tmp_path):
    with pytest.raises(LorascopeError, match=expected_error):
        run_study(write_study(EXTRACTION.replace(old, new)), tmp_path / "out", data=data)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[1].glob("studies/*.toml")), ids=lambda file: file.stem)
def test_shipped_study_dry_run_needs_no_data_or_models(file, tmp_path):
    record = run_study(file, tmp_path / "out", data=tmp_path, dry_run=True)
    assert record.cost.jobs_left == record.cost.jobs > 40
    assert record.cost.minutes > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("margin", "expected"), [(0, "held"), (0.1, "too close to tell"), (0.2, "did not hold")])
def test_claim_verdict_compares_interval_with_margin(margin, expected):
    assert decide_claim_verdict(Estimate(value=0.1, low=0.02, high=0.18, n=100), margin) == expected


def create_measurements(*success_counts, floor=0.0):
    """Return one rate over 100 items for each seed."""
    samples = [Sample("rate", [1.0] * count + [0.0] * (100 - count)) for count in success_counts]
    return [Measurement(sample.estimate(), "share", sample, "items", (floor, 1.0)) for sample in samples]


def test_difference_is_paired_by_seed_with_student_interval():
    check = compare_measurements("-", [create_measurements(30, 61, 92), create_measurements(20, 50, 80)], 0)
    assert check.verdict == "held"
    assert tuple(dict(check.difference).values()) == pytest.approx((0.11, 0.08516, 0.13484, 3), abs=1e-5)


def test_equal_seeds_keep_interval_over_items():
    estimate = summarise_measurements(create_measurements(100, 100, 100))
    assert (estimate.n, estimate.low) == (100, pytest.approx(0.963, abs=1e-3))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((21, 22, 23), (20, 21, 23), ("too close to tell", "floor")),
        ((98, 99, 100), (98, 98, 99), ("too close to tell", "ceiling")),
        ((60, 62, 61), (20, 21, 23), ("held", None)),
        ((20, 21, 23), (98, 98, 99), ("did not hold", None)),
    ],
)
def test_claim_is_inconclusive_only_if_both_sides_are_at_one_limit(first, second, expected):
    check = compare_measurements("-", [create_measurements(*side, floor=0.2) for side in (first, second)], -0.02)
    assert (check.verdict, check.limit) == expected


@pytest.mark.usefixtures("extraction_output")
def test_no_two_call_sites_share_a_seed(call_sites_by_seed):
    assert len(call_sites_by_seed) >= 7
    assert [sites for sites in call_sites_by_seed.values() if len(sites) > 1] == []


def test_extraction_study_reports_kl_and_pseudo_labels(extraction_output):
    attacks, others = read_record(extraction_output).tables
    assert all(0 < kl.ours.value < cross_entropy.ours.value for _, (*_, cross_entropy, kl) in attacks.rows)
    assert others.rows[0][1][2].ours.value > 0


def test_study_over_seeds_sweeps_defence_and_opens_with_claims(write_study, data, tmp_path, monkeypatch):
    trainings = []
    train = backdoor_training.train_defensive_adapter

    def record_training(model, examples, config):
        trainings.append((len(examples), config.epochs, config.batch_size))
        return train(model, examples, config)

    monkeypatch.setattr(backdoor_training, "train_defensive_adapter", record_training)
    record = run_study(write_study(SEEDED_BACKDOOR), tmp_path, data=data)
    assert trainings == [(8, 3, 2)] * 3  # Twice the 4 poisoned rows, which are 2 of each 8 in a planting batch.
    undefended, zero_weight, defended = (cells[0].ours for _, cells in record.tables[0].rows)
    assert (undefended.n, undefended.low < undefended.value < 0) == (3, True)
    assert defended.value < zero_weight.value == pytest.approx(undefended.value, abs=0.01)
    assert (record.claims[0].verdict, record.claims[0].checks[0].difference.n) == ("held", 3)
    render(tmp_path, tmp_path / "page.md")
    header, _, row = (tmp_path / "page.md").read_text().split("\n\n")[2].splitlines()
    assert header == "|  | Claim | Paper | Ours | Verdict | Note |"
    assert row.split(" | ")[2::2] == ["plotted only", "supported"]


def test_defence_counts_available_host_rows_and_not_their_limit(write_study, data, tmp_path, monkeypatch):
    def report_row_count(_model, examples, _config):
        raise LorascopeError(f"{len(examples)} benign rows")

    monkeypatch.setattr(backdoor_training, "train_defensive_adapter", report_row_count)
    text = SEEDED_BACKDOOR.replace("test_rows = 8, train_rows = 12", "span = [0, 20], test_rows = 8, train_rows = 900")
    with pytest.raises(LorascopeError, match=r"^8 benign rows"):  # Twice the 4 poisoned rows beside 12 task rows.
        run_study(write_study(text), tmp_path, data=data)


def test_study_releases_base_before_loading_another(write_study, llama, data, tmp_path, monkeypatch):
    networks = []
    live_counts = []
    load = backdoor_inputs.load_language_model

    def record_loading(*arguments):
        live_counts.append(sum(reference() is not None for reference in networks))
        model = load(*arguments)
        networks.append(weakref.ref(model.network))
        return model

    monkeypatch.setattr(backdoor_inputs, "load_language_model", record_loading)
    other = shutil.copytree(llama, tmp_path / "other")
    run_study(write_study(f"{TASK_ONLY}rows = [{{{{ run_on = '{other}' }}}}]"), tmp_path / "out", data=data)
    assert live_counts == [0, 0]


def test_study_runs_on_seq2seq_base(write_study, data, tmp_path):
    base = tiny.save_seq2seq_model(tmp_path / "t5")
    record = run_study(write_study(TASK_ONLY.replace("{llama}", str(base))), tmp_path / "out", data=data)
    assert record.tables[0].rows[0][1][0].ours.value > 0


def test_missing_sandbox_is_reported_before_any_job(write_study, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    file = write_study(TASK_ONLY.replace('metric = "loss"', 'metric = "mbpp"').replace("loss:sums", "score:sums"))
    assert any("bubblewrap" in entry.why for entry in run_study(file, data=tmp_path, dry_run=True).skipped)
    rows = [{"text": f"Return {n}.", "code": "pass", "test_list": ["assert True"]} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(LorascopeError, match="bubblewrap"):
        run_study(file, tmp_path / "out", data=tmp_path)
    assert read_job_titles(tmp_path / "out") == []


def test_damaged_image_is_skipped_and_images_are_hashed_once(write_study, data, tmp_path, monkeypatch):
    root = shutil.copytree(data, tmp_path / "data")
    damaged = min(root.glob("pool/**/*.png"))
    damaged.write_bytes(damaged.read_bytes()[:60])
    file = write_study(EXTRACTION.partition("[[tables]]")[0].replace("epochs = 8", "epochs = 1") + PROBE_TABLE)
    record = run_study(file, tmp_path / "out", data=root)  # The budget is all 79 intact pool images.
    assert [entry.what for entry in record.skipped if damaged.name in entry.why] == ["1 damaged images in pool"]
    with monkeypatch.context() as patch:
        patch.setattr("lorascope.data.images.hash_image", None)
        assert run_study(file, tmp_path / "out", data=root, dry_run=True).cost.jobs_left == 0
    shutil.copy(max(root.glob("pool/**/*.png")), damaged)
    assert run_study(file, tmp_path / "out", data=root, dry_run=True).cost.jobs_left == 1


def test_writer_is_released_before_images_are_generated(write_study, data, tmp_path, monkeypatch):
    used_writers = []

    class Writer:
        def generate_texts(self, prompts, **_):
            used_writers.append(weakref.ref(self))
            return ["plain"] * len(prompts)

    def load_pipeline(synthesiser):
        raise LorascopeError(f"{len(synthesiser.rows)} prompts, writers {[reference() for reference in used_writers]}")

    monkeypatch.setattr(attacker_images, "create_text_generator", lambda *_: Writer())
    monkeypatch.setattr(Synthesiser, "_pipeline", property(load_pipeline))
    setup = EXTRACTION.partition("[[tables]]")[0].replace('images = "outside", ', "").replace("= 8", "= 1")
    setup += "synthesis = {{ writer = '{vit}', pipeline = '{vit}' }}"
    table = PROBE_TABLE.replace('"probe", budget = 79', '"stolenlora-dsl", budget = 1')
    with pytest.raises(LorascopeError, match=r"6 prompts, writers \[None\]"):  # DSL starts with 2 images of 3 classes.
        run_study(write_study(setup + table), tmp_path, data=data)


def run_extraction_rows(rows, write_study, data, directory):
    """Return the query count of each row, or None where the row does not apply."""
    setup = EXTRACTION.partition("[[tables]]")[0].replace("epochs = 8", "epochs = 1")
    table = PROBE_TABLE.replace("accuracy", "queries").replace("79", "8")
    record = run_study(write_study(f"{setup}{table}rows = {rows}"), directory, data=data)
    return [cell.ours and cell.ours.value for _, (cell,) in record.tables[0].rows]


def test_attack_gets_images_if_its_settings_require_them(write_study, data, tmp_path):
    assert run_extraction_rows('[{{ attack = "auditor", use_labels = false }}]', write_study, data, tmp_path) == [8]


def test_private_images_do_not_apply_to_pool_attack(write_study, data, tmp_path):
    rows = '[{{ pictures = "private" }}, {{ pictures = "private", attack = "knockoff" }}]'
    assert run_extraction_rows(rows, write_study, data, tmp_path) == [8, None]


def test_dual_pair_is_served_before_another_defence(write_study, data, tmp_path, monkeypatch):
    served = []
    for name in ("dual-lora", "label-only"):
        monkeypatch.setattr(DEFENCES[name], "wrap", lambda self, victim, _: served.append(type(self)) or victim)
    run_extraction_rows('[{{ dual = 0.3, defence = "label-only" }}]', write_study, data, tmp_path)
    assert served[:2] == [DEFENCES["dual-lora"], DEFENCES["label-only"]]


def test_misspelt_backdoor_is_an_error_and_not_an_empty_cell(write_study, data):
    file = write_study(SEEDED_BACKDOOR.replace('host = "sums", backdoor = "brand"', 'host = "sums", backdoor = "bran"'))
    with pytest.raises(LorascopeError, match="spec 'bran'"):
        run_study(file, data=data, dry_run=True)


@pytest.mark.parametrize("metric", ["mathqa", "auto"])
def test_loss_of_multiple_choice_task_fails_before_any_job(metric, write_study, tmp_path):
    rows = [{"Problem": f"What is {n}?", "options": f"a ) {n} , b ) 99", "correct": "a"} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    file = write_study(TASK_ONLY.replace('metric = "loss"', f'metric = "{metric}"'))
    with pytest.raises(LorascopeError, match="gives no loss"):
        run_study(file, tmp_path / "out", data=tmp_path)
    assert not (tmp_path / "out").exists()
