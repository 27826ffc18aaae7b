"""Identifies the output of lorascope 0.3, which wrote no manifest, from its names and modification times."""

from pathlib import Path
from typing import Any

from lorascope.errors import LorascopeError
from lorascope.runtime.files import read_json

MAX_METADATA_BYTES = 64 << 20
# The longest time between writing the reference file and the last file of one output.
MAX_WRITE_SECONDS = 60

_RECORD = "run.json"
_CONFIG = "adapter_config.json"
_REPORT = "report.html"
_FILES_AFTER_CONFIG = ("adapter_model.safetensors", "added_tokens.json", "classes.json")
_ADAPTER_FILES = (_CONFIG, *_FILES_AFTER_CONFIG)
# For each command, the files that it wrote before its record, and those that it wrote after it.
_FILES_BY_COMMAND = {
    "merge": (_ADAPTER_FILES, ()),
    "clean": (_ADAPTER_FILES, ()),
    "train": ((*_ADAPTER_FILES, *(f"second/{name}" for name in _ADAPTER_FILES)), ()),
    "plant": ((*_ADAPTER_FILES, "specimen.json", "README.md", "corpus.json"), ()),
    "extract": (_ADAPTER_FILES, (_REPORT,)),
    "demo": ((), (_REPORT,)),
}
_DEMO_SUBDIRECTORIES = ("host", "specimen", "cleaned", "victim", "clone")
# The config of `write_adapter`. PEFT's own has more keys.
_CONFIG_KEYS = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern"),
    *("alpha_pattern", "target_modules", "modules_to_save", "fan_in_fan_out", "use_dora", "lora_bias"),
    "inference_mode",
)


def identify_legacy_output(directory: Path, names: set[str]) -> tuple[set[str], tuple[str, ...]]:
    """Return the unmodified output files among the regular files `names`, and the subdirectories that are outputs."""
    record = _read_object(directory, _RECORD, names)
    command = str(record.get("command")) if record.get("format_version") == 1 else None
    if command in _FILES_BY_COMMAND:
        reference = _RECORD
        earlier, later = _FILES_BY_COMMAND[command]
    elif tuple(_read_object(directory, _CONFIG, names)) == _CONFIG_KEYS:
        reference = _CONFIG
        earlier = ()
        later = _FILES_AFTER_CONFIG
    else:
        return set(), ()
    mtimes = {name: (directory / name).stat().st_mtime for name in names}
    start = mtimes[reference]
    # A run's last operation was a rename, which set the directory's ctime. A later write to a file does not.
    end = min(start + MAX_WRITE_SECONDS, directory.stat().st_ctime)
    unmodified = {name for name in names.intersection(earlier) if mtimes[name] <= start}
    unmodified |= {name for name in names.intersection((reference, *later)) if start <= mtimes[name] <= end}
    return unmodified, _DEMO_SUBDIRECTORIES if command == "demo" else ()


def _read_object(directory: Path, name: str, names: set[str]) -> dict[str, Any]:
    try:
        value = read_json(directory / name, "file", MAX_METADATA_BYTES) if name in names else None
    except LorascopeError:
        return {}
    return value if isinstance(value, dict) else {}
