"""Resolves the adapter arguments of `inspect` and `scan`."""

from collections.abc import Sequence
from pathlib import Path

from lorascope.adapters import Adapter, AdapterSource, resolve_source
from lorascope.adapters.location import find_adapters
from lorascope.errors import LorascopeError
from lorascope.records import InspectRecord, NotScanned, ScanRecord


def resolve_adapter(adapter: str | Path | Adapter) -> AdapterSource | Adapter:
    """Return the files of one adapter, or the value itself."""
    if isinstance(adapter, Adapter):
        return adapter
    first, *others = find_adapters(resolve_source(adapter))
    if others:
        raise LorascopeError(
            f"{adapter} is a directory of adapters, such as {first.name}; pass it to scan_many or inspect_many."
        )
    return first


def resolve_adapters(adapters: Sequence[str | Path]) -> tuple[list[AdapterSource], list[NotScanned]]:
    """Return the adapters that `adapters` name or contain, and the arguments that could not be located."""
    if not adapters:
        raise LorascopeError("Expected at least one adapter, got none.")
    sources: list[AdapterSource] = []
    failures = []
    for name in dict.fromkeys(map(str, [adapters] if isinstance(adapters, str | Path) else adapters)):
        try:
            sources += find_adapters(resolve_source(name))
        except (LorascopeError, OSError) as error:
            failures.append(NotScanned(adapter=name, why=str(error)))
    return sources, failures


def is_reported(record: InspectRecord | ScanRecord, source: AdapterSource) -> bool:
    """Return False for the files between the adapters of a directory, if every check ran on them and found nothing."""
    return bool(record.findings or record.skipped or not source.excluded)


def is_one_adapter(arguments: Sequence[str]) -> bool:
    """Return True if `arguments` is one name, and that is not a directory of adapters."""
    return len(arguments) == 1 and len(find_adapters(resolve_source(arguments[0]))) == 1
