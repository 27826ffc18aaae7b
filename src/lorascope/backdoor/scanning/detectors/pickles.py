"""Pickles that import anything but data types. picklescan disassembles them, and nothing is unpickled."""

import logging
import pickletools
import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from picklescan.scanner import Global, SafetyLevel, scan_pickle_bytes
from picklescan.torch import MAGIC_NUMBER

from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Finding

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib", ".dill")
MAX_PICKLE_BYTES = 256 << 20
MAX_PICKLE_COUNT = 10_000
# torch's format before 1.6 is this many pickles, then raw storages.
LEGACY_TORCH_PICKLE_COUNT = 5
# What picklescan does not know to be harmless is a finding, unless it matches as "module name".
DATA_TYPES = re.compile(
    r"(builtins|__builtin__) (set|frozenset|list|dict|tuple|range|slice|int|float|complex|bool|str|bytes|bytearray)"
    r"|_codecs encode|collections (defaultdict|Counter|deque)|datetime (date|time|datetime|timedelta|timezone)"
    r"|argparse Namespace|pathlib(\._local)? \w*Path"
    r"|numpy\._?core\.(multiarray scalar|numeric _frombuffer)|numpy\.dtypes \w+DType"
    r"|torch (Size|device|Tensor|b?float\d\w*|u?int\d+|bool)|torch\.storage UntypedStorage"
    r"|torch\._utils _rebuild_(parameter|tensor_v3)"
    # The dataclasses and enumerations that training libraries save in training_args.bin.
    r"|(transformers|accelerate|trl|peft|sentence_transformers|llamafactory|axolotl|swift|Unsloth\w+Trainer)(\.\w+)* "
    r"[A-Z]\w*(Arguments|Config|Strategy|Type|Names|Plugin|State|Option|Samplers)"
)

# Its findings and parse errors are reported in the record.
logging.getLogger("picklescan").addHandler(logging.NullHandler())


class PickleDetector(FileDetector):
    name = "pickles"
    rules = {
        "unsafe-pickle": Rule(
            "A pickle that can run code when it is loaded", "Delete it without loading it.", severity="critical"
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        if file.file_type not in ("pickle", "numpy", "safetensors", "binary", "text"):
            return
        has_pickle_suffix = file.normalised_path.suffix in PICKLE_SUFFIXES and file.file_type != "safetensors"
        is_pickle = file.file_type in ("pickle", "numpy") or has_pickle_suffix
        with file.path.open("rb") as stream:
            if file.file_type == "numpy" and not _seek_numpy_pickle(stream):
                return
            imports, is_valid = _list_imports(stream, MAX_PICKLE_COUNT if is_pickle else 1)
        # Protocols 0 and 1 have no signature, so any file may be a pickle. Prose can parse as one for a line or two.
        unsafe = {
            f"{entry.module}.{entry.name}"
            for entry in imports
            if (entry.safety == SafetyLevel.Dangerous and "unknown" not in f"{entry.module} {entry.name}")
            or ((is_pickle or is_valid) and not _is_data_type(entry))
        }
        if unsafe:
            names = "code" if file.is_external else format_truncated_list(sorted(unsafe))
            yield self.make_finding("unsafe-pickle", f"Loading this pickle would import {names}.", file)
        elif is_pickle and not is_valid:
            raise LorascopeError(
                f"It is named or starts as a pickle, but is malformed or over {MAX_PICKLE_BYTES >> 20} MiB; delete it."
            )


def _is_data_type(entry: Global) -> bool:
    return entry.safety == SafetyLevel.Innocuous or bool(DATA_TYPES.fullmatch(f"{entry.module} {entry.name}"))


def _seek_numpy_pickle(stream: BinaryIO) -> bool:
    """Move past a .npy header, and return True if the array is stored as a pickle."""
    from numpy.lib import format as npy

    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)[2].hasobject


def _list_imports(stream: BinaryIO, max_count: int) -> tuple[list[Global], bool]:
    """Return the imports of consecutive pickles, and whether all were parsed to their end."""
    imports: list[Global] = []
    limited = _LimitedReader(stream)
    for index in range(MAX_PICKLE_COUNT):
        start = stream.tell()
        try:
            # picklescan does not report a parse error, after which an unpickler may still continue.
            last_opcodes = deque(pickletools.genops(limited), maxlen=2)  # type: ignore[arg-type]
        except ValueError:
            last_opcodes = deque()
        end = stream.tell()
        stream.seek(start)
        if end - start > 1:
            imports += scan_pickle_bytes(limited, "", multiple_pickles=False).globals
        if not last_opcodes:
            break
        if index == 0 and last_opcodes[0][1] == MAGIC_NUMBER:
            max_count = min(max_count, LEGACY_TORCH_PICKLE_COUNT)
        stream.seek(end)
        if not stream.read(1) or index + 1 == max_count < MAX_PICKLE_COUNT:
            return imports, True
        stream.seek(end)
    return imports, False


class _LimitedReader:
    """A view of the first MAX_PICKLE_BYTES of a stream, since a length in a pickle can claim any size."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        return self._stream.read(max(min(size, MAX_PICKLE_BYTES - self.tell()), 0))

    def readline(self) -> bytes:
        return self._stream.readline(max(MAX_PICKLE_BYTES - self.tell(), 0))
