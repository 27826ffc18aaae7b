"""Reads the metadata and the tensors of an untrusted GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lorascope.adapters.file_types import detect_file_type
from lorascope.errors import LorascopeError, summarise_error

if TYPE_CHECKING:
    import gguf
    from torch import Tensor

MAX_SEARCHED_BYTES = 4 << 20
MAX_HEADER_READS = 200_000
STRING_TYPE = 8
# The encoded entry `general.type = "adapter"`, in either byte order.
_ADAPTER_ENTRIES = [
    b"general.type" + STRING_TYPE.to_bytes(4, order) + len("adapter").to_bytes(8, order) + b"adapter"
    for order in ("little", "big")
]


def _open_reader(path: Path) -> gguf.GGUFReader:
    import gguf

    class BoundedReader(gguf.GGUFReader):
        """`GGUFReader` iterates over any array length that a file claims, even past the end of the file."""

        _read_count = 0

        def _get(self, *arguments: Any, **options: Any) -> Any:
            self._read_count += 1
            if self._read_count > MAX_HEADER_READS:
                raise ValueError(f"its header has over {MAX_HEADER_READS:,} values")
            return super()._get(*arguments, **options)

    return BoundedReader(path)


def is_gguf_adapter(path: Path) -> bool:
    """Return True if `path` declares itself an adapter. A whole model's header takes many seconds to parse."""
    if detect_file_type(path) != "gguf":
        return False
    with path.open("rb") as stream:
        header = stream.read(MAX_SEARCHED_BYTES)
    return any(entry in header for entry in _ADAPTER_ENTRIES)


class GgufFile:
    """The file `path`. `metadata` is read at once, and the tensors on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors():
            self._reader = _open_reader(path)
            self.metadata = {key: field.contents() for key, field in self._reader.fields.items()}
            self._validate_layout()

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name. fp16 is kept, and every other type is converted to fp32."""
        import torch

        with self._translate_errors():
            return {tensor.name: torch.from_numpy(_copy_values(tensor)) for tensor in self._reader.tensors}

    def _validate_layout(self) -> None:
        import gguf

        reader = self._reader
        if reader.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        # llama.cpp compares keys as C strings, so it would take such a key for a shorter one.
        if any("\0" in key for key in self.metadata):
            raise ValueError("a metadata key holds a null character")
        offset = int(reader.data_offset)
        for tensor in reader.tensors:
            if tensor.data_offset != offset:
                raise ValueError(f"the tensor {tensor.name} does not follow the previous one")
            offset += gguf.GGUFWriter.ggml_pad(int(tensor.n_bytes), int(reader.alignment))
        if len(reader.data) > offset:
            raise ValueError("it has data after its last tensor")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # A damaged header can raise anything.
            raise LorascopeError(
                f"{self.path} cannot be read as GGUF ({summarise_error(error)}); download it again, or convert it "
                "again with llama.cpp's convert_lora_to_gguf.py."
            ) from error


def _copy_values(tensor: gguf.ReaderTensor) -> np.ndarray:
    import gguf

    if tensor.tensor_type == gguf.GGMLQuantizationType.F16:
        return np.array(tensor.data, dtype=np.float16)
    return np.array(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=np.float32)
