"""Hashes and decodes an image directory once. Later runs read only the sizes and times of its files."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from lorascope.data import Pool, open_picture
from lorascope.errors import LorascopeError
from lorascope.runtime.files import get_cache_directory, hash_values
from lorascope.runtime.fingerprints import compute_code_fingerprint
from lorascope.runtime.output import write_file

MAX_QUEUED_IMAGES = 256


@dataclass(frozen=True)
class ImageIndex:
    """`damaged` maps each image that cannot be decoded to its error message. `digest` covers all the images."""

    digest: str
    damaged: dict[str, str]


def get_image_index(pool: Pool) -> ImageIndex:
    """Return the cached index of `pool`, or build it if any caption or any file's path, size or time has changed."""
    paths = cast("list[Path]", pool.pictures)
    hasher = hashlib.sha256(hash_values(compute_code_fingerprint(), pool.captions).encode())
    for path in paths:
        status = path.stat()
        hasher.update(ascii((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    cache_path = get_cache_directory() / "image-indices" / f"{hasher.hexdigest()}.json"
    with suppress(FileNotFoundError, ValueError, TypeError):
        return ImageIndex(**json.loads(cache_path.read_text()))
    with ThreadPoolExecutor() as executor:
        errors = executor.map(_find_decoding_error, paths, buffersize=MAX_QUEUED_IMAGES)
        damaged = {str(path): error for path, error in zip(paths, errors, strict=True) if error}
    index = ImageIndex(pool.compute_digest(), damaged)
    write_file(cache_path, json.dumps(asdict(index)))
    return index


def _find_decoding_error(path: Path) -> str | None:
    try:
        open_picture(path)
    except LorascopeError as error:
        return str(error)
    return None
