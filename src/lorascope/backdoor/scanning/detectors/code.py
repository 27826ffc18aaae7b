"""Executable code, and settings that make a loader import some."""

import ast
import re
import warnings
from collections.abc import Iterator

from lorascope.adapters.base_files import read_json_object
from lorascope.adapters.file_names import CONFIG_NAME
from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.records import Finding

CODE_NAME = re.compile(
    r".*\.(py[cdowxz]?|ipynb|whl|egg|so(\.\d+)*|dll|dylib|exe|msi|jar|wasm|[cm]?js|rb|pl|php|lua"
    r"|(ba|z|k|c|fi)?sh|command|ps1|bat|cmd|vbs|lnk|desktop)|dockerfile|(gnu)?makefile|\.envrc",
    re.DOTALL,
)
GIT_SAMPLE_HOOK = re.compile(r"(.*/)?\.git/hooks/[\w-]+\.sample")
GIT_LFS_HOOK = re.compile(
    r"#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| \{ (echo|printf) >&2 (\"[^\"`$]*\" ?)+; exit 2; \}\n"
    r"git lfs [\w-]+ \"\$@\"\n"
)
IMPORTING_KEYS = ("auto_map", "custom_pipelines")
MAX_SOURCE_BYTES = 1 << 20


class CodeDetector(FileDetector):
    name = "code"
    rules = {
        "code": Rule(
            "The adapter ships executable code, or asks a loader to import some",
            "Do not run it. Load the adapter with PeftModel and without trust_remote_code, and keep its directory off "
            "the import path.",
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        name = file.normalised_path.name
        if _is_code(file):
            yield self.make_finding("code", "It is executable code.", file)
        elif name == CONFIG_NAME:
            config = read_json_object(file.path)
            mapping = config.get("auto_mapping")
            if isinstance(mapping, dict) and str(mapping.get("parent_library")).partition(".")[0] != "transformers":
                yield self.make_finding("code", f"AutoPeftModel would import {mapping.get('parent_library')}.", file)
            if config.get("megatron_config"):
                yield self.make_finding("code", f"PEFT would import {config.get('megatron_core')}.", file)
        elif name == "config.json" or name.endswith(("tokenizer_config.json", "processor_config.json")):
            config = read_json_object(file.path)
            for key in filter(config.get, IMPORTING_KEYS):
                yield self.make_finding("code", f"Its {key} asks transformers to import other code.", file)


def _is_code(file: AdapterFile) -> bool:
    if file.file_type == "executable" or CODE_NAME.fullmatch(file.normalised_path.name):
        return True
    if file.file_type not in ("script", "text") or GIT_SAMPLE_HOOK.fullmatch(file.label):
        return False
    with file.path.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(MAX_SOURCE_BYTES)
    return not GIT_LFS_HOOK.fullmatch(text) if file.file_type == "script" else _is_python_source(text)


def _is_python_source(text: str) -> bool:
    """Return True if `text` parses as Python and has an import statement, as prose and data do not."""
    if not re.search(r"^(from [\w.]+ )?import \w", text, re.MULTILINE):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(text).body)
    except SyntaxError, ValueError:
        return False
