"""Builds the documents of a study and of the demo."""

from collections import Counter
from collections.abc import Sequence

from lorascope.records import ClaimComparison, ClaimResult, DemoRecord, StudyRecord, StudyTable, TableCell
from lorascope.report.backdoor_views import plant_view
from lorascope.report.cleaning_views import clean_view
from lorascope.report.document import Block, Document, Heading, Table, format_estimate, format_number
from lorascope.report.extraction_views import extract_view
from lorascope.report.scan_views import scan_view

VERDICT_LABELS = {
    "held": "supported",
    "did not hold": "refuted",
    "too close to tell": "inconclusive",
    "not tested": "not tested",
}


def _format_cell(cell: TableCell) -> str:
    paper = "" if cell.paper is None else f" (paper: {format_number(cell.paper, cell.unit)})"
    return format_estimate(cell.ours, cell.unit) + paper


def _build_table_blocks(table: StudyTable) -> list[Block]:
    columns = []
    for index, name in enumerate(table.columns):
        sample_sizes = sorted({estimate.n for _, cells in table.rows if (estimate := cells[index].ours)})
        columns.append(f"{name} (n={'/'.join(map(str, sample_sizes))})" if sample_sizes else name)
    rows = [(label, *map(_format_cell, cells)) for label, cells in table.rows]
    return [Heading(table.title), *filter(None, [table.note, table.plot]), Table(("", *columns), rows)]


def _format_verdict(check: ClaimComparison) -> str:
    return VERDICT_LABELS[check.verdict] + (f" (at the {check.limit})" if check.limit else "")


def _build_claim_blocks(claims: Sequence[ClaimResult]) -> list[Block]:
    rows = []
    comparisons = []
    for number, claim in enumerate(claims, 1):
        ours = "-"
        verdict = VERDICT_LABELS[claim.verdict]
        if weakest := claim.find_weakest_check():
            ours = format_estimate(weakest.difference, weakest.unit)
            ours += f" (weakest: {weakest.label})" if len(claim.checks) > 1 else ""
            verdict = _format_verdict(weakest)
        rows.append((str(number), claim.text, claim.paper or "-", ours, verdict, claim.note))
        for check in claim.checks:
            difference = format_estimate(check.difference, check.unit)
            margin = format_number(check.margin, check.unit)
            comparisons.append((str(number), check.label, difference, margin, _format_verdict(check)))
    return [
        Table(("", "Claim", "Paper", "Ours", "Verdict", "Note"), rows),
        Table(
            ("Claim", "Comparison", "Difference", "Must exceed", "Verdict"),
            comparisons,
            "Comparisons",
            is_collapsed=True,
        ),
    ]


def _describe_run(record: StudyRecord) -> str:
    intervals = "Brackets show 95% intervals over the test items."
    if len(record.seeds) > 1:
        intervals = (
            f"Values are means over {len(record.seeds)} seeds, and brackets show Student's 95% intervals over the "
            "seeds, for fixed test items. Where every seed gave the same value, the interval is over the test items."
        )
    cpu_time = "" if record.cpu_minutes is None else f", and {record.cpu_minutes:.1f} minutes of CPU time"
    return f"{intervals} The {record.cost.jobs} jobs took {record.compute_minutes:.1f} minutes{cpu_time}."


def build_study_document(record: StudyRecord) -> Document:
    cost = record.cost
    blocks: list[Block] = [record.note] if record.note else []
    if record.dry_run:
        conclusion = (
            f"Nothing was run. {cost.jobs_left} of {cost.jobs} jobs are left: about {cost.teraflops:,.0f} TFLOP, or "
            f"very roughly {cost.minutes:,.0f} minutes on this machine."
        )
        return Document(record.title, conclusion, blocks)
    blocks.append(_describe_run(record))
    conclusion = f"All {cost.jobs} jobs are done."
    if record.claims:
        counts = Counter(VERDICT_LABELS[claim.verdict] for claim in record.claims)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        conclusion = f"Of {len(record.claims)} claim{'s' * (len(record.claims) > 1)}: {summary}."
        blocks[:0] = _build_claim_blocks(record.claims)
    blocks += [block for table in record.tables for block in _build_table_blocks(table)]
    return Document(record.title, conclusion, [*blocks, *record.illustrations])


def build_demo_document(record: DemoRecord) -> Document:
    parts = {"Planting a test backdoor in a language model's adapter": plant_view(record.plant)}
    if record.clean and record.clean.scan:
        parts["Detecting it with no trigger given"] = scan_view(record.clean.scan)
        parts["Removing it"] = clean_view(record.clean)
    parts["Cloning an image classifier's adapter"] = extract_view(record.extraction)
    blocks = [block for title, part in parts.items() for block in (Heading(title), part.conclusion, *part.blocks)]
    *_, backdoor, cloning = parts.values()
    conclusion = f"{backdoor.conclusion} In the extraction audit: {cloning.conclusion}"
    return Document("lorascope demo", conclusion, [*blocks, f"The report is in {record.report}."])
