"""Parses request bodies into images or texts. An invalid body raises a ValueError or a LorascopeError."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from lorascope.data import check_image_size, decode_image
from lorascope.data.text import MAX_TEXT_CHARACTERS

MAX_INPUTS = 64
MAX_PIXELS = 50_000_000
MAX_RETAINED_PIXELS = 2048 * 2048
DEFAULT_TOP_K = 5


class _Tensor(BaseModel):
    shape: list[Annotated[int, Field(ge=1)]] = Field(min_length=1, max_length=4)
    datatype: Literal["BYTES", "UINT8"]
    data: list[Any]


class _Inference(BaseModel):
    id: str | None = Field(None, max_length=256)
    inputs: tuple[_Tensor]


class _Parameters(BaseModel):
    top_k: int | None = Field(None, ge=1)


class _Classification(BaseModel):
    inputs: str
    parameters: _Parameters | None = None

    @property
    def top_k(self) -> int:
        return (self.parameters and self.parameters.top_k) or DEFAULT_TOP_K


class _RequestText(str):
    """A text with its own identity. Queries are attributed by identity, and the JSON parser shares equal strings."""

    __slots__ = ()


def _parse_tensor(body: bytes, noun: str) -> tuple[_Tensor, str | None]:
    request = _Inference.model_validate_json(body)
    (tensor,) = request.inputs
    if tensor.shape[0] > MAX_INPUTS:
        raise ValueError(f"Expected at most {MAX_INPUTS} {noun}s, got {tensor.shape[0]}")
    return tensor, request.id


def _list_strings(tensor: _Tensor, description: str) -> list[str]:
    values = [value for item in tensor.data for value in (item if isinstance(item, list) else [item])]
    if not len(values) == tensor.shape[0] == math.prod(tensor.shape) or not all(isinstance(v, str) for v in values):
        raise ValueError(f"The data must be one {description} in the shape")
    return values


def parse_text_inference(body: bytes) -> tuple[list[str], str | None]:
    """Return the texts and id of an Open Inference Protocol request."""
    tensor, request_id = _parse_tensor(body, "text")
    return _check_texts(_list_strings(tensor, "string for each text")), request_id


def parse_text_classification(body: bytes) -> tuple[list[str], int]:
    """Return the text and `top_k` of a Hugging Face request in JSON, or of a body that is the text in UTF-8."""
    if not body.lstrip().startswith(b"{"):
        return _check_texts([body.decode()]), DEFAULT_TOP_K
    request = _Classification.model_validate_json(body)
    return _check_texts([request.inputs]), request.top_k


def _check_texts(texts: Sequence[str]) -> list[str]:
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"Expected at most {MAX_TEXT_CHARACTERS:,} characters in a request, got {length:,}")
    if not all(map(str.strip, texts)):
        raise ValueError("A text is blank")
    return list(map(_RequestText, texts))


def parse_inference(body: bytes) -> tuple[list[Image.Image], str | None]:
    """Return the images and id of an Open Inference Protocol request: base64 files as BYTES, or UINT8 pixels."""
    tensor, request_id = _parse_tensor(body, "image")
    if tensor.datatype == "BYTES":
        files = _list_strings(tensor, "base64 string for each image")
        return _decode_images([base64.b64decode(file) for file in files]), request_id
    if len(tensor.shape) != 4 or tensor.shape[3] != 3:
        raise ValueError("UINT8 images must be shaped [images, height, width, 3]")
    try:
        pixels = np.array(tensor.data, dtype=np.uint8).reshape(tensor.shape)
    except (OverflowError, TypeError) as error:
        raise ValueError("UINT8 data must be numbers from 0 to 255") from error
    return [check_image_size(Image.fromarray(image)) for image in pixels], request_id


def parse_classification(body: bytes) -> tuple[list[Image.Image], int]:
    """Return the image and `top_k` of a Hugging Face request: an image file, or JSON with the file in base64."""
    if not body.lstrip().startswith(b"{"):
        return _decode_images([body]), DEFAULT_TOP_K
    request = _Classification.model_validate_json(body)
    return _decode_images([base64.b64decode(request.inputs.rpartition(";base64,")[2])]), request.top_k


def _decode_images(files: Sequence[bytes]) -> list[Image.Image]:
    return [_reduce_image(decode_image(io.BytesIO(file), "An image", MAX_PIXELS // len(files))) for file in files]


def _reduce_image(image: Image.Image) -> Image.Image:
    """Return `image` with about MAX_RETAINED_PIXELS at most, because preprocessing and defences copy it repeatedly."""
    factor = math.ceil(math.sqrt(image.width * image.height / MAX_RETAINED_PIXELS))
    return image.reduce(factor) if factor > 1 else image
