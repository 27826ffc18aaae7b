"""Image classifiers: preprocessing, features and logits."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorascope.adapters import Adapter
from lorascope.data import ImageSet, ImageSource, open_picture, read_image_set
from lorascope.errors import LorascopeError
from lorascope.models.backends import attention
from lorascope.models.classifier import ClassifierModel, EncodedInputs
from lorascope.models.hardware import choose_hardware
from lorascope.models.loading import load_config, load_weights, translate_loading_errors
from lorascope.models.task import Columns, ModelTask, require_task
from lorascope.records.recorder import Loaded
from lorascope.runtime.progress import track_progress
from lorascope.settings import Compute, ImageTrainingConfig

HEAD = "classifier"
HEAD_KEYS = (f"{HEAD}.weight", f"{HEAD}.bias")
# Plain vision transformers, which take any resolution and whose attention has no mask or bias.
PLAIN_TYPES = ("vit", "vit_mae", "dinov2")
TOKENS_PER_PASS = 1600


def replace_head(adapter: Adapter, weight: Tensor, bias: Tensor) -> Adapter:
    """Return `adapter` with a classifier head of `weight` and `bias`."""
    head = dict(zip(HEAD_KEYS, (weight, bias), strict=True))
    return replace(adapter, replacements={**adapter.replacements, **head}, saved_modules=adapter.saved_modules | {HEAD})


class VisionModel(ClassifierModel[ImageSource]):
    """An image classifier. `resolution` downscales the input of a plain vision transformer, to save time."""

    task_name = "image_classification"
    modality = "image"

    def __init__(
        self, name: str, revision: str | None = None, compute: Compute | None = None, resolution: int | None = None
    ) -> None:
        from transformers import AutoImageProcessor, AutoModelForImageClassification, ViTConfig

        hardware = replace(choose_hardware(compute or Compute()), spread=False, nf4=False)
        require_task(name, revision, self.task_name)
        config = load_config(name, revision)
        self.is_plain = config.model_type in PLAIN_TYPES
        if config.model_type == "vit_mae":  # Its encoder is a ViT, but its own class masks 75% of the patches.
            config = ViTConfig(
                **{k: v for k, v in config.to_dict().items() if k in vars(ViTConfig()) and k != "model_type"}
            )
        options = {"config": config, "attn_implementation": attention.register_attention() if self.is_plain else None}
        network, untrained_keys = load_weights(
            AutoModelForImageClassification,
            name,
            optional_prefixes=(HEAD,),
            revision=revision,
            dtype=hardware.dtype,
            **options,
        )
        if not isinstance(getattr(network, HEAD, None), nn.Linear):
            raise LorascopeError(
                f"{name} does not end in one linear classifier; use a ViT, DeiT, Swin or DINOv2 model."
            )
        super().__init__(name, revision, network, hardware, HEAD, untrained_keys)
        if config.model_type == "vit":
            # Only the first token is read after the last layer, so the rest can skip its MLP.
            network.vit.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
        with translate_loading_errors(name):
            self._processor: Any = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        self.resolution = resolution if self.is_plain else None
        self._patch_size = getattr(config, "patch_size", 16) if self.is_plain else 16

    def preprocess_images(self, images: Sequence[ImageSource], scale: float = 1) -> Tensor:
        """Return uint8 [images, 3, side, side], resized by the model's processor and then by `scale`."""
        decoded = [open_picture(image) for image in images]
        arrays = self._processor(decoded, do_rescale=False, do_normalize=False)["pixel_values"]
        pixels = torch.stack([torch.as_tensor(np.array(array)) for array in arrays]).to(torch.uint8)
        side = max(round((self.resolution or pixels.shape[-1]) * scale / self._patch_size), 1) * self._patch_size
        if not self.is_plain or (scale == 1 and self.resolution in (None, pixels.shape[-1])):
            return pixels
        return F.interpolate(pixels, size=(side, side), mode="bilinear", antialias=True)

    def spool_pixels(self, images: Sequence[ImageSource], scale: float = 1) -> np.ndarray:
        """Return `pixels` as a memory map of a temporary file, so that each image is decoded once."""
        with tempfile.TemporaryFile() as spool:
            for start in track_progress(range(0, len(images), 16), "Decoding images"):
                batch = self.preprocess_images(images[start : start + 16], scale).numpy()
                spool.write(batch.tobytes())
            spool.flush()
            return np.memmap(spool, np.uint8, "r", shape=(len(images), *batch.shape[1:]))

    def forward_features(self, pixels: Tensor) -> Tensor:
        """Return the head's input for `pixels`, in fp32, with gradients."""
        x = pixels.to(self.device).float()
        processor = self._processor
        if processor.do_rescale:
            x = x * processor.rescale_factor
        if processor.do_normalize:
            mean, std = (x.new_tensor(value).view(-1, 1, 1) for value in (processor.image_mean, processor.image_std))
            x = (x - mean) / std
        options = {"interpolate_pos_encoding": True} if self.config.model_type == "vit" else {}
        return self.network(pixel_values=x.to(self.hardware.dtype), **options).logits.float()

    def get_batch_size(self, side: int) -> int:
        return max(TOKENS_PER_PASS // (side // self._patch_size) ** 2, 1) * (1 if self.device.type == "cpu" else 8)

    def encode_inputs(self, inputs: Sequence[ImageSource], scale: float = 1) -> EncodedInputs:
        pixels = self.spool_pixels(inputs, scale)
        return EncodedInputs(lambda indices: torch.from_numpy(pixels[indices]), self.get_batch_size(pixels.shape[-1]))

    def _iterate_batches(self, inputs: Sequence[ImageSource], scale: float) -> Iterator[tuple[Sequence[int], Tensor]]:
        batch_size = self.get_batch_size(self.preprocess_images(inputs[:1], scale).shape[-1])
        for start in track_progress(range(0, len(inputs), batch_size), "Computing image features"):
            images = inputs[start : start + batch_size]
            yield range(start, start + len(images)), self.preprocess_images(images, scale)


class ImageClassificationTask(ModelTask[VisionModel, ImageSet]):
    """Image classifiers, with a directory of images for each class as data."""

    name = VisionModel.task_name
    model_class = VisionModel
    metrics = ("accuracy",)
    training_config = ImageTrainingConfig()

    def matches_adapter(self, base_config: Any, adapter: Adapter | None) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

        return base_config.model_type in (*MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, "vit_mae")

    def load_model(
        self, name: str, revision: str | None = None, compute: Compute | None = None, adapter: Adapter | None = None
    ) -> VisionModel:
        return self.model_class(name, revision, compute)

    def read_examples(self, source: str | Path, columns: Columns = (None, None)) -> Loaded[ImageSet]:
        return read_image_set(source)

    def default_metric(self, examples: ImageSet) -> str:
        return "accuracy"
