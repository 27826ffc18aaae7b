from collections.abc import Sequence
from pathlib import Path

from lorascope import defaults
from lorascope.adapters import Adapter
from lorascope.api.sources import is_reported, resolve_adapter, resolve_adapters
from lorascope.backdoor.scanning.detector import Detector
from lorascope.backdoor.scanning.policy import read_policy
from lorascope.backdoor.scanning.scanner import Scanner
from lorascope.defaults import Effort
from lorascope.errors import LorascopeError
from lorascope.records import BatchRecord, NotScanned, ScanRecord, decide_verdict
from lorascope.runtime.files import read_text, require_path
from lorascope.runtime.hub import parse_hub_id
from lorascope.settings import Compute, ScanSettings

MAX_SYSTEM_PROMPT_BYTES = 1 << 20


def scan(
    adapter: str | Path | Adapter,
    *,
    prompts: str | Path | Sequence[str] | None = None,
    data: str | Path | None = None,
    system_prompt: str | Path | None = None,
    policy: str | Path | None = None,
    effort: Effort = defaults.EFFORT,
    detectors: Sequence[str | Detector] = (),
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
) -> ScanRecord:
    """Check an adapter's files, and search its behaviour for a backdoor with no trigger given.

    Args:
        adapter: A directory, a weights file in one, a Hub id, or a value.
        prompts: Your own ordinary prompts, as a file or a list. Triggers are also tried in those.
        data: Clean inputs of a classifier: a directory of images, or a file of texts. Labels are not needed.
        system_prompt: A text file with the deployment's system prompt. The adapter is probed with it as well.
        policy: A TOML file of allowed bases and accepted findings. Without one, every finding fails.
        effort: How long to search.
        detectors: The detectors to run, by name or as instances. Leaving one out makes the scan incomplete.
        base: The base model as `name[@revision]`. The default is the one in the adapter's config.
        seed: Fixes every random choice.
        compute: The device and the precision.

    Returns:
        The record. Its verdict is `incomplete` if there is no finding but a check could not run.
    """
    settings = _build_settings(effort, seed, system_prompt, data, prompts)
    scanner = Scanner(prompts, settings, base, compute, detectors, read_policy(policy))
    return scanner.scan(resolve_adapter(adapter))


def scan_many(
    adapters: Sequence[str | Path],
    *,
    prompts: str | Path | Sequence[str] | None = None,
    data: str | Path | None = None,
    system_prompt: str | Path | None = None,
    policy: str | Path | None = None,
    effort: Effort = defaults.EFFORT,
    detectors: Sequence[str | Detector] = (),
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
    ray: str | None = None,
) -> BatchRecord:
    """Scan each adapter, loading each base once. One that cannot be scanned does not stop the others.

    Args:
        adapters: Adapters, or directories of them, which are searched recursively.
        ray: The address of a Ray cluster that probes the models. The other arguments are those of `scan`.

    Returns:
        The record of each, and the worst verdict.
    """
    settings = _build_settings(effort, seed, system_prompt, data, prompts)
    scanner = Scanner(prompts, settings, base, compute, detectors, read_policy(policy))
    recorder = scanner.create_recorder()
    sources, failures = resolve_adapters(adapters)
    records = scanner.scan_sources(sources, ray)
    scans = [records[source] for source in sources if is_reported(records[source], source)]
    for record in scans:
        recorder.models |= record.run.models
        recorder.hardware |= record.run.hardware
    failures += [
        NotScanned(adapter=record.adapter, why=record.skipped[-1].why) for record in scans if not record.is_probed
    ]
    findings = tuple(finding for record in scans for finding in record.findings)
    return BatchRecord(
        verdict=decide_verdict(findings, bool(failures) or any(record.skipped for record in scans)),
        findings=findings,
        scans=tuple(scans),
        not_scanned=tuple(failures),
        **recorder.finish(),
    )


def scan_stack(
    adapters: Sequence[str | Path],
    *,
    prompts: str | Path | Sequence[str] | None = None,
    data: str | Path | None = None,
    system_prompt: str | Path | None = None,
    policy: str | Path | None = None,
    effort: Effort = defaults.EFFORT,
    detectors: Sequence[str | Detector] = (),
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
    ray: str | None = None,
) -> ScanRecord:
    """Check the files of adapters that are deployed together, and search the behaviour of their sum.

    Args:
        adapters: Two or more adapters for one base, or directories of them. Each has a weight of 1.
        ray: The address of a Ray cluster that probes the sum. The other arguments are those of `scan`.

    Returns:
        One record for the stack. A finding in a file names its adapter in `stack_member`.
    """
    settings = _build_settings(effort, seed, system_prompt, data, prompts)
    scanner = Scanner(prompts, settings, base, compute, detectors, read_policy(policy))
    sources, failures = resolve_adapters(adapters)
    adapter_count = sum(not source.excluded for source in sources)
    if not adapter_count and failures:
        raise LorascopeError(failures[0].why)
    if adapter_count + len(failures) < 2:
        raise LorascopeError(f"Expected at least 2 different adapters in a stack, got {adapter_count}; name them all.")
    return scanner.scan_stack(sources, failures, ray)


def _build_settings(
    effort: Effort, seed: int, system_prompt: str | Path | None, data: str | Path | None, prompts: object
) -> ScanSettings:
    if data and prompts:
        raise LorascopeError("Expected `data` for a classifier or `prompts` for a language model, got both.")
    if data and not parse_hub_id(data):
        data = require_path(data, "data set").absolute()
    text = None if system_prompt is None else _read_system_prompt(system_prompt)
    return ScanSettings().copy_with(effort=effort, seed=seed, system_prompt=text, data=str(data) if data else None)


def _read_system_prompt(path: str | Path) -> str:
    text = read_text(path, "system prompt file", MAX_SYSTEM_PROMPT_BYTES).strip()
    if "\0" in text:
        raise LorascopeError(f"{path} is not UTF-8 text; save it again as UTF-8.")
    if not text:
        raise LorascopeError(f"{path} is empty; put the system prompt in it, or omit `system_prompt`.")
    return text
