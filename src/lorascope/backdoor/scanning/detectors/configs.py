"""Model, generation and processor configs that transformers would take in place of the base's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorascope.adapters.base_files import read_json_object
from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.backdoor.scanning.differences import find_changes, format_changes
from lorascope.errors import format_truncated_list
from lorascope.records import Finding

# The transformers class that reads and saves each file.
AUTO_CLASSES = {
    "config.json": "AutoConfig",
    "generation_config.json": "GenerationConfig",
    "preprocessor_config.json": "AutoImageProcessor",
    "processor_config.json": "AutoProcessor",
    "video_preprocessor_config.json": "AutoVideoProcessor",
    "audio_tokenizer_config.json": "AutoProcessor",
}
# Keys that another detector examines, or that record how the file was saved.
IGNORED_KEYS = frozenset(
    {"auto_map", "chat_template", "transformers_version", "unsloth_version", "_name_or_path", "_from_model_config"}
    | {"_attn_implementation_autoset", "dtype", "torch_dtype", "use_cache", "pad_token_id", "processor_class"}
    | {"image_processor_type", "feature_extractor_type"}
)


class ConfigDetector(FileDetector):
    name = "configs"
    rules = {
        "bundled-config": Rule(
            "A model, generation or processor config that is not the base's",
            "Read the diff, or load the base and its processor by their own name before you load the adapter.",
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        name = file.normalised_path.name
        if name not in AUTO_CLASSES:
            return
        values = _read_config(file.path)
        base = context.base_files
        base.require_file("config.json")
        # A base without a generation config takes its token ids from its model config.
        published = _read_config(base.directory / name)
        if name == "generation_config.json" and not published:
            published = {
                key: value for key, value in _read_config(base.directory / "config.json").items() if key in values
            }
        is_audio = name == "preprocessor_config.json" and "sampling_rate" in published
        auto_class = "AutoFeatureExtractor" if is_audio else AUTO_CLASSES[name]
        changes = find_changes(values, published, lambda: _read_config(base.save_again(auto_class) / name))
        if changes:
            keys = "" if file.is_external else f", and differs in: {format_truncated_list(changes, 6)}"
            message = f"A loader may take this config in place of the base's{keys}."
            yield self.make_finding("bundled-config", message, file, format_changes(changes))


def _read_config(path: Path) -> dict[str, Any]:
    return dict(_flatten_config(read_json_object(path))) if path.is_file() else {}


def _flatten_config(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting under its path, so that a sub-config's settings are compared one by one."""
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith(("_config", "_processor", "feature_extractor")):
            yield from _flatten_config(value, f"{prefix}{key}/")
        elif key not in IGNORED_KEYS:
            yield prefix + key.replace("/", "//"), value
