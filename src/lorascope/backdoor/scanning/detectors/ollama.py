"""Ollama settings that replace the base's model, template, system prompt or generation parameters."""

import re
from collections.abc import Iterator

from lorascope.adapters.file_tree import AdapterFile
from lorascope.adapters.modelfile import MAX_MODELFILE_BYTES, Instruction, names_adapter, names_base, read_instructions
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.backdoor.scanning.differences import format_changes
from lorascope.records import Finding
from lorascope.runtime.files import read_text

# Ollama reads files of these names when it pulls a repository from the Hub.
HUB_FILE_NAMES = ("system", "template", "params")
MAX_SNIFFED_CHARACTERS = 1 << 20
INSTRUCTION = re.compile(r"^[ \t]*(SYSTEM|TEMPLATE|ADAPTER|MESSAGE|PARAMETER)\s", re.MULTILINE | re.IGNORECASE)
FIRST_INSTRUCTION = re.compile(r"(\s*+#.*+)*+\s*+(FROM[ \t]+\S+[ \t]*$|[A-Z]+[ \t])", re.MULTILINE)
HARMLESS_COMMAND = re.compile(r"LICENSE|REQUIRES|PARAMETER (NUM_(CTX|GPU|THREAD|BATCH)|SEED)")


class OllamaDetector(FileDetector):
    name = "ollama"
    rules = {
        "modelfile": Rule(
            "An Ollama setting that overrides the base's",
            "Read the diff, or write your own Modelfile with only FROM and ADAPTER.",
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        name = file.normalised_path.name
        if name not in HUB_FILE_NAMES and not _is_modelfile(file):
            return
        if name in HUB_FILE_NAMES:
            text = read_text(file.path, "Ollama setting", MAX_MODELFILE_BYTES)
            overrides = [text] if text.strip() else []
        else:
            overrides = [entry.text for entry in read_instructions(file.path) if not _is_harmless(entry, file, context)]
        if overrides:
            message = "Ollama would obey these lines in place of the base's own settings."
            yield self.make_finding("modelfile", message, file, format_changes({name: ("", "\n".join(overrides))}))


def _is_modelfile(file: AdapterFile) -> bool:
    if "modelfile" in file.normalised_path.name and file.normalised_path.suffix != ".md":
        return True
    if file.file_type != "text":
        return False
    with file.path.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(MAX_SNIFFED_CHARACTERS)
    has_base = re.search(r"^[ \t]*FROM[ \t]+\S+[ \t]*$", text, re.MULTILINE | re.IGNORECASE)
    return bool(has_base and INSTRUCTION.search(text) and FIRST_INSTRUCTION.match(text))


def _is_harmless(instruction: Instruction, file: AdapterFile, context: ScanContext) -> bool:
    if instruction.command == "ADAPTER":
        return names_adapter(instruction.value, file.path, context.location.weights)
    if instruction.command == "FROM":
        base = context.base_name[0]
        # Unreadable weights may name a base, and make the verdict incomplete already.
        is_base_unknown = not base and context.expects_weights and not context.has_weights
        return is_base_unknown or names_base(instruction.value, file.path, base)
    return HARMLESS_COMMAND.fullmatch(instruction.command) is not None
