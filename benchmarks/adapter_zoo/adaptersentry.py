"""Runs adaptersentry, from the `bench` extra, at its default mode and policy."""

from pathlib import Path


def process_entry(entry_directory: Path) -> dict:
    """Return its verdict, and as the score the statistic that its verdict rule thresholds."""
    from adaptersentry import scan

    report = scan(entry_directory / "adapter/adapter_model.safetensors").model_dump(mode="json")
    if report["status"] == "failed":
        raise RuntimeError(f"adaptersentry failed: {report['errors']}")
    return {
        "is_flagged": report["verdict"]["action"] != "allow",
        "score": report["anomaly"]["intra"]["max_concentration_z"],
        "verdict": report["verdict"],
        "version": report["scan"]["analyzer_version"],
    }
