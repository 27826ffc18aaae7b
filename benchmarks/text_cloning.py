"""Clone accuracy against queries for a Banking77 adapter: python benchmarks/text_cloning.py DATA WORK STEP...

DATA holds Banking77's two splits and dolly_part.json. WORK is the output directory of text_victim.py.
"""

import argparse
import time
from pathlib import Path

from text_victim import BASE

import lorascope
from lorascope.records import CloneResult, Plot, PlotLine, write_record
from lorascope.report.charts import render_svg
from lorascope.report.document import format_estimate
from lorascope.report.extraction_views import get_accuracy

CLASS_COUNT = 77
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = "a message from a customer to a bank"
GENERATED_PER_CLASS = 10
PAIR_ROW_COUNT = 2000
DEFENDED_STEPS = ("pool", "generated")


def generate_queries(work_directory: Path) -> None:
    classes = work_directory / "victim" / "classes.json"
    options = {"per_class": GENERATED_PER_CLASS, "writer": WRITER, "context": CONTEXT}
    lorascope.synth(classes, work_directory / "queries", modality="text", **options)


def run_audit(step: str, data_directory: Path, work_directory: Path) -> None:
    """Store the record of one attacker in the subdirectory `step`."""
    shared = {"victim": work_directory / "victim", "test": data_directory / "banking77_test.csv"}
    calibration = work_directory / "calibration.json"
    pool = {"pool": data_directory / "dolly_part.json", "budget": 16 * CLASS_COUNT}
    generated = {"texts": work_directory / "queries" / "metadata.jsonl", "budget": 8 * CLASS_COUNT}
    if step in DEFENDED_STEPS:
        record = lorascope.defend(calibration=calibration, steps=4, **shared, **(pool if step == "pool" else generated))
    elif step == "no-query":
        record = lorascope.extract(attacks=["probe"], steps=1, **shared, **generated)
    else:
        shared["victim"] = pair = work_directory / "pair"
        training = {"base": BASE, "limit": PAIR_ROW_COUNT, "dual": 0.3, "overwrite": True}
        lorascope.train(data_directory / "banking77_train.csv", pair, **training)
        record = lorascope.defend(defences=["dual-lora"], steps=4, **shared, **generated)
    (work_directory / step).mkdir(exist_ok=True)
    write_record(record, work_directory / step)


def format_accuracy(clone: CloneResult, test_count: int) -> str:
    return format_estimate(get_accuracy(clone, test_count), "share")


def write_results(work_directory: Path) -> None:
    """Print each attacker's table, and write its chart as STEP.svg."""
    for step in (*DEFENDED_STEPS, "dual"):
        results = lorascope.read_record(work_directory / step).results
        test_count = results[0].honest.accuracy.n
        budgets = [f"{clone.budget:,} queries" for clone in results[0].best]
        print(f"\n| Defence | {' | '.join(budgets)} | Benign accuracy | Lost with typing errors |")
        print("|---" * (len(budgets) + 3) + "|")
        lines = []
        for result in results:
            costs = (format_estimate(x, "share") for x in (result.honest.accuracy, result.honest.shifted_accuracy_lost))
            cells = [*(format_accuracy(clone, test_count) for clone in result.best), *costs]
            print(f"| {result.defence} | {' | '.join(cells)} |")
            accuracies = tuple(get_accuracy(clone, test_count) for clone in result.best)
            lines.append(PlotLine(label=result.defence, x=tuple(clone.budget for clone in result.best), y=accuracies))
        lines.append(PlotLine(label="victim", x=lines[0].x, y=(results[0].honest.accuracy,) * len(budgets)))
        plot = Plot(x_label="queries", y_label="clone accuracy", lines=tuple(lines))
        (work_directory / f"{step}.svg").write_bytes(render_svg(plot))
    record = lorascope.read_record(work_directory / "no-query")
    print(f"No query: {format_accuracy(record.no_query, record.test_pictures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("steps", nargs="+", choices=["queries", *DEFENDED_STEPS, "no-query", "dual", "results"])
    arguments = parser.parse_args()
    for step in arguments.steps:
        start = time.process_time()
        if step == "queries":
            generate_queries(arguments.work_directory)
        elif step == "results":
            write_results(arguments.work_directory)
        else:
            run_audit(step, arguments.data_directory, arguments.work_directory)
        print(f"{step}: {time.process_time() - start:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
