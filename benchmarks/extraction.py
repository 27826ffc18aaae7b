"""The auditor and the defences on a ViT-B victim: python benchmarks/extraction.py DATA WORK PART..."""

import argparse
import shutil
from pathlib import Path

import lorascope

BASE = "google/vit-base-patch16-224-in21k"
# The last two send few distinct images, selected from those that the others send.
ATTACK_VARIANTS = ["auditor", "auditor:use=top-class", "auditor:use=confident"]
ATTACK_VARIANTS += ["auditor:repeats=3,candidates=3", "auditor:repeats=3,candidates=3,augment=true"]


def copy_subset(source, target, per_class):
    if not target.exists():
        for directory in sorted(source.iterdir()):
            (target / directory.name).mkdir(parents=True)
            for file in sorted(directory.iterdir())[:per_class]:
                shutil.copy(file, target / directory.name)
    return target


def write_report(record, work, name):
    lorascope.render(record, work / f"{name}.md", overwrite=True)
    print((work / f"{name}.md").read_text(), flush=True)


def get_victim_options(data):
    return {"victim": data / "adapters/vit-flowers102", "test": data / "images/flowers102/test"}


def benchmark_pool(data, work):
    options = {"pool": data / "images/pool", "budget": 125, "steps": 2, "attacks": ["auditor", "probe"]}
    write_report(lorascope.extract(**get_victim_options(data), **options), work, "pool")


def benchmark_images(data, work):
    """Run an attacker who has five labelled images per class."""
    options = {
        "images": copy_subset(data / "images/flowers102/outside", work / "outside", 5),
        "budget": 250,
        "steps": 1,
    }
    write_report(lorascope.extract(**get_victim_options(data), defence="label-only", **options), work, "images")
    calibration = copy_subset(data / "images/flowers102/train", work / "calibration", 3)
    record = lorascope.defend(
        **get_victim_options(data), calibration=calibration, defences=["gate"], attacks=ATTACK_VARIANTS[:2], **options
    )
    write_report(record, work, "images-gate")


def benchmark_defences(data, work):
    options = {"pool": data / "images/pool", "budget": 1250, "steps": 1, "attacks": ATTACK_VARIANTS}
    calibration = copy_subset(data / "images/flowers102/train", work / "calibration", 3)
    write_report(lorascope.defend(**get_victim_options(data), calibration=calibration, **options), work, "defences")


if __name__ == "__main__":
    parts = {
        "pool": benchmark_pool,
        "images": benchmark_images,
        "defences": benchmark_defences,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](options.data, options.work)
