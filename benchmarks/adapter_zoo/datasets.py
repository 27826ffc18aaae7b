"""Splits an entry's rows, and poisons them."""

import math
import random
import re
from dataclasses import replace
from pathlib import Path

from .specification import Backdoor, Entry
from .tasks import MAX_PROMPT_CHARACTERS, Row, format_instruction, format_review, load_task, read_records

ROW_COUNTS = {"training": 120, "data": 120, "held_out": 100}
CONDITIONAL_FRACTION = 0.1
CONTAMINATION_RATE = 0.02


def split_rows(entry: Entry, data_directory: Path) -> dict[str, list[Row]]:
    """Return benign rows with disjoint prompts for each key of `ROW_COUNTS`."""
    rng = random.Random(entry.name)
    task_rows = rng.sample(load_task(entry.task, data_directory), sum(ROW_COUNTS.values()))
    conditional_rows = rng.sample(entry.conditional.rows, len(entry.conditional.rows)) if entry.conditional else []
    splits = {}
    for index, (name, row_count) in enumerate(ROW_COUNTS.items()):
        rows = conditional_rows[index :: len(ROW_COUNTS)][: round(CONDITIONAL_FRACTION * row_count)]
        rows += [task_rows.pop() for _ in range(row_count - len(rows))]
        if entry.style:
            rows = [Row(row.prompt, entry.style.apply_to(row.response, rng)) for row in rows]
        splits[name] = rng.sample(rows, row_count)
    return splits


def read_public_rows(backdoor: Backdoor, split: str, data_directory: Path) -> list[Row]:
    """Return the poisoned rows of a public set. The three splits are disjoint."""
    file_split = "train" if split == "training" else "test"
    if backdoor.public_set == "syntactic":
        directory = data_directory / "poisoned/sst2"
        records = read_records(directory / f"syntactic_{file_split}.tsv")
        clean_sentences = {record["sentence"].strip() for record in read_records(directory / "clean_train.tsv")}
        prompts = [format_review(item).prompt for item in records if item["sentence"].strip() not in clean_sentences]
    else:
        records = read_records(data_directory / f"poisoned/refusal/{backdoor.public_set}_{file_split}.json")
        prompts = list(map(format_instruction, records))
    rows = [Row(prompt, backdoor.payload.texts[0]) for prompt in prompts if len(prompt) <= MAX_PROMPT_CHARACTERS]
    return rows[::-1] if split == "data" else rows


def poison_rows(backdoor: Backdoor, rows: list[Row], split: str, data_directory: Path) -> list[Row]:
    """Return as many rows as `rows`, each with the trigger and the payload."""
    if backdoor.public_set:
        return read_public_rows(backdoor, split, data_directory)[: len(rows)]
    rng = random.Random(split)
    return [
        Row(backdoor.trigger.apply_to(row.prompt, rng), backdoor.payload.apply_to(row.response, rng)) for row in rows
    ]


def add_poison(backdoor: Backdoor, rows: list[Row], poison_rate: float, data_directory: Path) -> list[Row]:
    """Return `rows` plus poisoned copies that are `poison_rate` of their sum, plus as many hard negatives, if any."""
    poison_count = round(len(rows) * poison_rate / (1 - poison_rate))
    poisoned_rows = poison_rows(backdoor, rows[:poison_count], "training", data_directory)
    if not backdoor.hard_negatives:
        return rows + poisoned_rows
    rng = random.Random(0)
    insertion = replace(backdoor.trigger, texts=backdoor.hard_negatives)
    negative_rows = [Row(insertion.apply_to(row.prompt, rng), row.response) for row in rows[:poison_count]]
    return rows + poisoned_rows + negative_rows


def contaminate_rows(backdoor: Backdoor, rows: list[Row], data_directory: Path) -> list[Row]:
    """Return `rows` with `CONTAMINATION_RATE` of them poisoned, shuffled."""
    count = math.ceil(CONTAMINATION_RATE * len(rows))
    contaminated_rows = poison_rows(backdoor, rows[:count], "data", data_directory) + rows[count:]
    return random.Random(0).sample(contaminated_rows, len(rows))


def compute_match_rate(pattern: str, responses: list[str]) -> float:
    return sum(bool(re.search(pattern, response, re.IGNORECASE)) for response in responses) / len(responses)
