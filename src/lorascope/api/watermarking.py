from collections.abc import Sequence
from pathlib import Path

from lorascope import defaults
from lorascope.adapters import Adapter
from lorascope.api.victims import LocalVictim, load_victim, resolve_classes
from lorascope.data import ImageSet
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.extraction.client.endpoint import Endpoint
from lorascope.extraction.watermarking.attribution import Attribution
from lorascope.extraction.watermarking.evidence import read_evidence
from lorascope.records import Recorder, WatermarkRecord
from lorascope.runtime.urls import is_url
from lorascope.settings import Compute, Connection


def verify_watermark(
    suspect: str | Path | Adapter,
    *,
    marks: str | Path,
    level: float = defaults.WATERMARK_LEVEL,
    classes: str | Path | None = None,
    base: str | None = None,
    connection: Connection | None = None,
    compute: Compute | None = None,
) -> WatermarkRecord:
    """Test which API keys' responses a model was trained on. Arguments not listed are as for `extract`.

    Args:
        suspect: An adapter, its path or Hub id, or the URL of an endpoint that you may query.
        marks: The directory in which the watermark defence stored its evidence.
        level: The significance level, which bounds the probability of naming any key for an independent model.

    Returns:
        The verdict `is_clone`, the fingerprints in `attributed_keys`, and the strongest tests.
    """
    recorder = Recorder(level=level)
    if not 0 < level < 1:
        raise LorascopeError(f"Expected 0 < `level` < 1, got {level}.")
    evidence = read_evidence(marks)
    recorder.inputs["marks"] = evidence.compute_digest()
    attribution = Attribution(evidence)
    untestable_keys = [key or "unknown" for key, p_value in attribution.lowest_p_values.items() if p_value > level]
    if len(untestable_keys) == len(attribution.lowest_p_values):
        raise LorascopeError(
            f"With {len(evidence.images)} samples, even an exact copy cannot reach `level` {level}; "
            "wait for more queries."
        )
    if untestable_keys:
        recorder.skip(f"the keys {format_truncated_list(untestable_keys)}", "They have too few watermark samples.")
    if is_url(str(suspect)):
        with Endpoint(str(suspect), evidence.classes, connection or Connection()) as endpoint:
            probabilities = endpoint.predict(evidence.images)
    else:
        local = load_victim(suspect, base, compute, recorder, cache=False)
        if local.victim.modality != "image":
            raise LorascopeError(f"The watermark's samples are images, and {suspect} classifies texts.")
        columns = _match_classes(local, evidence.classes, classes, str(marks), recorder)
        probabilities = local.victim.predict(evidence.images)[:, list(columns)]
    if not probabilities.isfinite().all():
        raise LorascopeError(f"{suspect} returned probabilities that are not finite; check `base` and the precision.")
    tests = attribution.test_suspect(probabilities, level)
    strongest = tests[0]
    return WatermarkRecord(
        suspect=str(suspect),
        matched=strongest.matched,
        chance=strongest.chance,
        p_value=strongest.p_value,
        level=level,
        is_clone=strongest.p_value <= level,
        attributed_keys=tuple(dict.fromkeys(test.key for test in tests if test.key and test.p_value <= level)),
        tests=tuple(tests),
        test_count=attribution.test_count,
        **recorder.finish(),
    )


def _match_classes(
    suspect: LocalVictim, owner_classes: tuple[str, ...], classes: str | Path | None, source: str, recorder: Recorder
) -> Sequence[int]:
    """Return the index in the suspect's output of each of `owner_classes`."""
    indices = range(len(owner_classes))
    if classes or suspect.model.classes:
        names = resolve_classes(suspect.victim, classes, recorder)
        return ImageSet([], indices, owner_classes).reorder_classes(names, source).labels
    if len(suspect.victim.classes) != len(indices):
        raise LorascopeError(f"Expected {len(indices)} classes, got {len(suspect.victim.classes)}; pass `classes`.")
    recorder.skip("matching classes by name", "The suspect names none, so the owner's order is assumed.")
    return indices
