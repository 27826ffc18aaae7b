"""Whole tensors that PEFT would load over the base's weights, though the config does not declare them."""

from collections.abc import Iterator

from lorascope.adapters import Adapter, get_module_role
from lorascope.adapters.file_names import ADDED_TOKENS_NAME, CONFIG_NAME
from lorascope.adapters.formats.peft_config import read_config
from lorascope.adapters.names import TOKEN_INDICES, TOKEN_ROWS, split_tensor_key
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import Detector, Rule
from lorascope.errors import format_truncated_list
from lorascope.records import Finding


class UndeclaredTensorDetector(Detector):
    name = "undeclared-tensors"
    required_access = "weights"
    rules = {
        "undeclared-tensor": Rule(
            "A tensor that the config does not declare", "Ask the author why it is there before you use the adapter."
        )
    }

    def detect_backdoors(self, context: ScanContext) -> Iterator[Finding]:
        adapter = context.adapter
        if isinstance(context.source, Adapter) or context.location.format.name != "peft":
            return
        directory = context.location.directory
        config = read_config(directory / CONFIG_NAME)
        # PEFT saves embeddings unasked when they are targeted or resized, and a tokenizer accompanies a resize.
        has_tokenizer = any((directory / name).is_file() for name in ("tokenizer_config.json", ADDED_TOKENS_NAME))

        def is_declared(key: str) -> bool:
            path, parameter = split_tensor_key(key)
            return (
                any(key.startswith(f"{module}.") for module in adapter.saved_modules)
                or parameter in (TOKEN_ROWS, TOKEN_INDICES)
                or (parameter == "bias" and config.bias != "none")
                or (get_module_role(path) in ("embedding", "head") and (has_tokenizer or path in adapter.updates))
            )

        if keys := [key for key in adapter.replacements if not is_declared(key)]:
            message = f"PEFT would load {format_truncated_list(keys)} over the base's weights, with no config entry."
            finding = self.make_finding("undeclared-tensor", message)
            yield finding.model_copy(update={"file": context.location.weights.name})
