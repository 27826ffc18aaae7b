"""Builds and installs the example package of docs/extending.md, and runs that page's commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.build import build_wheel

import lorascope
from lorascope import registries
from lorascope.runtime.registry import Registry

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"```(sh|python|toml)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text(BLOCKS["toml"])
    Path("extra_audits.py").write_text(BLOCKS["python"])
    with zipfile.ZipFile(Path("dist", build_wheel("dist"))) as wheel:
        wheel.extractall("site")
    Path("extra_audits.py").unlink()
    monkeypatch.syspath_prepend(tmp_path / "site")
    for registry in vars(registries).values():
        if isinstance(registry, Registry):
            assert len(registry) > 0  # Fills the cache, which monkeypatch restores afterwards.
            monkeypatch.delattr(registry, "_entries")
    yield tmp_path / "site"
    sys.modules.pop("extra_audits", None)


def test_installed_extensions_run_from_cli(site_directory, cli, specimens, victim, data):
    shutil.copytree(specimens / "backdoored", "downloaded")
    shutil.copytree(victim, "victim")
    shutil.copytree(data, "images")
    results = [cli(*shlex.split(line)[1:], "--json") for line in BLOCKS["sh"].splitlines()]
    assert [status for status, _, _ in results] == [0, 1, 1, 0], results
    _, inspection, cleaning, extraction = (json.loads(output) for _, output, _ in results)
    original = lorascope.read_adapter("downloaded")
    path, update = next(iter(original.updates.items()))
    assert Path("scaled/adapter.npz").is_file()
    assert lorascope.read_adapter("scaled").updates[path].norm() == pytest.approx(10000 * update.norm(), rel=1e-4)
    assert {finding["detector"] for finding in inspection["findings"]} == {"large-update"}
    assert cleaning["method"] == "shrink:factor=0.1"
    assert lorascope.read_adapter("shrunk").updates[path].norm() == pytest.approx(0.1 * update.norm(), rel=1e-4)
    assert "mirrored" in {result["attack"] for result in extraction["results"]}
    assert extraction["defence"] == "tempered"


@pytest.mark.parametrize(
    ("command", "names"),
    [("scan", ["large-update"]), ("clean", ["shrink"]), ("merge", ["npz"]), ("extract", ["mirrored", "tempered"])],
)
def test_help_lists_installed_extensions(command, names, site_directory):
    search_path = os.pathsep.join(filter(None, [str(site_directory), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "COLUMNS": "1000"}
    arguments = [sys.executable, "-m", "lorascope", command, "--help"]
    output = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True).stdout
    assert [name for name in names if name not in output] == []


def test_class_instead_of_instance_is_refused():
    with pytest.raises(lorascope.LorascopeError, match="got the class Probe"):
        registries.ATTACKS.format_choice(registries.ATTACKS["probe"])
