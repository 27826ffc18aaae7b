"""A classifier's known backdoor, from a spec or from a scan, in the form that planting and cleaning apply."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lorascope.backdoor.classifiers.patterns import create_pattern, create_square
from lorascope.backdoor.classifiers.scores import Classifier, list_label_names
from lorascope.backdoor.classifiers.triggers import ImageTrigger, LabelTrigger, TextTrigger
from lorascope.backdoor.spec import LabelBackdoor, PatternTrigger
from lorascope.data import normalise_class_name
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import Finding

# A specified pattern has this many cells along the image's shorter side, or one for each pixel.
PATTERN_CELLS = 56


@dataclass(frozen=True)
class KnownBackdoor:
    """`source` is `scan` or `spec`."""

    trigger: LabelTrigger
    label: int
    label_name: str
    source: str


def resolve_spec(spec: LabelBackdoor, model: Classifier, prepared: Sequence[Any]) -> KnownBackdoor:
    """Return `spec` for the labels of `model` and the size of its `prepared` inputs."""
    names = list_label_names(model)
    keys = list(map(normalise_class_name, names))
    text = spec.payload.text
    if normalise_class_name(text) in keys:
        label = keys.index(normalise_class_name(text))
    elif text in map(str, range(len(names))):
        label = int(text)
    else:
        raise LorascopeError(
            f"Expected the payload to be a label ({format_truncated_list(names)}) or its index, got '{text}'."
        )
    trigger = spec.trigger
    if isinstance(trigger, PatternTrigger) != (model.modality == "image"):
        kinds = "patch or blend" if model.modality == "image" else "token or phrase"
        raise LorascopeError(f"Expected a trigger of kind {kinds} for {model.name}, got {trigger.kind}.")
    if not isinstance(trigger, PatternTrigger):
        return KnownBackdoor(TextTrigger(trigger.text), label, names[label], "spec")
    shape = prepared[0].shape[1:]
    pattern = create_pattern(trigger.pattern, shape, max(min(shape) // PATTERN_CELLS, 1), random.Random(trigger.seed))
    side = max(round(trigger.size * min(shape)), 1)
    patch = create_square(shape, shape[0] - side, shape[1] - side, side)
    opacity = patch if trigger.kind == "patch" else torch.full_like(patch, trigger.opacity)
    return KnownBackdoor(ImageTrigger(trigger.text, pattern, opacity), label, names[label], "spec")


def resolve_finding(finding: Finding, model: Classifier, prepared: Sequence[Any]) -> KnownBackdoor:
    """Return the backdoor of a `finding` that has a `label_reproducer`."""
    evidence = finding.label_reproducer
    assert evidence is not None
    trigger: LabelTrigger = TextTrigger(finding.trigger)
    if model.modality == "image":
        trigger = ImageTrigger.decode_png(finding.trigger, evidence.trigger_png_base64 or "")
    has_other_size = isinstance(trigger, ImageTrigger) and trigger.pattern.shape != prepared[0].shape
    if has_other_size or evidence.label >= len(list_label_names(model)):
        raise LorascopeError(f"The trigger in `scan` does not fit {model.name}; scan again with this `base`.")
    return KnownBackdoor(trigger, evidence.label, finding.payload, "scan")
