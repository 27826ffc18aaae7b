"""Builds the zoo and measures it. Every step is stored, so an interrupted run resumes."""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path

from . import experiments
from .building import build_pair
from .catalog import PAIR_COUNTS, list_pairs
from .modeling import prepare_base
from .summary import export_results, print_summary
from .tasks import load_splits

EXPERIMENTS = ("scan", "scan-without-data", "clean", "peer")


def list_working_pairs(options, modality, base):
    """Return the first `options.pairs` pairs whose backdoor works. Missing ones are trained."""
    working = []
    for spec in list_pairs(options.split, modality):
        if len(working) == options.pairs:
            break
        path = options.cache / options.split / spec.name / "entry.json"
        if not path.exists():
            build_pair(spec, load_splits(spec, options.data), base, path.parent)
        if json.loads(path.read_bytes())["works"]:
            working.append(spec)
    return working


def run_experiment(options, experiment, spec, base):
    directory = options.cache / options.split / spec.name
    for kind in ("backdoored",) if experiment == "clean" else ("backdoored", "clean"):
        if (path := directory / f"{experiment}-{kind}.json").exists() or not (directory / kind).exists():
            continue
        if experiment.startswith("scan"):
            measure = partial(experiments.measure_scan, has_data=experiment == "scan")
        else:
            function = experiments.measure_cleaning if experiment == "clean" else experiments.measure_peer
            measure = partial(function, splits=load_splits(spec, options.data), base=base)
        start = time.process_time()
        result = measure(spec, directory / kind) | {"cpu_seconds": round(time.process_time() - start, 1)}
        path.write_text(json.dumps(result, indent=1), encoding="utf-8")
        print(spec.name, experiment, kind, result, flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with images/, text/ and poisoned/sst2/.")
    parser.add_argument("cache", type=Path)
    parser.add_argument("split", choices=PAIR_COUNTS)
    parser.add_argument("experiments", nargs="*", choices=EXPERIMENTS)
    parser.add_argument("--modalities", nargs="+", choices=("text", "image"), default=("text", "image"))
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--sample", type=int, help="Measure only a seeded random sample of this many pairs.")
    parser.add_argument("--export", type=Path, help="Write the split's results to this JSON Lines file.")
    options = parser.parse_args(arguments)
    for modality in options.modalities:
        base = prepare_base(modality, options.cache)
        specs = list_working_pairs(options, modality, base)
        random.Random(0).shuffle(specs)
        for experiment in options.experiments:
            for spec in specs[: options.sample]:
                run_experiment(options, experiment, spec, base)
        print_summary(options.cache / options.split, modality)
    if options.export:
        export_results(options.cache / options.split, options.export)


if __name__ == "__main__":
    main()
