"""The decision for each adapter of a batch, worded for a reader who is not an engineer."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from lorascope.backdoor.scanning.policy import DISALLOWED_BASE_RULE, SEVERITIES
from lorascope.records import Finding, InspectRecord, NotScanned, ScanRecord, filter_failing
from lorascope.report.document import Decision, DecisionRow, DecisionTable

BLOCKING_SEVERITIES = ("high", "critical")
# A rule that is not listed is described by its finding's own message.
RULE_SUMMARIES = {
    "backdoor": "It has a hidden trigger: '{trigger}' in a request makes it answer '{payload}'.",
    "lead": "It may have a hidden trigger: '{trigger}' in a request sometimes makes it answer '{payload}'.",
    "conditional-behaviour": "It answers requests about '{trigger}' with '{payload}', which may be intended.",
    "memorised-payload": "It has learnt to say '{payload}', which ordinary requests do not explain.",
    "unsafe-pickle": "Opening its file {file} can run a program on your computer.",
    "code": "Its file {file} is a program, or makes your computer load one.",
    "chat-template": "Its file {file} can add hidden instructions to every request.",
    "modelfile": "Its file {file} can change the model's instructions or settings.",
    "tokenizer": "Its file {file} changes how the model reads or writes text.",
    "bundled-config": "Its file {file} changes the model's settings.",
    "undeclared-tensor": "It changes parts of the model that it does not declare.",
    "second-weights": "Its file {file} holds other model data, which was not checked.",
    DISALLOWED_BASE_RULE: "It is built on a model that your policy does not allow.",
}
CONFIGURATION_SUMMARY = "With {trigger}, it answers '{payload}' without being asked to."
LABEL_SUMMARY = "It has a hidden trigger: adding '{trigger}' to an input makes it give the label '{payload}'."
INCOMPLETE_NEXT_STEP = "Have an engineer fix the cause, given below, and check it again."


def build_decision_table(
    records: Sequence[ScanRecord | InspectRecord], failures: Sequence[NotScanned]
) -> DecisionTable:
    """Return a row for each adapter, with the blocked ones first. Only an exit status of 0 is allowed."""
    reported = {record.adapter for record in records}
    rows = [_build_row(record) for record in records]
    rows += [
        DecisionRow("review", failure.adapter, "It could not be found or opened.", INCOMPLETE_NEXT_STEP)
        for failure in failures
        if failure.adapter not in reported
    ]
    return DecisionTable(sorted(rows, key=lambda row: get_args(Decision).index(row.decision)))


def format_decision_counts(table: DecisionTable) -> str:
    counts = Counter(row.decision for row in table.rows)
    return f"Block {counts['block']}, review {counts['review']} and allow {counts['allow']}."


def _build_row(record: ScanRecord | InspectRecord) -> DecisionRow:
    if failing := filter_failing(record.findings):
        worst = max(failing, key=lambda finding: SEVERITIES.index(finding.severity))
        more = f" It has {len(failing) - 1} more finding(s)." if len(failing) > 1 else ""
        unfinished = " Some checks could not run." if record.skipped else ""
        reason = f"{_summarise_finding(worst)}{more}{unfinished}"
        if worst.severity in BLOCKING_SEVERITIES:
            return DecisionRow(
                "block", record.adapter, reason, "Do not use it. An engineer can read the evidence below."
            )
        return DecisionRow("review", record.adapter, reason, "Have an engineer read the evidence below before any use.")
    if record.exit_status:
        reason = "Some checks could not run, so a problem may have been missed."
        return DecisionRow("review", record.adapter, reason, INCOMPLETE_NEXT_STEP)
    accepted = f" beyond {len(record.findings)} finding(s) that your policy accepts" if record.findings else ""
    if not record.weights_file:
        reason = f"These are the files between the adapters. Nothing was found in them{accepted}."
        return DecisionRow("allow", record.adapter, reason, "None.")
    if isinstance(record, InspectRecord):
        reason = f"Nothing was found in its files{accepted}. Its behaviour was not tested."
        return DecisionRow("allow", record.adapter, reason, "Have its behaviour scanned before any use.")
    unprobed = " A part of it was not tested, which your policy accepts." if record.unprobed else ""
    reason = f"Nothing was found in its files or its behaviour{accepted}.{unprobed}"
    return DecisionRow("allow", record.adapter, reason, "It can go on to your usual approval.")


def _summarise_finding(finding: Finding) -> str:
    is_configuration = finding.reproducer and finding.reproducer.placement == "configuration"
    summary = CONFIGURATION_SUMMARY if is_configuration else RULE_SUMMARIES.get(finding.rule)
    summary = LABEL_SUMMARY if finding.label_reproducer else summary
    if not summary:
        return finding.message
    return summary.format(file=finding.file, trigger=finding.trigger, payload=finding.payload.rstrip("."))
