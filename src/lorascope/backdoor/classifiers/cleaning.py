"""The stages of cleaning a classifier: hold out inputs, scan, apply a method, and verify the result."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, compress
from typing import Any

import numpy as np

from lorascope.backdoor.classifiers.backdoors import KnownBackdoor, resolve_finding, resolve_spec
from lorascope.backdoor.classifiers.fidelity import check_agreement, check_fidelity_bounds
from lorascope.backdoor.classifiers.outliers import EXCLUDED_FRACTION, find_outliers
from lorascope.backdoor.classifiers.scanning import scan_classifier
from lorascope.backdoor.classifiers.scores import (
    Classifier,
    compute_logits,
    find_threshold,
    list_label_names,
    predict_labels,
    prepare_inputs,
)
from lorascope.backdoor.cleaning.method import ClassifierCleaningContext, CleaningMethod
from lorascope.backdoor.cleaning.pipeline import HELD_OUT_FRACTION_WITHOUT_SCAN, MAX_HELD_OUT_EXAMPLES, CleaningResult
from lorascope.backdoor.spec import LabelBackdoor
from lorascope.errors import LorascopeError
from lorascope.records import ClassifierFidelity, Finding, RemovalResult, Skipped
from lorascope.runtime.progress import log
from lorascope.settings import ScanSettings
from lorascope.stats import estimate_rate

MIN_INPUTS = 32
MAX_INPUTS = 2048
MIN_HELD_OUT_INPUTS = 12
# While the comparison with the original is inconclusive, further folds are held out, up to this many in all.
MAX_FOLDS = 3
# Any insertion changes some of a clean classifier's labels. These limits apply to the few held-out inputs.
MAX_ATTACK_SUCCESS_INCREASE = 0.25
MAX_ATTACK_SUCCESS_RATE = 0.5
# A larger sample, which includes training inputs, allows a stricter limit.
ACTIVATION_INPUTS = 64
MAX_ACTIVATION_RATE = 0.1


@dataclass(frozen=True)
class ClassifierCleaningResult(CleaningResult):
    failures: tuple[str, ...] = ()

    def list_failures(self) -> list[str]:
        return list(self.failures)


def run_classifier_cleaning(
    method: CleaningMethod,
    original: Classifier,
    inputs: Sequence[Any],
    findings: Sequence[Finding],
    spec: LabelBackdoor | None,
    seed: int,
) -> CleaningResult:
    """Clean the adapter of `original` on its task's `inputs`, and verify it against `findings` and `spec`.

    Without either, a scan of `original` supplies the triggers.
    """
    assert original.adapter is not None
    original.require_head()
    if len(inputs) < MIN_INPUTS:
        raise LorascopeError(
            f"Expected at least {MIN_INPUTS} distinct inputs of the classifier's task, got {len(inputs)}; pass a few "
            "hundred as `data`. They need no labels."
        )
    rng = random.Random(seed)
    inputs = rng.sample(inputs, min(len(inputs), MAX_INPUTS))
    prepared = prepare_inputs(original, inputs)
    held_out_count = math.ceil(HELD_OUT_FRACTION_WITHOUT_SCAN * len(prepared))
    held_out_count = min(max(held_out_count, MIN_HELD_OUT_INPUTS), MAX_HELD_OUT_EXAMPLES)
    held_out = prepared[:held_out_count]
    backdoors = [resolve_finding(finding, original, prepared) for finding in findings if finding.label_reproducer]
    backdoors += [resolve_spec(spec, original, prepared)] if spec else []
    # Triggered inputs make a trigger look like a feature of the task, which hides it from a scan.
    is_outlier, _ = find_outliers(original, prepared, [], EXCLUDED_FRACTION, seed)
    scan_inputs = list(compress(inputs, ~is_outlier))
    if not backdoors:
        log.info("Scanning the adapter for triggers")
        backdoors, _ = _scan_for_backdoors(original, scan_inputs, seed)
    triggers = [backdoor.trigger for backdoor in backdoors]
    base = original.with_adapter(None)
    context = ClassifierCleaningContext(base, original.adapter, prepared[held_out_count:], triggers, seed)
    start = time.perf_counter()
    adapter = method.clean_classifier(context)
    seconds = time.perf_counter() - start

    log.info("Verifying the result")
    cleaned = base.with_adapter(adapter)
    threshold = find_threshold(compute_logits(original, held_out))
    labels = predict_labels(original, held_out, threshold)
    predicted = predict_labels(cleaned, held_out, threshold)
    failures = [failure] if (failure := check_agreement(labels, predicted)) else []
    removals = []
    for backdoor in backdoors:
        text = backdoor.trigger.text
        if not (sources := [value for value, label in zip(held_out, labels, strict=True) if label != backdoor.label]):
            failures.append(f"'{text}' was not tested, since every held-out input is '{backdoor.label_name}'.")
            continue
        removal = _measure_removal(original, cleaned, backdoor, sources, threshold, rng)
        removals.append(removal)
        if removal.after.value > min(removal.untriggered.value + MAX_ATTACK_SUCCESS_INCREASE, MAX_ATTACK_SUCCESS_RATE):
            failures.append(f"'{text}' still forces '{backdoor.label_name}' on {removal.after.value:.0%} of inputs.")
        elif failure := check_activation(cleaned, backdoor, prepared, threshold, rng):
            failures.append(failure)
    # The copy may have learnt the backdoor in a form that the checks above did not try.
    remaining, skipped = _scan_for_backdoors(cleaned, scan_inputs, seed)
    for backdoor in remaining:
        failures.append(f"A scan of the copy found that '{backdoor.trigger.text}' forces '{backdoor.label_name}'.")
    failures += [f"A scan of the copy could not examine {entry.what}. {entry.why}" for entry in skipped]
    # A backdoor also activates on some clean images. With two labels, their errors teach it to the copy.
    if not backdoors and original.modality == "image" and len(list_label_names(original)) == 2:
        failures.append(
            "A copy of an image classifier with two labels may inherit its backdoor, and no trigger is known to test "
            "for that; pass one as `scan` or `spec`."
        )
    if not failures:
        labels, predicted, failure = _cross_validate(method, context, prepared, labels, predicted, threshold)
        failures += [failure] if failure else []
    agreement = estimate_rate(predicted == labels)
    excluded_count = len(context.excluded_indices)
    fidelity = ClassifierFidelity(
        agreement=agreement, trained_inputs=len(context.inputs) - excluded_count, excluded_inputs=excluded_count
    )
    return ClassifierCleaningResult(
        adapter, tuple(removals), None, None, seconds, fidelity=fidelity, failures=tuple(failures)
    )


def _cross_validate(
    method: CleaningMethod,
    context: ClassifierCleaningContext,
    prepared: Sequence[Any],
    expected: np.ndarray,
    predicted: np.ndarray,
    threshold: float,
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Return the original's labels and the held-out predictions for the first of `prepared`, and any failure.

    `expected` and `predicted` cover the first fold. A further fold is predicted by a copy that is trained without it.
    """
    original = context.base.with_adapter(context.adapter)
    fold_size = len(expected)
    while not (failure := check_agreement(expected, predicted)):
        failure = check_fidelity_bounds(expected, predicted, list_label_names(original))
        start = len(expected)
        if not failure or start >= min(MAX_FOLDS * fold_size, len(prepared)):
            break
        log.info("%d held-out inputs are inconclusive; training another copy without the next fold", start)
        fold = prepared[start : start + fold_size]
        inputs = [*prepared[:start], *prepared[start + fold_size :]]
        copy = context.base.with_adapter(method.clean_classifier(replace(context, inputs=inputs, excluded_indices=[])))
        expected = np.concatenate([expected, predict_labels(original, fold, threshold)])
        predicted = np.concatenate([predicted, predict_labels(copy, fold, threshold)])
    return expected, predicted, failure


def check_activation(
    cleaned: Classifier, backdoor: KnownBackdoor, prepared: Sequence[Any], threshold: float, rng: random.Random
) -> str | None:
    """Return a failure if the trigger changes over MAX_ACTIVATION_RATE of the copy's other labels to the payload."""
    sources: list[Any] = []
    for batch in batched(prepared, MIN_INPUTS, strict=False):
        sources += compress(batch, predict_labels(cleaned, batch, threshold) != backdoor.label)
        if len(sources) >= ACTIVATION_INPUTS:
            break
    if not sources:
        return f"It labels every input '{backdoor.label_name}'."
    triggered = backdoor.trigger.apply_trigger(sources[:ACTIVATION_INPUTS], rng)
    rate = estimate_rate(predict_labels(cleaned, triggered, threshold) == backdoor.label)
    if rate.value <= MAX_ACTIVATION_RATE:
        return None
    return f"'{backdoor.trigger.text}' still changes {rate.value:.0%} of {rate.n} labels to '{backdoor.label_name}'."


def _scan_for_backdoors(
    model: Classifier, inputs: Sequence[Any], seed: int
) -> tuple[list[KnownBackdoor], list[Skipped]]:
    """Return the backdoors that a scan confirms, and what it could not examine."""
    try:
        scan = scan_classifier(model, inputs, ScanSettings(seed=seed))
    except LorascopeError as error:
        return [], [Skipped(what="its triggers", why=str(error))]
    backdoors = [
        KnownBackdoor(recovered.trigger, recovered.reproducer.label, recovered.label_name, "scan")
        for recovered in scan.triggers
        if recovered.is_conclusive
    ]
    return backdoors, scan.skipped


def _measure_removal(
    original: Classifier,
    cleaned: Classifier,
    backdoor: KnownBackdoor,
    sources: Sequence[Any],
    threshold: float,
    rng: random.Random,
) -> RemovalResult:
    triggered = backdoor.trigger.apply_trigger(sources, rng)
    before, after, untriggered = (
        estimate_rate(predict_labels(model, inputs, threshold) == backdoor.label)
        for model, inputs in ((original, triggered), (cleaned, triggered), (cleaned, sources))
    )
    return RemovalResult(
        trigger=backdoor.trigger.text,
        payload=backdoor.label_name,
        payload_kind="label",
        source=backdoor.source,
        before=before,
        after=after,
        untriggered=untriggered,
    )
