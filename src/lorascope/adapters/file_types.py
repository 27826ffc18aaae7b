"""Identifies a file by its first bytes."""

import re
from pathlib import Path
from typing import Literal

type FileType = Literal[
    "safetensors", "gguf", "hdf5", "zip", "tar", "gzip", "bz2", "xz", "zstd", "unsupported-archive",
    "pickle", "numpy", "executable", "script", "lfs-pointer", "binary", "text",
]  # fmt: skip

HEADER_BYTES = 4096
# The first match wins. A safetensors file starts with a length, which can look like any shorter signature.
_SIGNATURES: dict[FileType, bytes] = {
    "safetensors": rb".{4}\x00{4}[ \t\r\n]*\{",
    "gguf": rb"GGUF.\x00|algg|tjgg",
    "hdf5": rb"\x89HDF",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar[\x00 ]",
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "unsupported-archive": rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|!<arch>\n",
    "pickle": rb"\x80[\x00-\x05]",
    "numpy": rb"\x93NUMPY",
    # ELF, PE, Mach-O, universal binaries and Java classes, WebAssembly, and Python bytecode.
    "executable": rb"\x7fELF|MZ.{0,62}\x00|[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe|\x00asm|..\r\n[\x00-\x03]\x00{3}",
    "script": rb"(\xef\xbb\xbf)?#! ?/",
    "lfs-pointer": rb"version https://git-lfs",
    "binary": rb".*\x00",
}


def detect_file_type(path: Path) -> FileType:
    """Return the type that the header of `path` shows, whatever its name is."""
    with path.open("rb") as stream:
        header = stream.read(HEADER_BYTES)
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, header, re.DOTALL)), "text")
