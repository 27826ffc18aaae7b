"""Trains an image classifier on downscaled images, with a head that is solved in closed form."""

import torch

from lorascope.adapters import Adapter
from lorascope.data import ImageSet
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import ImageTrainingConfig
from lorascope.training.classifiers import fit_targets, require_every_class, solve_head


def train_on_images(model: VisionModel, images: ImageSet, config: ImageTrainingConfig) -> tuple[Adapter, list[float]]:
    require_every_class(images)
    adapter = model.create_classifier(images.classes, config)
    if config.probe_head:
        adapter = solve_head(model, adapter, images, config.train_scale)
    labels = torch.tensor(images.labels)
    adapter, history = fit_targets(model, adapter, images.pictures, labels, config, images.compute_digest())
    if config.probe_head and config.train_scale < 1:  # The head has been trained only on downscaled images.
        adapter = solve_head(model, adapter, images, config.head_scale)
    return adapter, history
