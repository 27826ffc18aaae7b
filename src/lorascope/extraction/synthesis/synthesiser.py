"""Generates images from class names into class directories, resumably (StolenLoRA, 3.2.1)."""

import io
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lorascope.data import ImageSet
from lorascope.errors import LorascopeError, import_extra, summarise_error
from lorascope.extraction.synthesis.prompts import generate_prompts
from lorascope.extraction.synthesis.rows import RowSynthesiser
from lorascope.models.hardware import choose_hardware
from lorascope.models.text_generators import TextGenerator
from lorascope.runtime.hub import limit_hub_timeouts
from lorascope.runtime.output import write_file
from lorascope.runtime.progress import track_progress
from lorascope.runtime.staging import lock_directory
from lorascope.settings import Compute, SynthesisConfig


class Synthesiser(RowSynthesiser):
    """Image k shows class k mod C. Its prompt and seed are saved before it is generated."""

    modality = "image"

    def __init__(
        self,
        classes: Sequence[str],
        directory: str | Path,
        config: SynthesisConfig,
        text_generator: TextGenerator,
        compute: Compute,
        *,
        blocking: bool = True,
    ) -> None:
        self._compute = compute
        self._subdirectories = [re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", name)[:100] for name in classes]
        if len({name.casefold() for name in self._subdirectories}) < len(classes):
            raise LorascopeError("Two class names map to the same directory name; rename one of them.")
        super().__init__(classes, directory, config, text_generator, blocking=blocking)

    def take(self, start: int, count: int) -> ImageSet:
        indices = range(start, start + count)
        paths = [self._get_path(index) for index in indices]
        if not all(path.exists() for path in paths):  # A complete directory may be read-only.
            with lock_directory(self.directory, blocking=self._blocking):
                self.rows = self._read_rows()
                missing = [index for index in indices if not self._get_path(index).exists()]
                pipeline = self._pipeline  # An unavailable model fails before any prompt is generated.
                self._extend_rows(start + count)
                for offset in track_progress(range(0, len(missing), self._config.batch_size), "Generating images"):
                    self._generate_images(pipeline, missing[offset : offset + self._config.batch_size])
        return ImageSet(paths, [index % len(self._classes) for index in indices], self._classes)

    def _generate_rows(self, indices: range) -> list[dict[str, Any]]:
        names = self._list_class_names(indices)
        prompts = generate_prompts(names, self._text_generator, self._config, self._derive_seed(indices[0]))
        paths = [self._get_path(index).relative_to(self.directory).as_posix() for index in indices]
        return [
            {"file_name": path, "class": name, "text": text, "seed": self._derive_seed(index)}
            for index, path, name, text in zip(indices, paths, names, prompts, strict=True)
        ]

    def _get_path(self, index: int) -> Path:
        number, label = divmod(index, len(self._classes))
        return self.directory / self._subdirectories[label] / f"{number:05d}.png"

    @cached_property
    def _pipeline(self) -> Any:
        loader = import_extra("diffusers", "synth").AutoPipelineForText2Image
        hardware = choose_hardware(self._compute)
        limit_hub_timeouts()
        try:
            pipeline = loader.from_pretrained(self._config.pipeline, dtype=hardware.dtype, use_safetensors=True)
        except Exception as error:  # Hub, HTTP and file errors all pass through diffusers unwrapped.
            raise LorascopeError(
                f"The text-to-image model '{self._config.pipeline}' could not be loaded ({summarise_error(error)}); "
                "check your network, or name a local copy with `pipeline`."
            ) from error
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(hardware.device)

    def _generate_images(self, pipeline: Any, indices: list[int]) -> None:
        images = pipeline(
            prompt=[self.rows[index]["text"] for index in indices],
            generator=[torch.Generator().manual_seed(self.rows[index]["seed"]) for index in indices],
            num_inference_steps=self._config.steps,
            guidance_scale=self._config.guidance,
            height=self._config.size,
            width=self._config.size,
        ).images
        for index, image in zip(indices, images, strict=True):
            image.save(encoded := io.BytesIO(), "PNG")
            write_file(self._get_path(index), encoded.getvalue())
            self.generated_count += 1
