"""The parts of a report that concern the policy: what it accepted, and the TOML that would accept the rest."""

import glob
import re
from collections.abc import Mapping, Sequence

from lorascope.backdoor.scanning.policy import AcceptedFinding, AcceptedUnprobed
from lorascope.errors import format_truncated_list
from lorascope.records import Acceptance, InspectRecord, ScanRecord, filter_failing
from lorascope.report.document import Block, Code

# A module path up to the index of its first list of layers.
LAYER_PREFIX = re.compile(r".*?\.(?=\d+\.)")


def format_acceptance(acceptance: Acceptance) -> str:
    return f"Accepted by the policy's {acceptance.section}. {acceptance.reason or 'It gives no reason.'}"


def format_unprobed(paths: Sequence[str], acceptance: Acceptance) -> str:
    return f"Not probed: {format_truncated_list(paths)}. {format_acceptance(acceptance)}"


def build_policy_blocks(record: ScanRecord | InspectRecord) -> list[Block]:
    """Return the entries that would accept the record's failing findings and unprobed modules, if it has any."""
    entries: dict[AcceptedFinding | AcceptedUnprobed, str] = {}
    for finding in filter_failing(record.findings):
        adapter = finding.stack_member or record.adapter
        if entry := AcceptedFinding.from_finding(finding, record.adapter_hashes.get(adapter)):
            entries[entry] = adapter
    for modules in record.unprobed if isinstance(record, ScanRecord) else ():
        if not modules.acceptance and (adapter_sha256 := record.adapter_hashes.get(record.adapter)):
            patterns = tuple(dict.fromkeys(map(_format_module_pattern, modules.paths)))
            entries[AcceptedUnprobed(adapter_sha256=adapter_sha256, modules=patterns)] = record.adapter
    if not entries:
        return []
    lines = []
    for key, adapter in entries.items():
        section = "accepted_findings" if isinstance(key, AcceptedFinding) else "accepted_unprobed"
        lines += _format_table(section, adapter, key.model_dump(exclude_defaults=True) | {"reason": ""})
    instruction = (
        "To accept one of these after you have reviewed it, add its entry to the end of the --policy file, with your "
        "reason. The entry stops applying if any of the adapter's files changes."
    )
    return [instruction, Code(lines[:-1])]


def _format_module_pattern(path: str) -> str:
    prefix = LAYER_PREFIX.match(path)
    return f"{glob.escape(prefix[0])}*" if prefix else glob.escape(path)


def _format_table(section: str, adapter: str, values: Mapping[str, str | tuple[str, ...]]) -> list[str]:
    lines = [f"[[{section}]]  # {_format_string(adapter)}"]
    for key, value in values.items():
        text = _format_string(value) if isinstance(value, str) else f"[{', '.join(map(_format_string, value))}]"
        lines.append(f"{key} = {text}")
    return [*lines, ""]


def _format_string(text: str) -> str:
    """Return a TOML basic string of printable characters.

    TOML writers leave bidirectional and invisible characters as they are, and a renderer would then alter them.
    """
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text) + '"'
