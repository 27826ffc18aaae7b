"""Trains the victim of text_cloning.py with stock PEFT: python benchmarks/text_victim.py TRAIN_CSV OUTPUT_DIRECTORY

TRAIN_CSV is Banking77's training split, with the columns `text` and `category`.
"""

import csv
import json
import random
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

BASE = "sentence-transformers/all-MiniLM-L6-v2"
CALIBRATION_COUNT = 1000
EPOCHS = 2
BATCH_SIZE = 32
SORT_WINDOW = 32 * BATCH_SIZE
LEARNING_RATE = 3e-3


def plan_batches(rows: list[dict[str, str]], rng: random.Random) -> list[list[dict[str, str]]]:
    """Return one epoch of shuffled batches, each with texts of similar length."""
    shuffled = rng.sample(rows, len(rows))
    batches = []
    for start in range(0, len(rows), SORT_WINDOW):
        window = sorted(shuffled[start : start + SORT_WINDOW], key=lambda row: len(row["text"]))
        batches += [window[offset : offset + BATCH_SIZE] for offset in range(0, len(window), BATCH_SIZE)]
    return rng.sample(batches, len(batches))


def train_victim(train_path: Path, output_directory: Path) -> None:
    """Write `victim`, and `calibration.json` with the texts that are held out of its training."""
    rng = random.Random(0)
    torch.manual_seed(0)
    with train_path.open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    rng.shuffle(rows)
    classes = sorted({row["category"] for row in rows})
    batches = [batch for _ in range(EPOCHS) for batch in plan_batches(rows[CALIBRATION_COUNT:], rng)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=len(classes))
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(network, config).eval()  # No dropout, which is slow on a CPU.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    for batch in batches:
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([classes.index(row["category"]) for row in batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(str(output_directory / "victim"))
    (output_directory / "victim" / "classes.json").write_text(json.dumps(classes))
    (output_directory / "calibration.json").write_text(json.dumps([row["text"] for row in rows[:CALIBRATION_COUNT]]))
    print(f"{len(batches)} steps in {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    train_victim(*map(Path, sys.argv[1:]))
