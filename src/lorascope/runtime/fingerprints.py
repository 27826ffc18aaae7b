"""Digests of the code and the models that a stored result depends on."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from lorascope.runtime.files import hash_file, hash_values, iterate_files
from lorascope.runtime.hub import limit_hub_timeouts

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_code_fingerprint() -> str:
    """Return a digest of lorascope's version and of its files, which can change under one version."""
    return hash_values(version("lorascope"), _hash_package(PACKAGE_DIRECTORY))


def compute_model_fingerprint(name: str, config_name: str = "config.json") -> str | None:
    """Return the digest of a local model's files, or the commit of a Hub model, whose repository has `config_name`.

    Offline, the commit is the cached one. The result is None if the model is unavailable, which loading then reports.
    """
    from huggingface_hub import hf_hub_download

    if (directory := Path(name).expanduser()).is_dir():
        return _hash_directory(directory)
    repository, _, revision = name.partition("@")
    limit_hub_timeouts()
    try:
        return Path(hf_hub_download(repository, config_name, revision=revision or None)).parent.name
    except Exception:  # The Hub client raises its own, its HTTP library's and the system's errors.
        return None


def _hash_directory(directory: Path) -> str:
    """Return a digest of the tree without hidden paths and bytecode, which git, download tools and Python rewrite."""
    paths = (file.relative_to(directory) for file in iterate_files(directory))
    included = (path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts))
    return hash_values({path.as_posix(): hash_file(directory / path) for path in included})


# A process runs the code that it imported, whatever happens to the files afterwards.
_hash_package = cache(_hash_directory)
