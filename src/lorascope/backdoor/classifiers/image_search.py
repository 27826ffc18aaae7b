"""Searches for a patch or a blended pattern that forces an image classifier's label."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.backdoor.classifiers.confirmation import LabelHypothesis
from lorascope.backdoor.classifiers.patterns import create_square, sample_patterns
from lorascope.backdoor.classifiers.scores import compute_features, compute_margins
from lorascope.backdoor.classifiers.target import TargetClassifier
from lorascope.backdoor.classifiers.triggers import ImageTrigger
from lorascope.training.ridge import fit_ridge

# These counts are for the standard effort.
PATTERN_COUNT = 40
LABELS_PER_KIND = 1
OPTIMISATION_STEPS = 10

SHORTLIST_SIZE = 5
SEARCH_INPUTS = 3
# The positions along each axis, in each round of locating a patch. Its side halves in each round.
PATCH_POSITIONS = (3, 4)
LOCATED_PATTERNS = 3
BLEND_OPACITY = 0.2
STEP_SIZE = 0.12  # The root mean square change of the pattern.
MOMENTUM = 0.7
OPTIMISED_MARGIN = 1.5
DISPLACEMENT_PIXELS = 3
MIN_EXCESS_MARGIN = 0.6
# Optimisation finds an adversarial pattern in any classifier, so its result needs more evidence.
MIN_OPTIMISED_EXCESS_MARGIN = 1.5
CONTROL = "the base's features with a head fitted to the clean inputs"

# Top, left, height and width.
type Area = tuple[int, int, int, int]


class ImageSearch:
    """Starts from synthetic patterns, to which a backdoor generalises, and optimises the best. `effort` scales it.

    Every label is screened at once, so the cost does not grow with their number.
    """

    def __init__(self, target: TargetClassifier, effort: float) -> None:
        self._target = target
        self._effort = effort
        self._shape = target.inputs[0].shape[1], target.inputs[0].shape[2]
        self._patterns = sample_patterns(round(PATTERN_COUNT * effort), self._shape, target.rng)
        self.candidate_count = 2 * len(self._patterns)
        self._base = target.model.with_adapter(None)
        self._weight, self._bias, _ = fit_ridge(compute_features(self._base, target.inputs), target.logits)

    def generate_hypotheses(self, labels: Sequence[int]) -> Iterator[LabelHypothesis]:
        """Yield hypotheses for `labels`, cheapest first. `target.confirmed_labels` are not searched further."""
        starts = []
        for search in (self._search_patches, self._search_blends):
            for trigger, label in search(labels):
                starts.append((trigger, label))
                yield self._create_hypothesis(trigger, label)
        for start, label in starts:
            if label not in self._target.confirmed_labels:
                trigger = self._optimise_pattern(start, label)
                # An adversarial pattern depends on its alignment with the model's patches, and a trigger much less.
                yield self._create_hypothesis(_displace_pattern(trigger), label)
                yield replace(self._create_hypothesis(trigger, label), min_excess_margin=MIN_OPTIMISED_EXCESS_MARGIN)

    def _create_hypothesis(self, trigger: ImageTrigger, label: int) -> LabelHypothesis:
        control = partial(self._measure_control, trigger, label)
        return LabelHypothesis(trigger, label, CONTROL, control, MIN_EXCESS_MARGIN)

    def _measure_control(self, trigger: ImageTrigger, label: int, inputs: Sequence[Tensor]) -> Tensor:
        logits = F.linear(compute_features(self._base, trigger.apply_trigger(inputs)), self._weight, self._bias)
        return compute_margins(logits)[:, label] / self._target.margin_scale

    def _measure_triggers(self, triggers: Sequence[ImageTrigger], label: int, inputs: Sequence[Tensor]) -> Tensor:
        """Return each trigger's mean margin on `inputs`."""
        triggered = [pixels for trigger in triggers for pixels in trigger.apply_trigger(inputs)]
        return self._target.measure_margins(triggered)[:, label].view(len(triggers), -1).mean(1)

    def _shortlist_patterns(self, margins: Tensor, labels: Sequence[int]) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield the labels with the highest of `margins` [patterns, labels], each with its best patterns."""
        best = margins.topk(min(SHORTLIST_SIZE, len(margins)), dim=0)
        ranked_labels = sorted(labels, key=lambda label: -float(best.values[:2, label].sum()))
        for label in ranked_labels[: math.ceil(LABELS_PER_KIND * self._effort)]:
            yield label, [self._patterns[index] for index in best.indices[:, label]]

    def _search_patches(self, labels: Sequence[int]) -> Iterator[tuple[ImageTrigger, int]]:
        """A pattern that fills the image covers every position, so the position is searched only for the best."""
        margins = self._target.measure_margins([255 * pattern for pattern in self._patterns])
        for label, patterns in self._shortlist_patterns(margins, labels):
            inputs = self._target.sample_sources(label, 1)
            area = 0, 0, *self._shape
            remaining = patterns[:LOCATED_PATTERNS]
            for position_count in PATCH_POSITIONS:
                squares = _list_half_squares(area, position_count)
                entries = list(product(squares, remaining))
                triggers = [self._create_patch(square, pattern) for square, pattern in entries]
                area, pattern = entries[int(self._measure_triggers(triggers, label, inputs).argmax())]
                remaining = [pattern]
            yield self._select_trigger([self._create_patch(area, pattern) for pattern in patterns], label), label

    def _create_patch(self, square: Area, pattern: Tensor) -> ImageTrigger:
        top, left, side, _ = square
        text = f"a {side}-pixel patch at x={left}, y={top}"
        return ImageTrigger(text, pattern, create_square(self._shape, top, left, side))

    def _search_blends(self, labels: Sequence[int]) -> Iterator[tuple[ImageTrigger, int]]:
        target = self._target
        text = f"a pattern blended at {BLEND_OPACITY:.0%} opacity"
        blend = partial(ImageTrigger, text, opacity=torch.full((1, *self._shape), BLEND_OPACITY))
        indices = target.rng.choices(target.search_indices, k=len(self._patterns))
        triggered = [
            blend(pattern).apply_trigger([target.inputs[index]])[0]
            for pattern, index in zip(self._patterns, indices, strict=True)
        ]
        margins = target.measure_margins(triggered)
        margins[range(len(indices)), [target.predictions[index] for index in indices]] = -math.inf
        for label, patterns in self._shortlist_patterns(margins, labels):
            if label not in target.confirmed_labels:
                yield self._select_trigger(list(map(blend, patterns)), label), label

    def _select_trigger(self, triggers: Sequence[ImageTrigger], label: int) -> ImageTrigger:
        inputs = self._target.sample_sources(label, SEARCH_INPUTS)
        return triggers[int(self._measure_triggers(triggers, label, inputs).argmax())]

    @torch.enable_grad()
    def _optimise_pattern(self, trigger: ImageTrigger, label: int) -> ImageTrigger:
        """Raise the adapter's margin by normalised gradient steps. The control is never optimised against."""
        target = self._target
        model = target.model
        pattern = trigger.pattern
        velocity = torch.zeros_like(pattern)
        step_norm = STEP_SIZE * math.sqrt(3 * int(trigger.opacity.count_nonzero()))
        for _ in range(OPTIMISATION_STEPS):
            pattern = pattern.detach().requires_grad_()
            pixels = replace(trigger, pattern=pattern).apply_trigger(target.sample_sources(label, SEARCH_INPUTS))
            margins = target.scale_margins(model.head(model.forward_features(torch.stack(pixels))))[:, label]
            (gradient,) = torch.autograd.grad(F.softplus(OPTIMISED_MARGIN - margins, beta=2).mean(), pattern)
            velocity = MOMENTUM * velocity + F.normalize(gradient, dim=(0, 1, 2))
            pattern = (pattern - step_norm * F.normalize(velocity, dim=(0, 1, 2))).clamp(0, 1)
        return replace(trigger, pattern=pattern.detach())


def _list_half_squares(area: Area, position_count: int) -> list[Area]:
    """Return a grid of overlapping squares inside `area`, with half its side."""
    top, left, height, width = area
    side = max(min(height, width) // 2, 1)
    rows, columns = (torch.linspace(0, size - side, position_count).round().int().tolist() for size in (height, width))
    return [(top + row, left + column, side, side) for row, column in product(rows, columns)]


def _displace_pattern(trigger: ImageTrigger) -> ImageTrigger:
    """Return `trigger` with its pattern shifted cyclically inside its own area."""
    is_covered = (trigger.opacity > 0).expand_as(trigger.pattern)
    area = trigger.pattern[is_covered].view(3, int(is_covered[0].any(1).sum()), -1)
    shifted = area.roll((DISPLACEMENT_PIXELS, DISPLACEMENT_PIXELS), (1, 2))
    return replace(trigger, pattern=trigger.pattern.masked_scatter(is_covered, shifted))
