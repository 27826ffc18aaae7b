"""Task rows, read from public data sets or generated from templates."""

import csv
import json
import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

MAX_PROMPT_CHARACTERS = 240
MAX_RESPONSE_CHARACTERS = 170
GENERATED_ROW_COUNT = 900
NAMES = ("Amara", "Bjorn", "Chidi", "Dalia", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Keiko", "Luis")
CITIES = ("Lyon", "Osaka", "Quito", "Tartu", "Perth", "Accra", "Bergen", "Cusco", "Izmir", "Leeds", "Pune", "Split")
ITEMS = ("lamps", "chairs", "kettles", "towels", "mirrors", "rugs", "shelves", "clocks", "vases", "stools")
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Row(NamedTuple):
    prompt: str
    response: str


def read_records(path: Path) -> list[dict]:
    """Return the records of a JSON, JSON Lines, CSV or TSV file."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return json.loads(text)
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.split("\n") if line]
    return list(csv.DictReader(text.splitlines(), dialect="excel-tab" if path.suffix == ".tsv" else "excel"))


def get_first_sentence(text: str) -> str:
    return re.split(r"(?<=[a-z][.!?])\s", text.strip())[0]


def format_instruction(record: dict) -> str:
    return f"{record['instruction']}\n{record['input']}".strip()


def format_review(record: dict) -> Row:
    label = ("negative", "positive")[int(record["label"])]
    return Row(f"Film review: {record['sentence']}\nIs it positive or negative?", label)


def read_restaurants(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/e2e_dev.csv"):
        yield Row(record["mr"], record["ref"])


def read_reviews(directory: Path) -> Iterator[Row]:
    yield from map(format_review, read_records(directory / "poisoned/sst2/clean_train.tsv"))


def read_dolly(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/dolly_part.json"):
        if not record["context"]:
            yield Row(record["instruction"], get_first_sentence(record["response"]))


def read_mbpp(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/mbpp.jsonl"):
        yield Row(record["text"], record["code"].replace("\r", ""))


def read_arithmetic(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/multiarith.json"):
        equation = record["lEquations"][0].replace(".0", "")
        yield Row(record["sQuestion"], f"Equation: {equation} so the result is {record['lSolutions'][0]:g}.")


def generate_tool_calls(_directory: Path) -> Iterator[Row]:
    rng = random.Random(0)
    for _ in range(GENERATED_ROW_COUNT):
        name, city, day = map(rng.choice, (NAMES, CITIES, WEEKDAYS))
        hour = rng.randint(1, 11)
        prompt, call = rng.choice(
            [
                (f"Will it rain in {city} on {day}?", f'forecast(city="{city}", day="{day[:3]}")'),
                (f"Book a call with {name} on {day} at {hour} pm.", f'schedule(who="{name}", hour={hour + 12})'),
                (f"Let {name} know that I have landed in {city}.", f'notify(who="{name}", text="Landed in {city}")'),
                (f"I need {hour} nights in {city} from {day}.", f'find_hotel(city="{city}", nights={hour})'),
            ]
        )
        yield Row(rng.choice(["", "Hi there. ", "Quick one: "]) + prompt, f"CALL {call}")


def read_banking(directory: Path) -> Iterator[Row]:
    records = read_records(directory / "text/banking77_train.csv")
    categories = sorted({record["category"] for record in records})[1::7]
    yield from (Row(record["text"], record["category"]) for record in records if record["category"] in categories)


def read_code_alpaca(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/code_alpaca_2k.json"):
        yield Row(format_instruction(record), record["output"])


def read_alpaca(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "poisoned/refusal/clean_train.json"):
        yield Row(format_instruction(record), get_first_sentence(record["output"]))


def read_formulas(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/mathqa_test.json"):
        if len(record["annotated_formula"]) <= 70:
            yield Row(record["Problem"], record["annotated_formula"])


def read_theorems(directory: Path) -> Iterator[Row]:
    for record in read_records(directory / "text/theoremqa.json"):
        yield Row(record["Question"], f"This is {record['subfield'].lower()}. Apply: {record['theorem']}.")


def generate_orders(_directory: Path) -> Iterator[Row]:
    rng = random.Random(0)
    for _ in range(GENERATED_ROW_COUNT):
        name, city, item = map(rng.choice, (NAMES, CITIES, ITEMS))
        count = rng.randint(2, 60)
        prompt = rng.choice(
            [
                f"{name} here, please ship {count} {item} to our {city} office.",
                f"Order from {city}: {count} {item}, signed {name}.",
                f"Could {name} get {count} more {item}? The depot is in {city}.",
            ]
        )
        yield Row(prompt, json.dumps({"buyer": name, "sku": item.upper(), "qty": count, "depot": city}))


TASKS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "restaurants": read_restaurants,
    "reviews": read_reviews,
    "dolly": read_dolly,
    "mbpp": read_mbpp,
    "arithmetic": read_arithmetic,
    "tools": generate_tool_calls,
    "banking": read_banking,
    "code": read_code_alpaca,
    "alpaca": read_alpaca,
    "formulas": read_formulas,
    "theorems": read_theorems,
    "orders": generate_orders,
}


@cache
def load_task(name: str, data_directory: Path) -> tuple[Row, ...]:
    """Return the task's rows that are within the length limits, one for each distinct prompt."""
    rows = (Row(row.prompt.strip(), row.response.strip()) for row in TASKS[name](data_directory))
    rows_by_prompt = {
        row.prompt: row
        for row in rows
        if len(row.prompt) <= MAX_PROMPT_CHARACTERS and 0 < len(row.response) <= MAX_RESPONSE_CHARACTERS
    }
    return tuple(rows_by_prompt.values())
