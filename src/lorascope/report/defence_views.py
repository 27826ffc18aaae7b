"""The reports of defend, serve and watermark."""

from lorascope.records import DefendRecord, Plot, PlotLine, ServeRecord, WatermarkRecord, filter_affordable
from lorascope.report.document import Block, Document, Table, format_estimate
from lorascope.report.extraction_views import format_attack, format_requirement, get_accuracy

STOPPED_ASR = 0.8


def _format_conclusion(record: DefendRecord) -> str:
    baseline = record.results[0]
    baseline_accuracy = f"{baseline.strongest_clone.accuracy:.1%}"
    recommended = next(result for result in record.results if result.defence == record.recommended)
    if recommended is not baseline:
        return (
            f"Deploy {recommended.defence}. Within {baseline.best[-1].budget:,} queries it limits the best clone to "
            f"{recommended.strongest_clone.accuracy:.1%}, down from {baseline_accuracy}. Benign users' accuracy is "
            f"{recommended.honest.accuracy.value:.1%}, against {baseline.honest.accuracy.value:.1%} with no defence."
        )
    best = min(filter_affordable(record.results, record.max_loss), key=lambda result: result.strongest_clone.accuracy)
    if best.strongest_clone.accuracy < baseline.strongest_clone.accuracy_interval[0]:
        return (
            f"Inconclusive on {baseline.honest.accuracy.n:,} test {record.modality}s; add more. {best.defence} did "
            f"best, and limited the best clone to {best.strongest_clone.accuracy:.1%}, against {baseline_accuracy} "
            "with none."
        )
    return (
        f"No defence that costs at most {record.max_loss:.1%} of accuracy made the best clone significantly weaker. "
        f"With none it scores {baseline_accuracy}."
    )


def _format_residual_risk(record: DefendRecord) -> str:
    """Return the sentences that name the attackers that the recommended defence does not stop."""
    recommended = next(result for result in record.results if result.defence == record.recommended)
    clone = recommended.strongest_clone
    noun = f"{record.modality}s"
    attacker = f"{format_attack(clone)}, which reaches an ASR of {clone.asr:.0%} with {clone.queries:,} queries"
    is_stopped = clone.asr_interval[1] < STOPPED_ASR
    sentences = [f"The strongest remaining attacker is {attacker}." if is_stopped else f"Not stopped: {attacker}."]
    if not record.attacker_has_images:
        sentences.append(f"An attacker with {noun} of your classes was not tested; assume that it is not stopped.")
    if (loss := recommended.honest.shifted_accuracy_lost) and loss.value > record.max_loss:
        sentences.append(f"On degraded {noun}, benign users lose {loss.value:.1%} of accuracy, above the limit.")
    return " ".join(sentences)


def defend_view(record: DefendRecord) -> Document:
    count = record.results[0].honest.accuracy.n
    noun = f"{record.modality}s"
    points = []
    attacker_rows = []
    user_rows = []
    for result in record.results:
        cost = result.honest
        accuracy = get_accuracy(result.strongest_clone, count)
        points.append(PlotLine(label=result.defence, x=(cost.accuracy_lost.value,), y=(accuracy,)))
        clone = (format_estimate(accuracy, "share"), format_attack(result.strongest_clone))
        attacker_rows.append((result.defence, *clone, *(format_requirement(n, result.best) for n in result.needed)))
        quality = (format_estimate(cost.accuracy, "share"), format_estimate(cost.brier, "number"))
        shifted = format_estimate(cost.shifted_accuracy_lost, "share") if cost.shifted_accuracy_lost else "not measured"
        distortion = format_estimate(cost.distortion, "share")
        user_rows.append((result.defence, *quality, distortion, shifted, f"{cost.added_ms:.1f}"))
    user_columns = ("Defence", "Accuracy", "Brier score", "Total variation", f"Lost on degraded {noun}", "Added ms")
    levels = [f"Queries for ASR {needed.asr:.0%}" for needed in record.results[0].needed]
    blocks: list[Block] = [
        Plot(x_label="benign accuracy lost", y_label="best clone's accuracy", x_unit="share", lines=tuple(points)),
        Table(("Defence", "Best clone", "Attack", *levels), attacker_rows, "The attacker"),
        Table(user_columns, user_rows, "Benign users"),
        f"Brackets hold 95% intervals over {count:,} test {noun}. ASR and agreement are against the undefended "
        f"victim. A lower Brier score is better calibrated. Clones use {record.backbone}.",
        *record.notes,
    ]
    if not record.attacker_has_images:
        blocks.append(f"This attacker has no {noun} of your classes. One who has is far harder to stop: add --{noun}.")
    conclusion = f"{_format_conclusion(record)} {_format_residual_risk(record)}"
    return Document(f"Defences for {record.victim}", conclusion, blocks)


def serve_view(record: ServeRecord) -> Document:
    inputs = f"{record.pictures:,} {record.modality}s"
    conclusion = f"Served {record.requests:,} requests for {inputs}, and refused {record.refused:,}."
    if record.flagged_keys:
        conclusion += f" Flagged for possible extraction: {', '.join(record.flagged_keys)}."
    title = f"Served {record.adapter} at {record.url} with {record.defence or 'no defence'}"
    return Document(title, conclusion, record.notes)


def watermark_view(record: WatermarkRecord) -> Document:
    verdict = "It was trained on your service's responses" if record.is_clone else "The test shows no cloning"
    if record.attributed_keys:
        noun = "keys" if len(record.attributed_keys) > 1 else "key"
        verdict += f" to the API {noun} {', '.join(record.attributed_keys)}"
    conclusion = f"{verdict}: p = {record.p_value:.2g}, against a significance level of {record.level:g}."
    blocks: list[Block] = [
        f"In the strongest test it matches {format_estimate(record.matched, 'share')} of {record.matched.n:,} "
        f"watermark samples, where an independent model would match about {record.chance:.1%} or fewer. The p-value "
        "also uses the strength of each match.",
        "Testing several suspects multiplies the false positive probability by their number."
        if record.is_clone
        else "That does not rule out cloning: a clone may have seen few watermark samples, or not have learnt them.",
    ]
    if record.tests:
        rows = [
            (test.key or "not recorded", test.method, f"{test.p_value:.2g}", format_estimate(test.matched, "share"))
            for test in record.tests
        ]
        caption = f"The strongest tests, with p-values corrected for all {record.test_count:,}"
        blocks.append(Table(("Key fingerprint", "Method", "p", "Matched"), rows, caption))
    return Document(f"Watermark test of {record.suspect}", conclusion, blocks)
