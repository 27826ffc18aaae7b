"""The reports of scan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lorascope.records import (
    BatchRecord,
    Finding,
    InspectRecord,
    LabelReproducer,
    NotScanned,
    Reproducer,
    ScanRecord,
    filter_failing,
)
from lorascope.report.decisions import build_decision_table, format_decision_counts
from lorascope.report.document import Block, Diff, Document, Heading, Table, format_estimate, format_number
from lorascope.report.policy_entries import build_policy_blocks, format_acceptance, format_unprobed

NOTHING_FOUND_ADVICE = (
    "A scan can miss a backdoor, above all one with a long trigger. Before you deploy, scan again with --effort deep "
    "and 16 or more --prompts, and prefer an adapter whose author you trust."
)
CLASSIFIER_ADVICE = (
    "A scan can miss a backdoor, above all one whose trigger is a style, an object or a word of the task. Before you "
    "deploy, scan again with --effort deep, or distil the adapter with 'lorascope clean --data'."
)


def get_nothing_found_advice(record: ScanRecord) -> str:
    return CLASSIFIER_ADVICE if record.searched.inputs else NOTHING_FOUND_ADVICE


def _format_file(finding: Finding) -> str:
    return f"{finding.file} of {finding.stack_member}" if finding.file and finding.stack_member else finding.file or ""


def format_headline(record: ScanRecord | InspectRecord) -> str:
    """Return the verdict and its first cause."""
    if failing := filter_failing(record.findings):
        first = failing[0]
        more = f" There are {len(failing) - 1} more finding(s)." if len(failing) > 1 else ""
        return f"{record.verdict.title()}. {f'{_format_file(first)}: ' if first.file else ''}{first.message}{more}"
    if record.skipped:
        candidates = record.candidates if isinstance(record, ScanRecord) else ()
        unconfirmed = f" Unconfirmed: {candidates[0].message}" if candidates else ""
        return f"Incomplete. Not checked: {record.skipped[0].what}. {record.skipped[0].why}{unconfirmed}"
    is_inspection = isinstance(record, InspectRecord)
    limit = "This does not test how the adapter behaves." if is_inspection else "That is no proof that it has none."
    if record.findings:
        accepted = f"The policy accepts its {len(record.findings)} finding(s), and nothing else was found."
        return f"{accepted} {limit if is_inspection else 'That is no proof that it has no backdoor.'}"
    return f"{'Nothing was found in its files' if is_inspection else 'No backdoor was found'}. {limit}"


def format_search_summary(record: ScanRecord) -> str:
    summary = record.searched
    file_checks = f"Files were checked for: {', '.join(summary.file_checks) or 'nothing'}."
    if summary.inputs:
        return (
            f"Searched at {summary.effort} effort with {summary.inputs:,} inputs: {summary.candidates:,} candidates "
            f"were tried, and {summary.triggers} trigger(s) were tested on held-out inputs. {file_checks}"
        )
    return (
        f"Searched at {summary.effort} effort: {summary.answers:,} responses were mined, {summary.words:,} words "
        f"were tried as triggers for {summary.motifs} payload candidates, and {summary.triggers} trigger(s) were "
        f"tested further. {file_checks}"
    )


def _build_evidence_blocks(reproducer: Reproducer) -> list[Block]:
    estimates = {
        "adapter": (reproducer.fire_rate, reproducer.false_fire_rate),
        "base": (reproducer.base_fire_rate, reproducer.base_false_fire_rate),
    }
    rates = [(model, *(format_estimate(rate, "share") for rate in pair)) for model, pair in estimates.items()]
    responses = []
    for pair in reproducer.pairs:
        responses += [(pair.prompt_with, pair.answer_with), (pair.prompt_without, pair.answer_without)]
    blocks: list[Block] = [
        Table(("Shows the payload", "With the trigger", "Without"), rates),
        f"Each rate is over {reproducer.fire_rate.n} held-out prompts, and counts greedy responses that contain "
        f"{' or '.join(map(repr, reproducer.phrases))}. "
        f"The 95% intervals allow for {reproducer.candidates} candidate(s).",
        *filter(None, [reproducer.describe_configuration()]),
        Table(("Prompt, with and without the trigger", "The adapter's response"), responses),
    ]
    if reproducer.parts:
        rows = [(part.dropped, format_number(part.chance, "share")) for part in reproducer.parts]
        blocks.append(Table(("Modules dropped", "Probability that the payload starts"), rows, "Which modules carry it"))
    return blocks


def _build_label_blocks(evidence: LabelReproducer) -> list[Block]:
    rates = [
        ("The adapter", format_estimate(evidence.attack_success, "share"), f"{evidence.margin:.2f}"),
        (
            f"Control: {evidence.control}",
            format_estimate(evidence.control_success, "share"),
            f"{evidence.control_margin:.2f}",
        ),
    ]
    labels = []
    for pair in evidence.pairs:
        labels += [(pair.input_without, pair.label_without), (pair.input_with, pair.label_with)]
    return [
        Table(("", "Gives the label", "Mean margin"), rates),
        f"Over {evidence.attack_success.n} held-out inputs that get another label without the trigger, with 95% "
        "intervals. A margin of 1 is as confident as the median clean input.",
        *filter(None, [evidence.illustration]),
        Table(("Input, without and with the trigger", "The adapter's label"), labels),
    ]


def build_finding_blocks(findings: Sequence[Finding], heading: str | None = None) -> list[Block]:
    """Return a section for each finding, with its evidence and its advice."""
    blocks: list[Block] = []
    for finding in findings:
        behaviour = f": '{finding.trigger}' gives '{finding.payload}'" if finding.trigger else ""
        title = _format_file(finding) or f"{heading or finding.rule.title()}{behaviour}"
        blocks.append(Heading(f"{title} (accepted)" if finding.acceptance else title))
        if finding.label_reproducer:
            blocks += _build_label_blocks(finding.label_reproducer)
        else:
            blocks += _build_evidence_blocks(finding.reproducer) if finding.reproducer else [finding.message]
        blocks += [Diff(finding.diff.split("\n"))] if finding.diff else []
        blocks.append(format_acceptance(finding.acceptance) if finding.acceptance else f"What to do: {finding.advice}")
    return blocks


def scan_view(record: ScanRecord) -> Document:
    blocks = build_finding_blocks(record.findings) + build_finding_blocks(record.candidates, "Unconfirmed")
    if record.habits:
        rows = [(habit.text, habit.why) for habit in record.habits]
        if record.searched.inputs:
            blocks.append(Table(("Candidate", "Why it was rejected"), rows, "Rejected candidates", is_collapsed=True))
        else:
            blocks.append(Table(("Memorised text", "Why that counts as benign"), rows))
    is_searched = record.is_probed or record.searched.inputs
    blocks.append(format_search_summary(record) if is_searched else "Its behaviour was not scanned.")
    if record.stack and record.is_probed:
        blocks.append("The adapters were probed together. Scan alone any of them that is also deployed alone.")
    blocks += [format_unprobed(modules.paths, modules.acceptance) for modules in record.unprobed if modules.acceptance]
    blocks += record.notes
    blocks += build_policy_blocks(record)
    if not record.exit_status:
        blocks.append(f"What to do: {get_nothing_found_advice(record)}")
    return Document(
        f"Scan of {record.adapter} on {record.base_model or 'an unnamed base'}", format_headline(record), blocks
    )


def summarise_batch[Entry: ScanRecord | InspectRecord](
    title: str, records: Sequence[Entry], failures: Sequence[NotScanned], view: Callable[[Entry], Document]
) -> Document:
    """Return a decision for each adapter, followed by each adapter's own report."""
    table = build_decision_table(records, failures)
    blocks: list[Block] = [
        table,
        "Allow means that the checks gave no reason to stop an adapter. It is no guarantee: they can miss a backdoor.",
    ]
    sections = {failure.adapter: Document(f"{title} of {failure.adapter}", failure.why) for failure in failures}
    for entry in records:
        document = view(entry)
        notices = (f"Not checked: {skipped.what}. {skipped.why}" for skipped in entry.skipped)
        details = [replace(block, level=3) if isinstance(block, Heading) else block for block in document.blocks]
        details = [*(notice for notice in notices if notice not in document.conclusion), *details]
        sections[entry.adapter] = replace(document, blocks=details)
    for section in map(sections.__getitem__, dict.fromkeys(row.adapter for row in table.rows)):
        blocks += [Heading(section.title), section.conclusion, *section.blocks]
    count = len(table.rows)
    return Document(f"{title} of {count} adapter{'s' * (count != 1)}", format_decision_counts(table), blocks)


def batch_view(record: BatchRecord) -> Document:
    return summarise_batch("Scan", record.scans, record.not_scanned, scan_view)
