"""Ollama's Modelfile: its instructions, and the base and the adapter that they name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lorascope.errors import LorascopeError
from lorascope.runtime.files import read_text
from lorascope.runtime.hub import parse_hub_id

MODELFILE_NAME = "Modelfile"
MAX_MODELFILE_BYTES = 4 << 20
# A quoted value continues to the first line that ends with the same quotes.
_INSTRUCTION = re.compile(
    r"""\s*+(?:\#[^\n]*+|(?P<text>
        (?P<command>(?:PARAMETER|MESSAGE)[ \t]\w++|[A-Z]++)[ \t]++
        (?:"{3}(?P<block>.*?)"{3}|"(?!"")(?P<quoted>.*?)"|(?!")(?P<plain>[^\n]*+))[ \t]*+$
    )|(?P<invalid>.++))""",
    re.ASCII | re.DOTALL | re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_LIBRARY_MODEL = re.compile(r"(?!.*\.(?:gguf|bin|safetensors)$)(\w[\w.-]*)(:[\w.-]+)?", re.IGNORECASE)
_HUB_REFERENCE = re.compile(r"(?:https://)?(?:hf|huggingface)\.co/([^:]+)(:[\w.-]+)?")


@dataclass(frozen=True)
class Instruction:
    """One instruction of a Modelfile.

    Attributes:
        command: In upper case, with the name of a parameter or the role of a message. It is empty for invalid text.
        value: The argument, without its quotes.
        text: The instruction as it is written.
    """

    command: str
    value: str
    text: str


def read_instructions(path: Path) -> Iterator[Instruction]:
    """Yield the instructions in `path`. Everything from the first syntax error on is one invalid instruction."""
    text = read_text(path, "Modelfile", MAX_MODELFILE_BYTES)
    # Ollama drops unprintable characters before it looks for closing quotes.
    text = "".join(character for character in text if character.isprintable() or character in "\n\t")
    for match in _INSTRUCTION.finditer(text.rstrip()):
        if match["invalid"]:
            yield Instruction("", "", match["invalid"])
        elif match["command"]:
            value = match["block"] or match["quoted"] or (match["plain"] or "").strip()
            yield Instruction(" ".join(match["command"].upper().split()), value, match["text"].strip())


def read_values(path: Path, command: str) -> list[str]:
    """Return the value of each `command` in the Modelfile `path`."""
    return [instruction.value for instruction in read_instructions(path) if instruction.command == command]


def find_modelfile(weights: Path) -> Path | None:
    """Return the Modelfile beside `weights` if its ADAPTER names that file, or if it cannot be read."""
    path = weights.with_name(MODELFILE_NAME)
    if not path.is_file():
        return None
    try:
        return path if any(names_adapter(value, path, weights) for value in read_values(path, "ADAPTER")) else None
    except LorascopeError, OSError:
        return path  # The file checks report the cause.


def names_adapter(reference: str, modelfile: Path, weights: Path) -> bool:
    """Return True if `reference`, the value of an ADAPTER in `modelfile`, is `weights` or its directory."""
    return (modelfile.parent / reference).resolve() in (weights.parent.resolve(), weights.resolve())


def resolve_base_name(reference: str, modelfile: Path) -> str | None:
    """Return the Hub id or the directory that a FROM names. A bare `owner/name` is in Ollama's registry, so None."""
    if (match := _HUB_REFERENCE.fullmatch(reference)) and parse_hub_id(match[1]):
        return match[1]
    directory = modelfile.parent / reference
    return str(directory.resolve()) if (directory / "config.json").is_file() else None


def names_base(reference: str, modelfile: Path, base: str | None) -> bool:
    """Return True if a FROM names `base`, or a model of Ollama's library that `base` starts with (`llama3.2:1b`).

    With no `base` to contradict, any model of the library passes.
    """
    if base and resolve_base_name(reference, modelfile) in (base, str(Path(base).resolve())):
        return True
    if not (library_model := _LIBRARY_MODEL.fullmatch(reference)):
        return reference == base
    if not base:
        return True
    model, expected = (re.sub(r"[\W_]", "", name.casefold()) for name in (library_model[1], base.rpartition("/")[2]))
    return expected.removeprefix("meta").startswith(model)


def write_modelfile(weights: Path, base_reference: str) -> None:
    """Write the Modelfile that applies `weights` to `base_reference`, beside `weights`."""
    if not base_reference.isprintable() or '"' in base_reference:
        raise LorascopeError(f"A Modelfile cannot name the base {base_reference!r}; name another with `base`.")
    weights.with_name(MODELFILE_NAME).write_text(f"FROM {base_reference}\nADAPTER ./{weights.name}\n", encoding="utf-8")
