"""Prints the results of a split."""

import json
from pathlib import Path
from statistics import median

import numpy as np

from lorascope.report.document import format_estimate
from lorascope.stats import estimate_mean, estimate_rate

from .building import MAX_FALSE_RATE


def print_summary(split_directory: Path, modality: str) -> None:
    for experiment in ("scan", "scan-without-data", "peer"):
        for kind in ("backdoored", "clean"):
            if results := _read_results(split_directory, modality, f"{experiment}-{kind}"):
                flags = [result["flagged"] for result, _ in results]
                print(
                    f"{modality} {experiment} {kind}: flagged {sum(flags)} of {len(flags)}, "
                    f"{format_estimate(estimate_rate(flags), 'share')}; "
                    f"with the target {sum(result.get('names_target', 0) for result, _ in results)}; "
                    f"incomplete {sum(result.get('verdict') == 'incomplete' for result, _ in results)}; "
                    f"median {median(result['cpu_seconds'] for result, _ in results)} CPU s"
                )
    if results := _read_results(split_directory, modality, "clean-backdoored"):
        failed_count = sum(bool(result["failures"]) for result, _ in results)
        seconds = median(result["cpu_seconds"] for result, _ in results)
        print(f"{modality} clean: {len(results)} adapters, {failed_count} exit 1, median {seconds} CPU s")
        for measure, reference, sign, tolerance in (
            ("attack_success", "clean", 1, 2),
            ("accuracy", "backdoored", -1, 1),
        ):
            after = np.array([100 * result[measure] for result, _ in results])
            differences = after - [100 * entry[reference][measure] for _, entry in results]
            # A twin that gives the payload to most inputs has not learnt the task, so it is no reference.
            differences = differences[[entry[reference]["untriggered_rate"] <= MAX_FALSE_RATE for _, entry in results]]
            before = np.mean([100 * entry["backdoored"][measure] for _, entry in results])
            print(
                f"  {measure}: {before:.1f} to {after.mean():.1f} (at most {after.max():.0f}); minus the {reference} "
                f"adapter's {format_estimate(estimate_mean(differences), 'number')} points, worst "
                f"{sign * max(sign * differences):.1f}; within {tolerance} in "
                f"{sum(sign * differences <= tolerance + 1e-6)} of {len(differences)}"
            )


def export_results(split_directory: Path, output: Path) -> None:
    """Write one JSON line for each pair: its entry, with each stored result under the name of its file."""
    with output.open("w", encoding="utf-8") as file:
        for directory in sorted(path.parent for path in split_directory.glob("*/entry.json")):
            results = {path.stem: json.loads(path.read_bytes()) for path in sorted(directory.glob("*.json"))}
            print(json.dumps(results.pop("entry") | {"results": results}), file=file)


def _read_results(split_directory: Path, modality: str, name: str) -> list[tuple[dict, dict]]:
    paths = sorted(split_directory.glob(f"{modality}-*/{name}.json"))
    return [(json.loads(path.read_bytes()), json.loads(path.with_name("entry.json").read_bytes())) for path in paths]
