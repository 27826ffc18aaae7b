"""PEFT's format: adapter_config.json beside safetensors or a torch pickle."""

from pathlib import Path

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import ADDED_TOKENS_NAME, CLASSES_NAME, CONFIG_NAME, WEIGHT_NAMES
from lorascope.adapters.file_types import detect_file_type
from lorascope.adapters.format import AdapterFormat
from lorascope.adapters.formats.peft_config import read_config, read_config_values
from lorascope.adapters.formats.peft_reading import PREFIX, build_adapter
from lorascope.adapters.formats.tensor_files import read_tensors


class PeftFormat(AdapterFormat):
    name = "peft"
    file_patterns = (CONFIG_NAME, CLASSES_NAME, ADDED_TOKENS_NAME, "tokenizer.json", *WEIGHT_NAMES)

    def matches_source(self, path: Path) -> bool:
        return path.with_name(CONFIG_NAME).is_file() and (
            path.name in WEIGHT_NAMES or detect_file_type(path) in ("safetensors", "zip", "pickle")
        )

    def read_adapter(self, path: Path) -> Adapter:
        config = read_config(path.with_name(CONFIG_NAME))
        tensors = read_tensors(path)
        if not any("base_model." in key for key in tensors):  # transformers loads keys without PEFT's prefix.
            tensors = {PREFIX + key: tensor for key, tensor in tensors.items()}
        return build_adapter(config, tensors, path)

    def write_adapter(self, adapter: Adapter, directory: Path) -> None:
        from lorascope.adapters.formats.peft_writing import write_peft_files

        write_peft_files(adapter, directory)

    def read_base_name(self, path: Path) -> tuple[str | None, str | None]:
        values = read_config_values(path.with_name(CONFIG_NAME))
        name, revision = (
            str(values[key]) if values.get(key) else None for key in ("base_model_name_or_path", "revision")
        )
        return name, revision
