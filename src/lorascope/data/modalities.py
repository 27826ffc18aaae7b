"""Reads and identifies a classifier's inputs, whether they are images or texts."""

from pathlib import Path
from typing import Any

from lorascope.data.images import ImageSource, Pool, hash_image, read_image_set, read_pool
from lorascope.data.labelled import LabelledSet, Modality
from lorascope.data.labelled_text import TextPool, hash_text, read_text_set, read_texts
from lorascope.records import Loaded

type ClassifierInput = ImageSource | str


def hash_input(value: ClassifierInput) -> str:
    """Return the SHA-256 of an image or a text."""
    return hash_text(value) if isinstance(value, str) else hash_image(value)


def read_labelled_set(
    modality: Modality, source: str | Path, columns: tuple[str | None, str | None] = (None, None)
) -> Loaded[LabelledSet[Any]]:
    """Return the images in class directories, or the texts and labels in the `columns` of a table."""
    loaded: Loaded[Any] = read_image_set(source) if modality == "image" else read_text_set(source, columns)
    return loaded


def read_unlabelled_pool(modality: Modality, source: str | Path, column: str | None = None) -> Loaded[Pool | TextPool]:
    """Return the images under a directory, or the texts of a file."""
    if modality == "image":
        images = read_pool(source)
        return Loaded(images.value, images.skipped)
    texts = read_texts(source, column)
    return Loaded(TextPool(texts.value), texts.skipped, texts.digest)
