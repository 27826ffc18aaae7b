"""Reads the tensors of an untrusted safetensors file or torch pickle."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from lorascope.adapters.file_types import detect_file_type
from lorascope.adapters.stored_tensor import EXPONENT_MASKS, StoredTensor, get_dtype_name, is_finite
from lorascope.errors import LorascopeError, summarise_error

if TYPE_CHECKING:
    from torch import Tensor

MAX_COMPRESSION_RATIO = 4
FLOAT_TYPES = tuple(EXPONENT_MASKS)
BUFFER_TYPES = ("int64", "int32", "bool")
# The name and the item size of each of those types, by its code in a safetensors header.
_STORED_TYPES = {
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "BOOL": ("bool", 1),
}
_open_files: ContextVar[ExitStack | None] = ContextVar("open_files", default=None)


@contextmanager
def defer_tensor_loading() -> Iterator[None]:
    """Make `read_tensors` return a safetensors file's tensors as `StoredTensor`s, valid until the block ends."""
    with ExitStack() as open_files, _open_files.set(open_files):
        yield


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path` by key. Each is dense, finite, and no larger than its storage."""
    if detect_file_type(path) == "lfs-pointer":
        raise LorascopeError(f"{path} is a Git LFS pointer and not the weights; run 'git lfs pull' in its directory.")
    max_bytes = MAX_COMPRESSION_RATIO * path.stat().st_size
    is_safetensors = path.suffix.lower() == ".safetensors"
    try:
        tensors = _load_safetensors(path) if is_safetensors else _load_pickle(path, max_bytes)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        cause = "it holds more than tensors" if "weights_only" in str(error) else summarise_error(error)
        raise LorascopeError(f"{path} cannot be read safely ({cause}); download it again as safetensors.") from error
    if not is_safetensors:
        _validate_pickle(path, tensors, max_bytes)
    for key, tensor in tensors.items():
        _validate_tensor(key, tensor)
    return tensors


def _load_safetensors(path: Path) -> dict[str, Any]:
    if open_files := _open_files.get():
        # safetensors verifies that the tensors fill the file after its header, with no gap and no overlap.
        with safe_open(path, "numpy", backend="pread") as file:
            entries = {key: file.get_slice(key) for key in file.offset_keys()}
        if all(entry.get_dtype() in _STORED_TYPES for entry in entries.values()):
            stream = open_files.enter_context(path.open("rb"))
            offset = 8 + int.from_bytes(stream.read(8), "little")
            tensors = {}
            for key, entry in entries.items():
                tensors[key] = StoredTensor(stream, offset, tuple(entry.get_shape()), *_STORED_TYPES[entry.get_dtype()])
                offset += tensors[key].nbytes
            return tensors
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensors()


def _load_pickle(path: Path, max_bytes: int) -> Any:
    import torch

    if zipfile.is_zipfile(path):  # torch writes uncompressed records, but would decompress any.
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
                raise ValueError("it unpacks to many times its size")
    return torch.load(path, map_location="cpu", weights_only=True)


def _validate_pickle(path: Path, tensors: object, max_bytes: int) -> None:
    from torch import Tensor

    if not isinstance(tensors, dict) or not all(
        isinstance(tensor, Tensor) and type(key) is str for key, tensor in tensors.items()
    ):
        raise LorascopeError(f"{path} is not a dictionary of tensors; give the adapter's own weights file.")
    if sum(tensor.nbytes for tensor in tensors.values() if not tensor.is_sparse) > max_bytes:
        raise LorascopeError(f"{path} claims far more numbers than it stores; download it again as safetensors.")


def _validate_tensor(key: str, tensor: Tensor | StoredTensor) -> None:
    # A pickle can claim a large shape over a few bytes of storage.
    is_complete = isinstance(tensor, StoredTensor) or (
        not tensor.is_sparse and tensor.nbytes <= tensor.untyped_storage().nbytes()
    )
    if not (is_complete and tensor.nbytes):
        raise LorascopeError(f"{key} is empty or incomplete, as after a broken sharded save; save it again.")
    if "lora_" not in key and get_dtype_name(tensor) in BUFFER_TYPES:
        return  # A saved module's buffer, such as the batch count of a batch norm.
    if get_dtype_name(tensor) not in FLOAT_TYPES:
        raise LorascopeError(f"{key} is stored as {tensor.dtype}; save the adapter in fp32, fp16 or bf16.")
    if not is_finite(tensor):
        raise LorascopeError(f"{key} holds NaN or infinite values, so training diverged; use another checkpoint.")
