"""Encodes a query in each endpoint protocol, and parses the response into class probabilities."""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lorascope.data import ClassifierInput, normalise_class_name, open_picture
from lorascope.defaults import EndpointProtocol, ScoreScale
from lorascope.errors import LorascopeError
from lorascope.extraction.client.scores import convert_scores, infer_score_scale

# In log-probability. It allows for the variation of bf16 inference between batches.
MATCH_TOLERANCE = 0.1


def infer_protocol(url: str) -> EndpointProtocol:
    return "oip" if "/v2/models/" in url else "torchserve" if "/predictions/" in url else "hf"


def build_request(
    protocol: EndpointProtocol, source: ClassifierInput, input_name: str, class_count: int | None = None
) -> dict[str, Any]:
    """Return the keyword arguments of a POST. Images are sent as PNG, with their pixels and no metadata."""
    if isinstance(source, str):
        return _build_text_request(protocol, source, "text" if input_name == "image" else input_name, class_count)
    image = open_picture(source)
    if protocol == "oip-uint8":
        pixels = np.asarray(image)[None]
        tensor = {"shape": pixels.shape, "datatype": "UINT8", "data": pixels.ravel().tolist()}
        return {"json": {"inputs": [{"name": input_name, **tensor}]}}
    image.save(encoded := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    if protocol == "oip":
        tensor = {"shape": [1], "datatype": "BYTES", "data": [base64.b64encode(encoded.getvalue()).decode()]}
        return {"json": {"inputs": [{"name": input_name, **tensor}]}}
    return {"content": encoded.getvalue(), "headers": {"Content-Type": "image/png"}}


def _build_text_request(protocol: EndpointProtocol, text: str, input_name: str, top_k: int | None) -> dict[str, Any]:
    if protocol == "oip-uint8":
        raise LorascopeError("The `protocol` oip-uint8 sends pixels, and the inputs are texts; use oip.")
    if protocol == "oip":
        return {"json": {"inputs": [{"name": input_name, "shape": [1], "datatype": "BYTES", "data": [text]}]}}
    if protocol == "hf":
        return {"json": {"inputs": text, "parameters": {"top_k": top_k}}}
    return {"content": text.encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}}


@dataclass
class ResponseParser:
    """`uses_class_order` is set once a response names no classes, and is read in the order of `classes`.

    If `scale` is None, it is inferred from the first batch of responses and then applies to all.
    """

    classes: Sequence[str]
    scale: ScoreScale | None = None
    uses_class_order: bool = False
    _class_indices: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self._class_indices = {normalise_class_name(name): index for index, name in enumerate(self.classes)}
        self._class_indices |= {name: index for index, name in enumerate(self.classes)}

    def read_probabilities(self, protocol: EndpointProtocol, bodies: Sequence[Any]) -> np.ndarray:
        """Return one row of class probabilities per response body."""
        responses = [self.read_scores(protocol, body) for body in bodies]
        self.scale = self.scale or infer_score_scale([scores for _, scores in responses], len(self.classes))
        return np.stack([convert_scores(*response, self.scale, len(self.classes)) for response in responses])

    def match_responses(self, protocol: EndpointProtocol, first: Any, second: Any) -> bool:
        """Return True if two response bodies report the same classes, with scores equal within MATCH_TOLERANCE."""
        rows = []
        for body in (first, second):
            try:
                indices, scores = self.read_scores(protocol, body)
            except LorascopeError:
                return False
            row = np.full(len(self.classes), -np.inf)
            with np.errstate(divide="ignore"):
                is_logarithmic = self.scale == "logits" or scores.min() < 0
                np.logaddexp.at(row, indices, scores if is_logarithmic else np.log(scores))
            rows.append(row)
        return np.allclose(rows[0], rows[1], rtol=0, atol=MATCH_TOLERANCE)

    def read_scores(self, protocol: EndpointProtocol, body: Any) -> tuple[list[int], np.ndarray]:
        """Return the class indices in a response body, and their unconverted scores."""
        try:
            labels, values = _parse_body(protocol, body)
            scores = np.array(values, dtype=float)
            is_finite_vector = scores.ndim == 1 and len(scores) and np.isfinite(scores).all()
            if not is_finite_vector or len(labels or scores) != len(scores):
                raise ValueError
        except AttributeError, KeyError, OverflowError, TypeError, ValueError:
            raise LorascopeError(f"The endpoint's response is not in the {protocol} format; set `protocol`.") from None
        if not labels and len(scores) != len(self.classes):
            raise LorascopeError(
                f"The endpoint returns {len(scores)} unnamed scores for {len(self.classes)} classes; list all its "
                "classes in order with `classes`."
            )
        self.uses_class_order |= not labels
        return [self._get_class_index(label) for label in labels] or list(range(len(scores))), scores

    def _get_class_index(self, label: str) -> int:
        if (index := self._class_indices.get(label, self._class_indices.get(normalise_class_name(label)))) is not None:
            return index
        if (match := re.fullmatch(r"(?:LABEL_)?(\d{1,9})", label)) and int(match[1]) < len(self.classes):
            self.uses_class_order = True
            return int(match[1])
        raise LorascopeError(f"The endpoint returns the unknown class '{label[:60]}'; list all classes with `classes`.")


def _parse_body(protocol: EndpointProtocol, body: Any) -> tuple[list[str], list[Any]]:
    if protocol == "torchserve":
        return list(body.keys()), list(body.values())
    if protocol == "hf":
        entries = body[0] if body and isinstance(body[0], list) else body
        return [str(entry["label"]) for entry in entries], [entry["score"] for entry in entries]
    labels: list[str] = []
    scores: list[Any] = []
    for output in body["outputs"]:
        values = np.ravel(output["data"]).tolist()
        if output["datatype"].startswith(("FP", "BF")):
            scores = scores or values
        else:
            labels = labels or list(map(str, values))
    # A single label with a score for every class is the predicted class, which is redundant.
    return [] if len(labels) == 1 < len(scores) else labels, scores or [1.0] * (len(labels) == 1)
