"""Marks each API key's responses differently, so that a clone can be attributed to the key that it was trained on."""

import hmac
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from lorascope.data import ImageSource, hash_image, open_picture
from lorascope.errors import LorascopeError
from lorascope.extraction.clients import get_clients
from lorascope.extraction.defences.base import Defence, get_key, require_calibration
from lorascope.extraction.victim import Victim, is_owner_query, recover_logits, tag_owner_queries
from lorascope.extraction.watermarking.evidence import ClientIdentity, ClientWriter, prepare_directory
from lorascope.extraction.watermarking.labels import (
    calibrate_inverse_temperature,
    compute_label_distribution,
    sample_label,
)
from lorascope.extraction.watermarking.signal import add_signal, compute_signal

# With 2 classes the wrong class is not random, so a match is no evidence.
MIN_CLASS_COUNT = 3


class Watermark(Defence):
    """A keyed signal in every response, and optionally another class for a few queries.

    With `sampling="uniform"`, those queries and their classes are uniformly random (DAWN, Szyller et al., 2021).
    With "margin", a class is the more likely the closer its probability is to the top class's.
    """

    amplitude: float = Field(0.5, ge=0, le=10, description="The signal's standard deviation, in logits.")
    rate: float = Field(0, ge=0, le=1, description="The accuracy that is spent on serving other classes.")
    sampling: Literal["uniform", "margin"] = "uniform"
    samples: int = Field(128, ge=8, le=1024, description="The queries stored per API key for each test.")
    marks: Path | None = None

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if not (self.amplitude or self.rate):
            raise ValueError("the watermark needs `amplitude` > 0 or `rate` > 0")
        if self.sampling == "margin" and not self.rate:
            raise ValueError("`sampling=margin` needs `rate` > 0, such as 0.004")
        return self

    def wrap(self, victim: Victim, seed: int) -> Victim:
        class_count = len(victim.classes)
        inverse_temperature = None
        if self.sampling == "margin":
            with tag_owner_queries():
                calibration_responses = victim.predict(require_calibration(victim))
            inverse_temperature = calibrate_inverse_temperature(calibration_responses, self.rate)
        elif self.rate and class_count < MIN_CLASS_COUNT:
            raise LorascopeError(
                f"Expected >= {MIN_CLASS_COUNT} classes for the watermark's `rate`, got {class_count}; "
                "leave it unset, or add sampling=margin."
            )
        directory = prepare_directory(self.marks, victim.classes) if self.marks else None

        def derive_seed(client: str) -> bytes:
            return hmac.digest(get_key(victim, seed), f"watermark {client}".encode(), "sha256")

        @cache
        def open_writer(root: Path, client: str) -> ClientWriter:
            identity = ClientIdentity(client=client, seed=derive_seed(client).hex(), has_signal=self.amplitude > 0)
            return ClientWriter(root, identity, self.samples)

        def predict(images: Sequence[ImageSource]) -> Tensor:
            probabilities = victim.predict(images).clone()
            logits = recover_logits(probabilities)
            features = victim.embed(images) if victim.embed else logits.clone()
            for index, client in enumerate(get_clients(images)):
                writer = open_writer(directory, client) if directory and not is_owner_query.get() else None
                rows = (probabilities[index], features[index], logits[index])
                self._mark_response(images[index], *rows, derive_seed(client), writer, inverse_temperature)
            return probabilities

        return replace(victim, predict=predict)

    def _mark_response(
        self,
        source: ImageSource,
        response: Tensor,
        features: Tensor,
        logits: Tensor,
        client_seed: bytes,
        writer: ClientWriter | None,
        inverse_temperature: float | None,
    ) -> None:
        """Modify `response` in place, and store the evidence with `writer`."""
        class_count = len(response)
        unmarked = response.clone()
        if self.amplitude:
            response.copy_(add_signal(response, self.amplitude * compute_signal(client_seed, features, class_count)))
        if not (writer or self.rate):
            return
        image = open_picture(source)
        digest = hash_image(image)
        if writer and self.amplitude:
            writer.add_sample(image, digest, features, logits)
        if not self.rate:
            return
        rng = np.random.default_rng(int.from_bytes(hmac.digest(client_seed, digest.encode(), "sha256")))
        label = top = int(response.argmax())
        if inverse_temperature:
            label, distribution = sample_label(compute_label_distribution(unmarked, inverse_temperature), rng)
            if writer and distribution is not None:
                writer.add_sampled_label(image, digest, label, distribution)
        elif rng.random() < self.rate:
            label = (top + int(rng.integers(1, class_count))) % class_count
            if writer:
                writer.add_wrong_label(image, digest, label)
        response[[top, label]] = response[[label, top]]
