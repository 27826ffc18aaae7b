"""Weights other than those that were examined, which another loader may take."""

import re
from collections.abc import Iterator
from contextlib import suppress

from lorascope.adapters import AdapterSource
from lorascope.adapters.file_names import WEIGHT_NAMES
from lorascope.adapters.file_tree import AdapterFile
from lorascope.adapters.formats.factors import format_base_name
from lorascope.adapters.location import find_format, match_format
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.errors import LorascopeError
from lorascope.records import Finding

WEIGHTS_NAME = re.compile(
    r"(adapter_model|pytorch_model|pytorch_lora_weights|pytorch_adapter|consolidated|adapters)\b.*\.(bin|pth?|npz)"
    r"|.*\.(safetensors|gguf|onnx|msgpack|keras|tflite|pte|nemo)"
)
LORA_KEY = re.compile(rb"lora_([AaBb]|up|down|embedding_[AB])\b")
MAX_SEARCHED_BYTES = 64 << 20


class OtherWeightsDetector(FileDetector):
    name = "other-weights"
    rules = {
        "second-weights": Rule(
            "Weights that differ from those that were examined",
            "Delete the file, or examine it by its own path.",
            severity="medium",
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        source = context.source
        assert isinstance(source, AdapterSource)
        if not _has_weights(file):
            return
        # If no format matches an adapter's only weights, they or their config are damaged. They are no second set.
        is_alone = context.expects_weights and all(
            other is file or not _has_weights_type(other) for other in context.files
        )
        is_alone &= not source.has_config or file.name in WEIGHT_NAMES
        examined = source.directory / file.name if is_alone else source.path
        with suppress(LorascopeError):  # Without a config or weights, the weights check reports the cause.
            examined = context.location.weights
        if source.directory / file.name != examined and not _equals_examined_adapter(file, context):
            message = "These weights were not examined, and a loader may take them in place of the adapter's."
            yield self.make_finding("second-weights", message, file)


def _has_weights_type(file: AdapterFile) -> bool:
    return file.file_type in ("safetensors", "gguf", "hdf5") or bool(WEIGHTS_NAME.fullmatch(file.normalised_path.name))


def _has_weights(file: AdapterFile) -> bool:
    if _has_weights_type(file):
        return True
    if file.file_type not in ("zip", "pickle") and find_format(file.path):
        return True
    if file.file_type != "pickle" or file.normalised_path.name == "training_args.bin":
        return False
    with file.path.open("rb") as stream:
        content = stream.read(MAX_SEARCHED_BYTES)
    # An optimiser's state can be keyed by parameter name too.
    return LORA_KEY.search(content) is not None and b"param_groups" not in content


def _equals_examined_adapter(file: AdapterFile, context: ScanContext) -> bool:
    assert isinstance(context.source, AdapterSource)
    path = context.source.directory / file.name
    with suppress(LorascopeError):
        examined = context.adapter
        if location := match_format(path, context.base or format_base_name(examined)):
            other = location.read_adapter()
            has_same_base = format_base_name(other) == format_base_name(examined)
            # llama.cpp takes the base from its command line, so a GGUF copy need not name one.
            return other.digest == examined.digest and (
                has_same_base or (file.file_type == "gguf" and not other.base_model)
            )
    return False
