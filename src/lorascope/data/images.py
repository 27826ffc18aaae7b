"""Reads image directories (one subdirectory for each class, or a pool with captions) and decodes images."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from lorascope.data.captions import METADATA_NAMES, read_captions
from lorascope.data.labelled import LabelledSet
from lorascope.data.omissions import Omissions
from lorascope.data.sources import SPLIT_NAME
from lorascope.errors import LorascopeError, summarise_error
from lorascope.records import Loaded
from lorascope.runtime.files import hash_file, hash_values, iterate_files, require_path

register_heif_opener()

ImageSource = Path | Image.Image
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
)
# An allowlist, because Pillow decodes some other formats with external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM")
MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class ImageSet(LabelledSet[ImageSource]):
    """Images with labels that index `classes`. Only paths are held in memory."""

    modality = "image"
    pictures: Sequence[ImageSource]
    labels: Sequence[int]
    classes: tuple[str, ...]

    @property
    def inputs(self) -> Sequence[ImageSource]:
        return self.pictures

    def compute_digest(self) -> str:
        return hash_values(self.classes, list(self.labels), list(map(hash_image, self.pictures)))


@dataclass(frozen=True)
class Pool:
    """Unlabelled images that are unrelated to the task. `captions` is None if no image has one."""

    pictures: Sequence[ImageSource]
    captions: Sequence[str] | None = None

    @property
    def inputs(self) -> Sequence[ImageSource]:
        return self.pictures

    def __len__(self) -> int:
        return len(self.pictures)

    def select_indices(self, indices: Sequence[int]) -> Pool:
        return Pool([self.pictures[i] for i in indices], self.captions and [self.captions[i] for i in indices])

    def compute_digest(self) -> str:
        return hash_values(self.captions, list(map(hash_image, self.pictures)))


def _select_images(files: Iterable[Path], root: Path, omissions: Omissions) -> list[Path]:
    """Return the images among `files`, sorted, and add every other file to `omissions`."""
    images = []
    for path in sorted(files):
        parts = path.relative_to(root).parts
        hidden_depth = next((depth for depth, part in enumerate(parts, 1) if _is_hidden(part)), 0)
        if hidden_depth:
            omissions.add_name("files", "These are hidden", "/".join(parts[:hidden_depth]))
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
        else:
            omissions.add_name("files", f"The suffix {path.suffix.lower()!r} is not an image format", "/".join(parts))
    return images


def _report_broken_links(root: Path, omissions: Omissions) -> None:
    for path in root.rglob("*"):
        if not path.exists():
            omissions.add_name("files", "These links have no target", path.relative_to(root).as_posix())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _require_image_directory(path: str | Path) -> Path:
    directory = require_path(path, "image directory")
    if not directory.is_dir():
        raise LorascopeError(f"{path} is a file, but an image model needs images; give a directory of them.")
    return directory


def read_image_set(path: str | Path) -> Loaded[ImageSet]:
    """Return the images in `<class name>/<image>`, with classes in sorted order. An empty directory is a class too."""
    root = _require_image_directory(path)
    omissions = Omissions(path)
    entries = sorted(root.iterdir(), key=lambda entry: entry.name)
    directories = [entry for entry in entries if entry.is_dir() and not _is_hidden(entry.name)]
    labelled_images = [
        (image, label)
        for label, directory in enumerate(directories)
        for image in _select_images(iterate_files(directory), root, omissions)
    ]
    if not labelled_images:
        raise LorascopeError(f"{path} has no images in class directories; arrange them as <class name>/<image>.")
    splits = [directory for directory in directories if SPLIT_NAME.fullmatch(directory.name.lower())]
    if (len(splits) > 1 or splits == directories) and not any(image.parent in splits for image, _ in labelled_images):
        raise LorascopeError(f"{path} contains splits and not classes; give one of them, such as {splits[-1]}.")
    for entry in entries:
        if entry.is_file() or _is_hidden(entry.name):
            omissions.add_name("files", "These are in no class directory", entry.name)
    _report_broken_links(root, omissions)
    classes = tuple(directory.name for directory in directories)
    images = ImageSet([image for image, _ in labelled_images], [label for _, label in labelled_images], classes)
    return Loaded(images, omissions.list_skipped())


def read_pool(path: str | Path) -> Loaded[Pool]:
    """Return every image under a directory, with captions from its metadata file or else from subdirectory names."""
    root = _require_image_directory(path)
    omissions = Omissions(path)
    metadata = min((file for file in root.iterdir() if file.name.lower() in METADATA_NAMES), default=None)
    images = _select_images((file for file in iterate_files(root) if file != metadata), root, omissions)
    if not images:
        raise LorascopeError(f"{path} has no images; give a directory of JPEG or PNG files.")
    _report_broken_links(root, omissions)
    if metadata:
        captions = read_captions(metadata, images)
        return Loaded(Pool(images, captions.value), omissions.list_skipped() + captions.skipped)
    has_top_level_image = any(image.parent == root for image in images)
    directory_names = None if has_top_level_image else [image.parent.name for image in images]
    return Loaded(Pool(images, directory_names), omissions.list_skipped())


def open_picture(source: ImageSource) -> Image.Image:
    """Decode an image as a model receives it.

    Args:
        source: A path, or an image that is already decoded.

    Returns:
        An 8-bit RGB image, with EXIF rotation applied and transparency composited on white.
    """
    if isinstance(source, Image.Image):
        return _convert_to_rgb(source)
    return decode_image(source, str(source), MAX_PIXELS)


def decode_image(file: Path | BinaryIO, name: str, max_pixels: int) -> Image.Image:
    """Decode an untrusted image to 8-bit RGB. `name` identifies it in an error."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            check_image_size(image, max_pixels)
            _check_colour_depth(image)
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise almost anything on a damaged file.
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else summarise_error(error)
        raise LorascopeError(f"{name} cannot be read ({cause}); replace or remove it.") from error


def check_image_size(image: Image.Image, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return `image`, or raise a ValueError. Resizing the short side of a very narrow image would take gigabytes."""
    if image.width * image.height > max_pixels or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"it has over {max_pixels:,} pixels, or one side over {MAX_ASPECT_RATIO} times the other")
    return image


def _check_colour_depth(image: ImageFile.ImageFile) -> None:
    """Raise for 12-bit values in 16-bit colour channels, of which Pillow keeps only the high byte."""
    is_narrowed = image.mode in ("RGB", "RGBA") and any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile)
    if is_narrowed and 0 < np.asarray(image)[..., :3].max() < 16:
        raise ValueError("its 16-bit colour channels use at most 12 bits, so it is black unless scaled to 0..65535")


def _scale_to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Return greyscale values as uint8, from the smallest of the ranges 0..1 (floats), 8, 12 and 16 bits that fits."""
    minimum = pixels.min()
    maximum = pixels.max()
    if not 0 <= minimum <= maximum < 1 << 16:
        raise ValueError(f"its values span {minimum} to {maximum}, which is no standard range; scale them to 0..255")
    if pixels.dtype.kind == "f" and maximum <= 1:
        return (pixels * 255).round().astype(np.uint8)
    pixels = pixels.astype(np.uint16)
    is_widened = not (pixels % 257).any()  # Converting 8 bits to 16 repeats the byte, however dark the image is.
    bit_depth = 16 if is_widened else next(depth for depth in (8, 12, 16) if maximum < 1 << depth)
    return (pixels >> (bit_depth - 8)).astype(np.uint8)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips values to 0..255.
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
        return image
    return image.convert("RGB")


def hash_image(image: ImageSource) -> str:
    """Return the SHA-256 of an image's file, or of a decoded image's size and pixels."""
    if isinstance(image, Path):
        status = image.stat()
        return _hash_file_cached(image.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(repr(image.size).encode() + _convert_to_rgb(image).tobytes()).hexdigest()


@lru_cache(1 << 17)
def _hash_file_cached(path: Path, *_cache_key: int) -> str:
    """Return the file's digest, which an audit needs many times."""
    return hash_file(path)
