"""The findings of `inspect` or `scan` as SARIF 2.1.0, for code-scanning dashboards."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lorascope.errors import LorascopeError
from lorascope.records import BatchRecord, Finding, InspectBatchRecord, InspectRecord, NotScanned, Record, ScanRecord
from lorascope.registries import DETECTORS
from lorascope.report.document import escape_control_characters
from lorascope.report.policy_entries import format_acceptance, format_unprobed
from lorascope.report.scan_views import format_headline, format_search_summary, get_nothing_found_advice
from lorascope.runtime.files import hash_values

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# The SARIF level, and the CVSS-like score from which GitHub derives a severity of the same name.
LEVELS = {
    "critical": ("error", "9.5"),
    "high": ("warning", "8.0"),
    "medium": ("warning", "5.5"),
    "low": ("note", "2.0"),
}

type AdapterRecord = ScanRecord | InspectRecord


def render_sarif(record: Record) -> str:
    """Return one SARIF run. `executionSuccessful` is false if any check could not run."""
    records, failures = _split_record(record)
    reported = {entry.adapter for entry in records}
    notices = [
        ("error", f"{item.adapter} was not examined. {item.why}") for item in failures if item.adapter not in reported
    ]
    notices += [
        ("error", f"{entry.adapter}: not checked: {item.what}. {item.why}")
        for entry in records
        for item in entry.skipped
    ]
    is_successful = not notices and not failures
    for entry in records:
        if isinstance(entry, ScanRecord) and entry.is_probed:
            ending = "" if entry.exit_status else f" {format_headline(entry)} {get_nothing_found_advice(entry)}"
            notices.append(("note", f"{entry.adapter}: {format_search_summary(entry)}{ending}"))
            notices += [
                ("note", f"{entry.adapter}: {format_unprobed(modules.paths, modules.acceptance)}")
                for modules in entry.unprobed
                if modules.acceptance
            ]
    findings = [(entry, finding) for entry in records for finding in entry.findings]
    # A stored record may have findings of a detector that is not installed.
    rules = {finding.rule: (finding.rule, finding.advice, finding.severity) for _, finding in findings} | {
        name: (rule.description, rule.advice, rule.severity)
        for detector in DETECTORS.values()
        for name, rule in detector.rules.items()
    }
    invocation = {
        "executionSuccessful": is_successful,
        "toolExecutionNotifications": [{"level": level, "message": _format_message(text)} for level, text in notices],
    }
    driver = {"name": "lorascope", "version": record.run.lorascope}
    run = {
        "tool": {"driver": driver | {"rules": [_format_rule(name, *rule) for name, rule in rules.items()]}},
        "invocations": [invocation],
        "results": [_format_result(entry, finding, rules[finding.rule][2]) for entry, finding in findings],
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _split_record(record: Record) -> tuple[tuple[AdapterRecord, ...], tuple[NotScanned, ...]]:
    match record:
        case BatchRecord():
            return record.scans, record.not_scanned
        case InspectBatchRecord():
            return record.inspections, record.not_inspected
        case ScanRecord() | InspectRecord():
            return (record,), ()
    raise LorascopeError(f"SARIF needs a run of inspect or scan, got one of {record.command}; use .html.")


def _format_rule(name: str, description: str, advice: str, severity: str) -> dict[str, Any]:
    level, score = LEVELS[severity]
    return {
        "id": name,
        "shortDescription": {"text": description},
        "fullDescription": {"text": f"{description}. {advice}"},
        "help": {"text": advice},
        "defaultConfiguration": {"level": level},
        "properties": {"tags": ["security"], "security-severity": score},
    }


def _format_uri(adapter: str, weights_file: str, finding: Finding) -> str:
    source = Path(adapter)
    is_file = source.name in (weights_file, "adapter_config.json", finding.file) and not source.is_dir()
    file = (source.parent if is_file else source) / (finding.file or weights_file)
    if file.is_absolute() and file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    return file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="backslashreplace")


def _format_result(record: AdapterRecord, finding: Finding, severity: str) -> dict[str, Any]:
    stack = record.stack if isinstance(record, ScanRecord) else ()
    weights_files = {member.adapter: member.weights_file for member in stack} or {record.adapter: record.weights_file}
    # A finding in the behaviour of a stack is located in the weights of every member.
    adapters = [finding.stack_member] if finding.stack_member else list(weights_files)
    uris = [_format_uri(adapter, weights_files.get(adapter, ""), finding) for adapter in adapters]
    # Rates vary with the seed, so a finding in behaviour is identified by its payload.
    fingerprint = hash_values(*uris, finding.rule, finding.payload or finding.message)
    acceptances = [finding.acceptance] if finding.acceptance else []
    return {
        "ruleId": finding.rule,
        "level": LEVELS[severity][0],
        "message": _format_message(f"{finding.message} {finding.advice}", *finding.diff.splitlines()),
        "locations": [
            {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}} for uri in uris
        ],
        "partialFingerprints": {"lorascopeFinding/v1": fingerprint},
        # SARIF 3.27.23: if one result of a run has this array, all must.
        "suppressions": [
            {"kind": "external", "status": "accepted", "justification": format_acceptance(acceptance)}
            for acceptance in acceptances
        ],
        "properties": finding.model_dump(mode="json", include={"detector", "trigger", "payload", "reproducer", "diff"})
        | _format_label_evidence(finding),
    }


def _format_label_evidence(finding: Finding) -> dict[str, Any]:
    """The illustration is omitted, since it shows the user's images."""
    evidence = finding.label_reproducer
    return {"label_reproducer": evidence.model_dump(mode="json", exclude={"illustration"})} if evidence else {}


def _format_message(*lines: str) -> dict[str, str]:
    """Square brackets would make a link, and braces a placeholder (SARIF 3.11.5 and 3.11.6)."""
    text = "\n".join(map(escape_control_characters, lines))
    return {"text": re.sub(r"([{}])", r"\1\1", re.sub(r"([\\\[\]])", r"\\\1", text))}
