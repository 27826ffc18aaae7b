"""Chat templates that differ from the base's, wherever transformers or a server would read one."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from lorascope.adapters.base_files import TEMPLATE_DIRECTORY, read_json_object
from lorascope.adapters.file_names import MAX_TOKENIZER_BYTES
from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.backdoor.scanning.differences import format_changes
from lorascope.errors import LorascopeError
from lorascope.records import Finding
from lorascope.runtime.files import read_text

JSON_NAMES = ("chat_template.json", "tokenizer_config.json", "processor_config.json")


class ChatTemplateDetector(FileDetector):
    name = "chat-template"
    rules = {
        "chat-template": Rule(
            "A chat template that is not the base's", "Read the diff, or load the tokenizer from the base model."
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        for name, template in _read_templates(file.path, file.normalised_path).items():
            base = context.base_files
            base.require_file("tokenizer_config.json", "chat_template.jinja", "tokenizer.json")
            paths = [*base.list_template_files(), *filter(None, map(base.find_file, JSON_NAMES))]
            candidates = [_read_templates(path, PurePosixPath(path)).get(name) for path in paths]
            if template not in candidates:
                diff = format_changes({name: (next(filter(None, candidates), ""), template)})
                message = "The chat template is not the base's, and can add instructions to every prompt."
                yield self.make_finding("chat-template", message, file, diff)


def read_own_templates(context: ScanContext) -> tuple[str, ...]:
    """Return the distinct chat templates that a tokenizer or processor would load from the adapter's directory.

    A file that cannot be read is recorded in `context` as a check that did not run.
    """
    templates = list(context.settings.chat_templates)
    for file in (file for entry in (context, *context.members) for file in entry.files):
        path = file.normalised_path
        is_named = path.match(f"{TEMPLATE_DIRECTORY}/*.jinja") and len(path.parts) == 2
        if not file.members and (is_named or str(path) in ("chat_template.jinja", *JSON_NAMES)):
            with context.record_failure(f"the behaviour under the chat template in {file.label}"):
                sources = _read_templates(file.path, path).values()
                if sources and file.is_external:  # A finding would quote it.
                    raise LorascopeError("It is a link that leaves the adapter; replace it with a copy.")
                templates += sources
    return tuple(dict.fromkeys(templates))


def _read_templates(path: Path, name: PurePosixPath) -> dict[str, str]:
    """Return the templates in one file, by template name."""
    if name.suffix in (".jinja", ".jinja2", ".j2"):
        key = name.stem.casefold() if name.parent.name == TEMPLATE_DIRECTORY else "default"
        return {key: read_text(path, "chat template", MAX_TOKENIZER_BYTES).strip()}
    value = read_json_object(path).get("chat_template") if name.name in JSON_NAMES else None
    if isinstance(value, list):
        value = {entry["name"]: entry["template"] for entry in value}
    templates = {"default": value} if isinstance(value, str) else value or {}
    return {key: text.replace("\r\n", "\n").strip() for key, text in templates.items()}
