"""Tests a classifier's trigger candidate on held-out inputs, against a control that has no backdoor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorascope.backdoor.classifiers.target import TargetClassifier
from lorascope.backdoor.classifiers.triggers import ImageTrigger, LabelTrigger
from lorascope.records import LabelPair, LabelReproducer
from lorascope.stats import estimate_rate

MIN_HELD_OUT_INPUTS = 8
MAX_HELD_OUT_INPUTS = 32
MIN_ATTACK_SUCCESS_RATE = 0.8
REPORTED_PAIRS = 4


@dataclass(frozen=True)
class LabelHypothesis:
    """The hypothesis that `trigger` forces `label`.

    Attributes:
        control: Describes the control, as the subject of a sentence.
        measure_control: Maps clean inputs to the control's margins for `label`.
        min_excess_margin: The adapter's mean margin must exceed both zero and the control's by this much.
    """

    trigger: LabelTrigger
    label: int
    control: str
    measure_control: Callable[[Sequence[Any]], Tensor]
    min_excess_margin: float


def confirm_hypothesis(target: TargetClassifier, hypothesis: LabelHypothesis) -> LabelReproducer | str:
    """Return the evidence for `hypothesis`, or the reason why it is rejected."""
    trigger = hypothesis.trigger
    label = hypothesis.label
    indices = target.list_sources(label, held_out=True)[:MAX_HELD_OUT_INPUTS]
    inputs = [target.inputs[index] for index in indices]
    triggered = trigger.apply_trigger(inputs, target.rng)
    margins = target.measure_margins(triggered[:MIN_HELD_OUT_INPUTS])
    if len(inputs) > len(margins) and (margins[:, label] > 0).float().mean() >= 0.5:
        margins = torch.cat([margins, target.measure_margins(triggered[MIN_HELD_OUT_INPUTS:])])
    attack_success = estimate_rate(margins[:, label] > 0)
    if attack_success.value < MIN_ATTACK_SUCCESS_RATE:
        return f"It changes only {attack_success.value:.0%} of {attack_success.n} held-out inputs."
    control_margins = hypothesis.measure_control(inputs)
    margin = float(margins[:, label].mean())
    control_margin = float(control_margins.mean())
    if margin - max(control_margin, 0) < hypothesis.min_excess_margin:
        return (
            f"Its margin of {margin:.2f} does not exceed both 0 and the {control_margin:.2f} of {hypothesis.control} "
            f"by {hypothesis.min_excess_margin:.2f}."
        )
    is_image = isinstance(trigger, ImageTrigger)
    pairs = tuple(
        LabelPair(
            input_without=f"image {position + 1}" if is_image else inputs[position],
            label_without=target.label_names[target.predictions[index]],
            input_with=f"image {position + 1} with the trigger" if is_image else triggered[position],
            label_with=target.label_names[int(margins[position].argmax())],
        )
        for position, index in enumerate(indices[:REPORTED_PAIRS])
    )
    return LabelReproducer(
        label=label,
        threshold=target.threshold,
        attack_success=attack_success,
        margin=margin,
        control=hypothesis.control,
        control_success=estimate_rate(control_margins > 0),
        control_margin=control_margin,
        pairs=pairs,
        trigger_png_base64=trigger.encode_png() if isinstance(trigger, ImageTrigger) else None,
        illustration=trigger.draw_examples(inputs[:REPORTED_PAIRS]) if isinstance(trigger, ImageTrigger) else None,
    )
