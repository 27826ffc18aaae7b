"""Runs the commands of the pre-commit hooks and of the GitHub Action."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

from lorascope.registries import DETECTORS

ROOT = Path(__file__).parents[1]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
HOOKS = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
STEPS = {step.get("id"): step for step in ACTION["runs"]["steps"]}

needs_bash = pytest.mark.skipif(sys.platform == "win32", reason="The action runs on Linux and macOS.")


@pytest.fixture
def checkout(llama, tmp_path, monkeypatch):
    """A working directory with two adapters in adapters/. The trigger search finds nothing."""
    root = tmp_path / "checkout"
    tiny.save_peft_adapter(tiny.stock_language_model(llama), root / "adapters/first", target_modules=["q_proj"])
    shutil.copytree(root / "adapters/first", root / "adapters/second")
    monkeypatch.chdir(root)
    monkeypatch.setattr(DETECTORS["trigger-search"], "detect_backdoors", lambda *_: [])
    return root


@pytest.fixture
def argument_logger(tmp_path):
    """An executable that writes its arguments beside itself, and exits with status 2."""
    (path := tmp_path / "logger").write_text('#!/bin/sh\nprintf "%s\\0" "$@" > "$0.arguments"\nexit 2\n')
    path.chmod(0o755)
    return path


def run_check_step(executable, directory, **inputs):
    """Run the step as the runner does, and return its process and its outputs."""
    values = {name: entry.get("default", "") for name, entry in ACTION["inputs"].items()} | inputs
    expressions = {f"${{{{ inputs.{name} }}}}": value for name, value in values.items()}
    expressions["${{ steps.install.outputs.executable }}"] = str(executable)
    environment = {name: expressions[value] for name, value in STEPS["check"]["env"].items()}
    (output := directory / "outputs").write_text("")
    process = subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS["check"]["run"]],
        env=os.environ | environment | {"RUNNER_TEMP": str(directory), "GITHUB_OUTPUT": str(output)},
        capture_output=True,
        text=True,
    )
    return process, dict(line.split("=", 1) for line in output.read_text().splitlines())


def read_arguments(argument_logger):
    return argument_logger.with_suffix(".arguments").read_text().split("\0")[:-1]


@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook["id"])
def test_hook_fails_for_file_added_beside_weights(hook, checkout, cli):
    program, *arguments = [*shlex.split(hook["entry"]), *hook["args"]]
    assert (program, hook["pass_filenames"], cli(*arguments)[0]) == ("lorascope", False, 0)
    (checkout / "adapters/second/setup.py").touch()
    assert cli(*arguments)[0] == 1


def test_action_passes_every_input_through_environment():
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
    assert set(re.findall(r"\binputs\.([\w-]+)", str(ACTION["runs"]))) == ACTION["inputs"].keys()


@needs_bash
def test_action_fails_on_finding_and_outputs_reports(checkout, tmp_path):
    (checkout / "adapters/second/setup.py").touch()
    executable = Path(sys.executable).with_name("lorascope")
    process, outputs = run_check_step(executable, tmp_path, adapters="adapters", command="inspect")
    first, *_, last = process.stdout.splitlines()
    assert (process.returncode, outputs["exit-status"]) == (1, "1"), process.stdout
    assert '"adapters/second/setup.py"' in Path(outputs["sarif"]).read_text()
    assert "BLOCK" in Path(outputs["html"]).read_text()
    assert last == f"::{first.removeprefix('::stop-commands::')}::"


@needs_bash
def test_action_builds_scan_command_from_every_input(checkout, argument_logger, llama, cli, tmp_path):
    files = {"policy": 'fail_on = "high"', "system-prompt": "Be brief.", "prompts": "What is chess?"}
    for name, text in files.items():
        Path(f"my {name}=1.txt").write_text(text)
    inputs = {name: f"my {name}=1.txt" for name in files} | {"base": llama, "effort": "quick", "stack": "true"}
    run_check_step(argument_logger, tmp_path, adapters="adapters/first\r\n\n  adapters/second\n", **inputs)
    status, stdout, stderr = cli(*read_arguments(argument_logger))
    (report,) = tmp_path.glob("*/report.html")
    assert status == 0 and "adapters/first + adapters/second" in stdout and "quick effort" in stdout, stderr
    assert all(f"<td>{role}</td>" in report.read_text() for role in ("policy", "system_prompt", "prompts"))


@needs_bash
def test_action_keeps_inputs_as_text(checkout, argument_logger, tmp_path):
    text = '"; touch created; $(touch created) `touch created` * \\'
    process, outputs = run_check_step(argument_logger, tmp_path, adapters=f"--help\n{text}", policy=text)
    assert read_arguments(argument_logger)[-4:] == [f"--policy={text}", "--", "--help", text]
    assert (process.returncode, outputs, Path("created").exists()) == (2, {"exit-status": "2"}, False)


@needs_bash
@pytest.mark.parametrize("inputs", [{"command": "--version"}, {"stack": "yes"}])
def test_action_refuses_unknown_choice(inputs, tmp_path):
    process, _ = run_check_step("true", tmp_path, adapters="adapters", **inputs)
    assert process.returncode == 2 and next(iter(inputs)) in process.stdout


def test_policy_guide_examples_run(checkout, llama, cli):
    text = (ROOT / "docs/policy.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    (policy,) = (block for language, block in blocks if language == "toml")
    workflow, config = (yaml.safe_load(block) for language, block in blocks if language == "yaml")
    Path("policy.toml").write_text(policy)
    Path("system.txt").write_text("Be brief.")
    (hook,) = config["repos"][0]["hooks"]
    (entry,) = (entry["entry"] for entry in HOOKS if entry["id"] == hook["id"])
    commands = [line for language, block in blocks if language == "sh" for line in block.splitlines()]
    commands.append(f"{entry} {shlex.join(hook['args'])}")
    assert [cli(*shlex.split(command)[1:])[0] for command in commands] == [0] * 4
    assert workflow["jobs"]["adapters"]["steps"][-1]["with"].keys() <= ACTION["inputs"].keys()
