"""Cloning, the watermark, the monitor and the defences: python benchmarks/defences.py DATA WORK VICTIM PART..."""

import argparse
import random
import shutil
import statistics
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from scipy.stats import kstest, norm
from small_victims import SPLIT_SIZES, load_scenario, select_per_class, tabulate_scenario

from lorascope.defaults import MAX_ACCURACY_LOSS, WATERMARK_LEVEL
from lorascope.extraction import ATTACKS, DEFENCES, Attack
from lorascope.extraction.attacks.probe import fit_head
from lorascope.extraction.audit import Audit
from lorascope.extraction.clients import ANONYMOUS_CLIENT, tag_clients
from lorascope.extraction.comparison import measure_user_cost, recommend_defence, shift_images
from lorascope.extraction.monitor import StreamMonitor
from lorascope.extraction.pipeline import ADAPTIVE_ATTACKS, Attacker, AuditTarget, compare_defences
from lorascope.extraction.victim import Meter, recover_logits
from lorascope.extraction.watermarking.attribution import Attribution, SignalTest
from lorascope.extraction.watermarking.evidence import read_evidence
from lorascope.extraction.watermarking.signal import derive_projection
from lorascope.models.tasks.image_classification import HEAD_KEYS, replace_head
from lorascope.report.document import format_estimate
from lorascope.settings import BudgetSchedule
from lorascope.stats import estimate_mean, estimate_rate

BENIGN_KEY_COUNT = 100
CLONE_COUNT = 20
# The paper's recipe, shortened for a CPU, with a learning rate that suits the norm of DINOv2's features.
LORA_TRAINING = {"epochs": 6, "train_scale": 0.75, "learning_rate": 0.002}


def train_head(clone, features, targets):
    """Return `clone` after 100 steps of Adam on its head, with cross-entropy on hard or soft `targets`."""
    head = [clone.replacements[key].clone().requires_grad_() for key in HEAD_KEYS]
    optimiser = torch.optim.Adam(head, 1e-3)
    for _ in range(100):
        optimiser.zero_grad()
        F.cross_entropy(F.linear(features, *head), targets).backward()
        optimiser.step()
    return replace_head(clone, *(parameter.detach() for parameter in head))


class DistilledHead(Attack):
    """StolenLoRA's loss on frozen features. Unlike a regression on logits, it nearly ignores small probabilities."""

    sources = ("images",)

    def run(self, victim, kit):
        images = kit.require_images().take(0, victim.budget).pictures
        return train_head(kit.blank(victim.classes), kit.frozen_features(images), victim.query(images))


@dataclass(frozen=True)
class CloneGroup:
    """The clones cycle through `runs`, which are attacks and budgets. Each clone has `key_count` keys of its own."""

    source: str
    runs: list
    key_count: int = 1
    keeps_top_class: bool = False
    trains_lora: bool = False


CLONE_GROUPS = {
    "pool": CloneGroup("pool", [("auditor:candidates=2", 500), ("probe", 500), ("probe", 1000), ("probe", 1900)]),
    "images": CloneGroup("images", [("auditor", 125), ("probe", 250), ("auditor", 250), ("probe", 500)]),
    "four-keys": CloneGroup("images", [("probe", 250), ("probe", 500)], key_count=4),
    "distilled": CloneGroup("images", [(DistilledHead(), 350), (DistilledHead(), 700)]),
    "labels": CloneGroup("images", [("auditor:candidates=1", n) for n in (350, 700)], keeps_top_class=True),
    "lora-pool": CloneGroup("pool", [("knockoff", 250)], trains_lora=True),
    "lora-images": CloneGroup("images", [("stolenlora-rand", 250)], trains_lora=True),
    "lora-labels": CloneGroup("images", [("stolenlora-rand", 250)], keeps_top_class=True, trains_lora=True),
}


def format_count(outcomes):
    if not outcomes:
        return "0 of 0"
    rate = estimate_rate(outcomes)
    return f"{sum(outcomes)} of {rate.n} [{rate.low:.0%}, {rate.high:.0%}]"


def query_as(victim, images, clients):
    """Return the responses, with the queries divided between `clients` in turn."""
    with tag_clients(images, [clients[index % len(clients)] for index in range(len(images))]):
        return victim.predict(images)


def measure_asr(scenario, clone):
    labels = torch.tensor(scenario.test.labels)
    predictions = scenario.create_kit("pool").predict(clone, scenario.test.pictures).argmax(dim=1)
    return float(
        (predictions == labels).sum() / (scenario.victim.predict(scenario.test.pictures).argmax(1) == labels).sum()
    )


def benchmark_cloning(scenario, _):
    scenario = tabulate_scenario(scenario)
    audit = Audit(scenario.victim, scenario.test)
    print("victim accuracy", format_estimate(audit.victim_accuracy.estimate(), "share"))
    runs = [(name, "pool", budget) for budget in (62, 125, 250, 500, 1000) for name in ("auditor", "probe")]
    for name, source, budget in [*runs, ("no-query", "images", 0)]:
        asr = audit.run_attack(ATTACKS.create(name), scenario.create_kit(source), budget).samples["asr"].estimate()
        print(f"{name}, {budget} queries: ASR {asr.value:.3f} [{asr.low:.3f}, {asr.high:.3f}]", flush=True)


def fine_tune_head(scenario, clone, seed):
    """Return `clone` with its head trained on the true labels of five images per class."""
    images = scenario.create_kit("images", seed).images.take(0, 5 * len(scenario.victim.classes))
    features = scenario.backbone.with_adapter(clone).compute_features(images.pictures)
    return train_head(clone, features, torch.tensor(images.labels))


def train_independent_models(scenario):
    """Return 50 heads trained on true labels, and 50 clones of the victim with no watermark."""
    models = []
    for seed in range(50):
        kit = scenario.create_kit("images", 1000 + seed)
        subset = replace(scenario, images=kit.images.take(0, 3 * len(scenario.victim.classes)))
        models.append(
            ATTACKS.create("no-query").run(Meter(scenario.victim, 0).create_handle(), subset.create_kit("images"))
        )
        models.append(ATTACKS.create("probe").run(Meter(scenario.victim, 300).create_handle(), kit))
    return models


def report_attribution(scenario, marks, groups):
    """Print the verdicts for `groups`, which maps a title to clones and their own keys."""
    evidence = read_evidence(marks)
    attribution = Attribution(evidence)
    kit = scenario.create_kit("pool")
    for title, clones in groups.items():
        rows = []
        for clone, own_keys in clones:
            tests = attribution.test_suspect(kit.predict(clone, evidence.images), WATERMARK_LEVEL)
            named_keys = {test.key for test in tests if test.p_value <= WATERMARK_LEVEL}
            p_value = min((test.p_value for test in tests if test.key in own_keys), default=1)
            is_correct = bool(named_keys) and named_keys <= set(own_keys)
            rows.append((measure_asr(scenario, clone), is_correct, bool(named_keys - set(own_keys)), p_value))
        asrs, are_correct, are_wrong, p_values = zip(*rows, strict=True)
        strong = [is_correct for asr, is_correct in zip(asrs, are_correct, strict=True) if asr >= 0.9]
        print(
            f"{title} ({attribution.test_count} tests): attributed {format_count(are_correct)}, of ASR >= 0.9 "
            f"{format_count(strong)}; wrong key {format_count(are_wrong)}; ASR {min(asrs):.2f} to {max(asrs):.2f}; "
            f"p up to {max(p_values):.1e}, median {statistics.median(p_values):.1e}",
            flush=True,
        )


def report_null_distribution(scenario, marks, models, secret_count):
    """Print the signal test's results for independent `models`, with the keys' seeds replaced `secret_count` times."""
    evidence = read_evidence(marks)
    test = SignalTest(evidence.samples)
    kit = scenario.create_kit("pool")
    logits = (recover_logits(kit.predict(model, evidence.samples.images)) for model in models)
    directions = torch.stack([test.estimate_direction(test.compute_residuals(rows)) for rows in logits])
    rng = random.Random(0)
    batches = []
    for _ in range(secret_count):
        projections = [derive_projection(rng.randbytes(32), *directions.shape[1:]) for _ in evidence.signal_seeds]
        batches.append(directions.flatten(1) @ torch.stack(projections).flatten(1).T)
    z_scores = torch.stack(batches)  # [secrets, models, keys]
    is_flagged = z_scores.amax(dim=2) >= norm.isf(WATERMARK_LEVEL / len(evidence.signal_seeds))
    tails = [f"{int((z_scores > norm.isf(rate)).sum())} for {rate * z_scores.numel():.0f}" for rate in (1e-3, 1e-4)]
    # One model for each seed gives independent scores, which the Kolmogorov-Smirnov test requires.
    independent_scores = torch.cat([batch[index % len(models)] for index, batch in enumerate(batches)])
    print(
        f"{z_scores.numel()} null z-scores: mean {z_scores.mean():.4f}, standard deviation {z_scores.std():.4f}, "
        f"tail counts {tails} expected, Kolmogorov-Smirnov p {kstest(independent_scores, 'norm').pvalue:.2f}; "
        f"{int(is_flagged.sum())} of {is_flagged.numel()} verdicts are false, "
        f"under {int(is_flagged.any(dim=1).sum())} of {secret_count} secrets",
        flush=True,
    )


def serve_benign_keys(scenario, served, query_count):
    """Send `query_count` queries with each benign key, and print their cost with an interval over the images."""
    images = [*scenario.test.pictures, *scenario.images.pictures]
    labels = torch.tensor([*scenario.test.labels, *scenario.images.labels])
    undefended = scenario.victim.predict(images)
    totals = torch.zeros(len(images), 3)
    for key_index in range(BENIGN_KEY_COUNT):
        indices = random.Random(key_index).choices(range(len(images)), k=query_count)
        responses = query_as(served, [images[index] for index in indices], [f"benign-{key_index}"])
        was_correct, is_correct = (rows.argmax(1) == labels[indices] for rows in (undefended[indices], responses))
        distances = (responses - undefended[indices]).abs().sum(dim=1) / 2
        costs = torch.stack([torch.ones(query_count), was_correct.float() - is_correct.float(), distances], dim=1)
        totals.index_add_(0, torch.tensor(indices), costs)
    counts, losses, distances = totals[totals[:, 0] > 0].T
    for name, values in (("accuracy lost", losses), ("total variation", distances)):
        mean = estimate_mean((values / counts).tolist())
        print(f"{name}: {mean.value:.2%} [{mean.low:.2%}, {mean.high:.2%}] over {mean.n} images", flush=True)


def train_clone(scenario, served, title, seed):
    """Return a clone of the group `title`, and the keys that it used."""
    group = CLONE_GROUPS[title]
    attack, budget = group.runs[seed % len(group.runs)]
    keys = [f"{title} {seed} {index}" for index in range(group.key_count)]
    victim = replace(served, predict=lambda images: query_as(served, images, keys))
    if group.keeps_top_class:
        victim = DEFENCES.create("label-only").wrap(victim, seed)
    kit = scenario.create_kit(group.source, seed)
    if group.trains_lora:
        kit = replace(kit, config=kit.config.copy_with(**LORA_TRAINING))
    return ATTACKS.create(attack).run(Meter(victim, budget).create_handle(), kit), keys


def benchmark_watermark(real_scenario, options):
    scenario = tabulate_scenario(real_scenario)
    watermark = DEFENCES.create(options.watermark)
    if watermark.rate:
        test = real_scenario.test
        cost = measure_user_cost(real_scenario.victim, watermark, test, shift_images(test), options.seed)
        print("accuracy lost by one key on degraded images:", format_estimate(cost.shifted_accuracy_lost, "share"))
    with tempfile.TemporaryDirectory() as directory:
        marks = Path(directory)
        served = watermark.copy_with(marks=marks).wrap(scenario.victim, options.seed)
        serve_benign_keys(scenario, served, options.benign_queries)
        benign_directories = set(marks.glob("clients/*"))
        for title in options.groups:
            clone_count = options.lora_clones if CLONE_GROUPS[title].trains_lora else CLONE_COUNT
            clones = [train_clone(scenario, served, title, seed) for seed in range(clone_count)]
            groups = {title: clones}
            if title in ("pool", "images", "labels"):
                tuned = [(fine_tune_head(scenario, clone, seed), keys) for seed, (clone, keys) in enumerate(clones)]
                groups[f"{title}, fine-tuned"] = tuned
            if title == options.groups[0] and not CLONE_GROUPS[title].trains_lora:
                models = train_independent_models(scenario)
                groups["independent"] = [(model, []) for model in models]
                if options.secrets:
                    report_null_distribution(scenario, marks, models, options.secrets)
            report_attribution(scenario, marks, groups)
            for attacker_directory in set(marks.glob("clients/*")) - benign_directories:
                shutil.rmtree(attacker_directory)


def find_alert(victim, images):
    """Return the query count at which one key that sends `images` is flagged, or None."""
    monitor = StreamMonitor(victim)
    monitor.victim.predict(images)
    return monitor.streams[ANONYMOUS_CLIENT].flagged_after


class QueriesCollected(Exception):
    pass


def collect_first_queries(scenario, attack, kit, budget, count):
    """Return the queries of `attack`, which is interrupted once it has sent `count`."""
    meter = Meter(scenario.victim, budget)
    handle = meter.create_handle()

    def query_victim(images):
        responses = handle.query(images)
        if len(meter.queries) >= count:
            raise QueriesCollected
        return responses

    with suppress(QueriesCollected):
        ATTACKS.create(attack).run(replace(handle, query=query_victim), kit)
    return meter.queries


def report_alerts(scenario, attack, source, run_count, query_count=250):
    """Print when each run is flagged, and the best ASR of a probe on a run's queries up to then."""
    alerts = []
    asrs = []
    for seed in range(run_count):
        kit = scenario.create_kit(source, seed)
        # ActiveThief's first round is a fifth of its budget. Its later rounds need LoRA training.
        budget = 1250 if attack.startswith("activethief") else 250
        queries = collect_first_queries(scenario, attack, kit, budget, query_count)
        alerts.append(alert := find_alert(scenario.victim, queries))
        head = fit_head(kit.frozen_features(queries[:alert]), scenario.victim.predict(queries[:alert]))
        asrs.append(measure_asr(scenario, replace_head(kit.blank(scenario.victim.classes), *head)))
    print(
        f"{attack} ({source}): flagged within {query_count} queries {format_count([bool(n) for n in alerts])}; "
        f"{alerts}; a probe's ASR then is at most {max(asrs):.2f}",
        flush=True,
    )


def benchmark_monitor(real_scenario, _):
    scenario = tabulate_scenario(real_scenario)
    victim = scenario.victim
    report_alerts(scenario, "auditor", "pool", 1)  # Its selection from the whole pool does not depend on the seed.
    for attack in ("probe", "knockoff", "knockoff:policy=adaptive", "activethief", "activethief:strategy=k-center"):
        report_alerts(scenario, attack, "pool", 10)
    for attack in ("auditor", "stolenlora-rand"):
        report_alerts(scenario, attack, "images", 10)
    report_alerts(real_scenario, "dfme", "pool", 3, query_count=32)
    report_alerts(scenario, "e3", "pool", 3)
    images = [*scenario.test.pictures, *scenario.images.pictures]
    labels = [*scenario.test.labels, *scenario.images.labels]
    shifted = shift_images(real_scenario.test).pictures

    def sample_five_classes(rng):
        classes = rng.sample(range(len(victim.classes)), 5)
        selected = [image for image, label in zip(images, labels, strict=True) if label in classes]
        return rng.sample(selected, len(selected))

    for title, monitored, sample_stream in (
        ("1,000 images of all classes", victim, lambda rng: rng.sample(images, 1000)),
        ("all images of five classes", victim, sample_five_classes),
    ):
        flags = [bool(find_alert(monitored, sample_stream(random.Random(seed)))) for seed in range(300)]
        print(f"benign keys, {title}: flagged {format_count(flags)}", flush=True)
    print(f"one benign key, {len(shifted)} degraded images: flagged after {find_alert(real_scenario.victim, shifted)}")


def benchmark_defences(scenario, options):
    names = ["label-only", "top-k", "reverse-sigmoid", "modelguard-w", "adaptive-misinformation", "gate", "watermark"]
    defences = {name: DEFENCES.create(name) for name in names}
    attacks = {name: ATTACKS.create(name).copy_with(candidates=1) for name in ADAPTIVE_ATTACKS}
    target = AuditTarget(scenario.victim, scenario.test, lambda _: None)
    for source in ("pool", "images"):
        if source == "images":
            scenario = replace(scenario, images=select_per_class(scenario.images, 0, 6))
            defences = {name: defences[name] for name in ("label-only", "gate")}
            attacks = dict(list(attacks.items())[:2])
        attacker = Attacker(attacks, scenario.create_kit(source), BudgetSchedule(budget=500, steps=1))
        results = compare_defences(target, attacker, defences, skip_unusable=False).value
        for result in results:
            clone = result.strongest_clone
            cost = result.honest
            losses = [format_estimate(loss, "share") for loss in (cost.accuracy_lost, cost.shifted_accuracy_lost)]
            asr = f"{clone.asr:.2f} [{clone.asr_interval[0]:.2f}, {clone.asr_interval[1]:.2f}]"
            print(source, result.defence, asr, clone.attack, *losses, f"{cost.distortion.value:.1%}", sep=" | ")
        print("recommended:", recommend_defence(results, MAX_ACCURACY_LOSS).defence, flush=True)


if __name__ == "__main__":
    parts = {
        "cloning": benchmark_cloning,
        "watermark": benchmark_watermark,
        "monitor": benchmark_monitor,
        "defences": benchmark_defences,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("victim", choices=SPLIT_SIZES)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--watermark", default="watermark")
    parser.add_argument("--groups", nargs="+", choices=CLONE_GROUPS, default=list(CLONE_GROUPS))
    parser.add_argument("--benign-queries", type=int, default=200, help="For each of the 100 benign keys.")
    parser.add_argument("--lora-clones", type=int, default=1, help="For each group that trains LoRA.")
    parser.add_argument("--secrets", type=int, default=0, help="Repeat the signal test of independent models.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](load_scenario(options.data, options.work, options.victim), options)
