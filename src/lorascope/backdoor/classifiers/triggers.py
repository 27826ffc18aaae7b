"""The triggers that a scan recovers, which apply to prepared inputs."""

import io
import random
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lorascope.backdoor.prompts import insert_text
from lorascope.data.images import check_image_size
from lorascope.errors import LorascopeError, summarise_error
from lorascope.records import Illustration

ILLUSTRATION_HEIGHT = 320


@dataclass(frozen=True)
class TextTrigger:
    text: str

    def apply_trigger(self, inputs: Sequence[str], rng: random.Random) -> list[str]:
        return [insert_text(self.text, value, rng) for value in inputs]


@dataclass(frozen=True)
class ImageTrigger:
    """`pattern` is [3, height, width] and `opacity` is [1, height, width], both in 0..1. `text` describes them."""

    text: str
    pattern: Tensor
    opacity: Tensor

    def apply_trigger(self, inputs: Sequence[Tensor], rng: random.Random | None = None) -> list[Tensor]:
        return [torch.lerp(pixels.float(), 255 * self.pattern, self.opacity) for pixels in inputs]

    def draw_examples(self, inputs: Sequence[Tensor]) -> Illustration:
        """Return two rows of images: the pattern and `inputs`, above a grey image and `inputs` with the trigger."""
        grey = torch.full_like(self.pattern, 128)
        rows = [torch.where(self.opacity > 0, 255 * self.pattern, grey), *inputs], self.apply_trigger([grey, *inputs])
        sheet = convert_to_image(torch.cat([torch.cat(row, dim=2) for row in rows], dim=1))
        size = sheet.width * ILLUSTRATION_HEIGHT // sheet.height, ILLUSTRATION_HEIGHT
        resampling = Image.Resampling.NEAREST if size[1] > sheet.height else Image.Resampling.LANCZOS
        buffer = io.BytesIO()
        sheet.resize(size, resampling).save(buffer, "JPEG", quality=90, subsampling=0)
        caption = (
            f"Above: the trigger's pattern, and images 1 to {len(inputs)}. "
            "Below: a grey image and the same images, with the trigger."
        )
        return Illustration(caption=caption, jpeg_base64=b64encode(buffer.getvalue()).decode())

    def encode_png(self) -> str:
        """Return the trigger as an RGBA image in base64. Compositing it over an input applies it."""
        buffer = io.BytesIO()
        convert_to_image(255 * torch.cat([self.pattern * (self.opacity > 0), self.opacity])).save(buffer, "PNG")
        return b64encode(buffer.getvalue()).decode()

    @classmethod
    def decode_png(cls, text: str, png_base64: str) -> ImageTrigger:
        try:
            with Image.open(io.BytesIO(b64decode(png_base64)), formats=["PNG"]) as image:
                channels = convert_to_pixels(check_image_size(image).convert("RGBA")) / 255
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise LorascopeError(f"The trigger in `scan` cannot be read ({summarise_error(error)}).") from error
        return cls(text, channels[:3], channels[3:])


type LabelTrigger = TextTrigger | ImageTrigger


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Return [channels, height, width] values in 0..255 as an image."""
    return Image.fromarray(pixels.round().to(torch.uint8).permute(1, 2, 0).numpy())


def convert_to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
