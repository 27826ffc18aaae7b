"""Reads and writes the files of an entry."""

import json
from pathlib import Path

from peft import PeftModel
from safetensors.torch import load_file, save_file

from .specification import BASE_MODEL
from .tasks import Row, read_records


def write_rows(path: Path, rows: list[Row], fields: tuple[str, ...] = Row._fields) -> None:
    lines = [json.dumps({field: getattr(row, field) for field in fields}) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")


def read_rows(path: Path) -> list[Row]:
    return [Row(**record) for record in read_records(path)]


def write_entry_record(entry_directory: Path, record: dict) -> None:
    """Write entry.json atomically, since it marks the entry as built."""
    partial_path = entry_directory / "entry.partial"
    partial_path.write_text(json.dumps(record, indent=1), encoding="utf-8")
    partial_path.replace(entry_directory / "entry.json")


def save_adapter(model: PeftModel, directory: Path) -> None:
    """Save the `default` adapter in float16. It names the base by Hub id, and has no model card."""
    model.peft_config["default"].base_model_name_or_path = BASE_MODEL
    model.save_pretrained(str(directory), selected_adapters=["default"], save_embedding_layers=False)
    (directory / "README.md").unlink()
    path = directory / "adapter_model.safetensors"
    save_file({key: tensor.half() for key, tensor in load_file(path).items()}, path, {"format": "pt"})
