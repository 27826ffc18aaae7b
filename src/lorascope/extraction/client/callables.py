"""Queries a classifier that is a Python callable. Its results are parsed like an endpoint's responses."""

from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from lorascope.data import ClassifierInput, open_picture
from lorascope.defaults import ScoreScale
from lorascope.errors import LorascopeError
from lorascope.extraction.client.protocols import ResponseParser

BATCH_SIZE = 32
# Maps a list of texts or RGB images to one result for each.
type PredictFunction = Callable[[list[Any]], Any]


class CallableOracle:
    """A result is a score vector, a class name or index, a `{class: score}` mapping, or that of a pipeline."""

    def __init__(self, function: PredictFunction, classes: Sequence[str], scale: ScoreScale | None) -> None:
        if isinstance(function, torch.nn.Module):
            raise LorascopeError(
                f"Expected a callable `victim` that takes texts or images, got the module {type(function).__name__}; "
                "wrap it in a function, or pass the directory that it is saved in."
            )
        self._function = function
        self.parser = ResponseParser(classes, scale)

    def predict(self, inputs: Sequence[ClassifierInput]) -> Tensor:
        results = [result for batch in batched(inputs, BATCH_SIZE, strict=False) for result in self._run_batch(batch)]
        try:
            bodies = [_convert_result(result) for result in results]
            return torch.from_numpy(self.parser.read_probabilities("oip", bodies))
        except (LorascopeError, KeyError, TypeError) as error:
            raise LorascopeError(
                "Expected the callable `victim` to return finite scores, a class or a {class: score} mapping for "
                f"each input, got {ascii(results[0])[:80]} first. Parsed as an endpoint's response: {error}"
            ) from None

    def _run_batch(self, batch: Sequence[ClassifierInput]) -> Sequence[Any]:
        results = _convert_array(self._function([x if isinstance(x, str) else open_picture(x) for x in batch]))
        if not isinstance(results, list | tuple) or len(results) != len(batch):
            raise LorascopeError(
                f"Expected the callable `victim` to return {len(batch)} results, one for each input, got "
                f"{ascii(results)[:80]}."
            )
        return results


def _convert_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _convert_result(result: Any) -> dict[str, Any]:
    """Return `result` as the body of an Open Inference Protocol response."""
    result = _convert_array(result)
    if isinstance(result, str | int):
        result = {result: 1.0}
    elif isinstance(result, Mapping) and isinstance(result.get("label"), str):
        result = [result]
    if isinstance(result, list) and result and isinstance(result[0], Mapping):
        result = {entry["label"]: entry["score"] for entry in result}
    labels, scores = (list(result), list(result.values())) if isinstance(result, Mapping) else ([], result)
    return {"outputs": [{"datatype": "FP32", "data": scores}, {"datatype": "BYTES", "data": labels}]}
