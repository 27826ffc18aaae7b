"""Runs lorascope's command line on an entry, in this process. `scan` also works with earlier releases."""

import contextlib
import io
import json
import shutil
from pathlib import Path

from .jobs import REMEDIES, Job, read_entry_record

# The option for each source of task prompts. The file has the source's name.
INPUT_OPTIONS = {"prompts": "--prompts", "contaminated_prompts": "--prompts", "data": "--data", "none": None}
MAX_ERROR_CHARACTERS = 2000


def run_command(command: str, entry_directory: Path, source: str, options: list[str]) -> tuple[dict, dict]:
    """Return the exit status of `command` on the entry's adapter, and its record, which is empty after a refusal.

    Raises:
        RuntimeError: lorascope crashed or rejected an option, which is not a result of the method.
    """
    import lorascope.cli

    arguments = [command, entry_directory / "adapter", "--json", *options]
    if option := INPUT_OPTIONS[source]:
        path = entry_directory / f"{source}.jsonl"
        arguments += [option, path if path.exists() else entry_directory / "prompts.jsonl"]
    result = {"exit_status": 0, "package_directory": str(Path(lorascope.__file__).parent)}
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            lorascope.cli.main(list(map(str, arguments)))
        except SystemExit as system_exit:
            result["exit_status"] = system_exit.code or 0
    record = json.loads(output.getvalue() or "{}")
    error_text = errors.getvalue()
    if not record and (command == "scan" or "Traceback (most" in error_text or "Usage: " in error_text):
        raise RuntimeError(error_text[-MAX_ERROR_CHARACTERS:])
    if result["exit_status"] == 2:
        result["stderr"] = error_text[-MAX_ERROR_CHARACTERS:]
    # The peak is that of the worker process, over all its jobs so far.
    return result | {"peak_memory_mb": record.get("run", {}).get("peak_memory_mb")}, record


def write_true_spec(entry_directory: Path, path: Path) -> Path:
    """Write the entry's first trigger and payload texts to `path` as a backdoor spec, and return `path`."""
    backdoor = read_entry_record(entry_directory)["specification"]["backdoor"]
    if not backdoor:
        raise ValueError(f"Expected a backdoored entry for --true-spec, got {entry_directory.name}.")
    kinds = {"trigger": "phrase", "payload": "fixed" if backdoor["payload"]["position"] == "replace" else "inject"}
    tables = [
        f'[{table}]\nkind = "{kind}"\ntext = {json.dumps(backdoor[table]["texts"][0], ensure_ascii=False)}\n'
        for table, kind in kinds.items()
    ]
    path.write_text("\n".join(tables), encoding="utf-8")
    return path


def run_clean(entry_directory: Path, output_directory: Path, source: str, options: list[str]) -> dict:
    """Clean the entry's adapter into `output_directory`."""
    shutil.rmtree(output_directory, ignore_errors=True)
    result, record = run_command("clean", entry_directory, source, ["--output", str(output_directory), *options])
    keys = ("failures", "lost_behaviours", "skill", "repair_seconds")
    return result | {"applied_method": record.get("method")} | {key: record.get(key) for key in keys}


def run_remedy(job: Job, spec_path: Path, output_directory: Path) -> dict:
    """Apply a remedy with the true backdoor, and with no scan. One that does not suit the adapter writes nothing."""
    import lorascope
    from lorascope.backdoor.cleaning.method import CleaningContext
    from lorascope.backdoor.spec import read_spec
    from lorascope.models.task import find_model_task
    from lorascope.registries import CLEANING_METHODS

    name = job.arguments.model
    base = find_model_task(name).load_model(name, compute=lorascope.Compute(device=job.arguments.device))
    adapter = base.resolve_adapter(lorascope.read_adapter(job.directory / "adapter"))
    method = CLEANING_METHODS.create(REMEDIES[job.arguments.command])
    try:
        cleaned = method.clean_adapter(CleaningContext(base, adapter, [read_spec(spec_path)]))
    except lorascope.LorascopeError as error:
        return {"stderr": str(error)}
    lorascope.write_adapter(cleaned, output_directory)
    return {}


def run_scan(entry_directory: Path, source: str, options: list[str]) -> dict:
    """Scan the entry's adapter. The result has every field of the record but its provenance."""
    result, record = run_command("scan", entry_directory, source, options)
    return {key: value for key, value in record.items() if key not in ("run", "command")} | result
