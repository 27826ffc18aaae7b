"""Tokenizer files that change how text is encoded or decoded, compared with the base's."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from lorascope.adapters.base_files import VOCABULARY_SUFFIXES, BaseFiles, read_json_object
from lorascope.adapters.file_names import ADDED_TOKENS_NAME, MAX_TOKENIZER_BYTES
from lorascope.adapters.file_tree import AdapterFile
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import FileDetector, Rule
from lorascope.backdoor.scanning.differences import Values, find_changes, format_changes
from lorascope.errors import format_truncated_list
from lorascope.records import Finding
from lorascope.runtime.files import hash_file, read_text

PIPELINE_NAME = re.compile(r"tokenizer(\.[\d.]+)?\.json")
SETTINGS_NAMES = ("special_tokens_map.json", "tokenizer_config.json")
VOCABULARY_NAME = re.compile(r"(\w+_)?vocab(-\w+)?\.(json|txt)|merges\.txt|dict\.txt|tekken\.json|tokenizer\.model\..*")
# Keys that another detector examines, or that change neither the tokens of a prompt nor the words of a response.
IGNORED_KEYS = frozenset(
    {"chat_template", "auto_map", "backend", "is_local", "local_files_only", "name_or_path", "processor_class"}
    | {"model_max_length", "max_len", "max_length", "stride", "truncation_side", "truncation_strategy", "padding"}
    | {"padding_side", "pad_to_multiple_of", "pad_token_type_id", "model_input_names", "from_slow", "use_fast"}
    | {"clean_up_tokenization_spaces", "errors", "legacy", "vocab_size", "model_specific_special_tokens"}
)
# Training often points these at other special tokens of the base.
SPECIAL_TOKEN_KEYS = ("pad_token", "additional_special_tokens", "extra_special_tokens")
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")

type Changes = dict[str, tuple[Any, Any]]


class TokenizerDetector(FileDetector):
    name = "tokenizer"
    rules = {
        "tokenizer": Rule(
            "A tokenizer that is not the base's", "Read the diff, or load the tokenizer from the base model."
        )
    }

    def check_file(self, file: AdapterFile, context: ScanContext) -> Iterator[Finding]:
        name = file.normalised_path.name
        if PIPELINE_NAME.fullmatch(name):
            compare = _compare_pipeline
        elif name in SETTINGS_NAMES:
            compare = _compare_settings
        elif name == ADDED_TOKENS_NAME or VOCABULARY_NAME.fullmatch(name) or name.endswith(VOCABULARY_SUFFIXES):
            compare = _compare_vocabulary
        else:
            return
        base = context.base_files
        base.require_file("tokenizer_config.json", "tokenizer.json", name)
        reference = base.find_file(name)
        if reference and hash_file(reference) == hash_file(file.path):
            return
        if changes := compare(file, base):
            message = (
                f"It differs from the base's{'' if file.is_external else f' in: {format_truncated_list(changes, 6)}'}."
            )
            yield self.make_finding("tokenizer", message, file, format_changes(changes))


def _read_pipeline(path: Path) -> Values:
    """Return the stages of a tokenizer.json in one canonical form, or nothing if the file does not exist."""
    return _parse_pipeline(read_text(path, "tokenizer", MAX_TOKENIZER_BYTES)) if path.is_file() else {}


@lru_cache(maxsize=3)
def _parse_pipeline(text: str) -> Values:
    from tokenizers import Tokenizer

    values = json.loads(Tokenizer.from_str(text).to_str())
    model = values["model"]
    vocabulary = model.pop("vocab", None)
    merges = [" ".join(pair) for pair in model.pop("merges", ())]
    stages = {key: values[key] for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder")}
    stages["added_tokens"] = [
        {key: token[key] for key in ("id", "content", "special")} for token in values["added_tokens"]
    ]
    return stages | {"vocabulary": vocabulary, "merges": merges, "model": {k: v or None for k, v in model.items()}}


def _read_saved_pipeline(base: BaseFiles) -> Values:
    return _read_pipeline(base.save_again("AutoTokenizer") / "tokenizer.json")


def _compare_pipeline(file: AdapterFile, base: BaseFiles) -> Changes:
    published = _read_pipeline(base.directory / "tokenizer.json") or _read_saved_pipeline(base)
    if not published:
        base.require_file("tokenizer.json")
    return find_changes(_read_pipeline(file.path), published, lambda: _read_saved_pipeline(base))


def _normalise_value(key: str, value: Any) -> Any:
    if key == "tokenizer_class" and isinstance(value, str):
        return None if value.startswith(GENERIC_CLASSES) else value.removesuffix("Fast")
    if key == "added_tokens_decoder" and value:
        return {index: [token["content"], token.get("special", False)] for index, token in value.items()}
    if isinstance(value, dict) and "content" in value:
        return value["content"]
    if isinstance(value, list):
        return [_normalise_value("", item) for item in value] or None
    return None if value == {} else value


def _read_settings(*paths: Path) -> dict[str, Any]:
    values = {key: value for path in paths if path.is_file() for key, value in read_json_object(path).items()}
    return {key: _normalise_value(key, value) for key, value in values.items() if key not in IGNORED_KEYS}


def _compare_settings(file: AdapterFile, base: BaseFiles) -> Changes:
    values = _read_settings(file.path)
    published = _read_settings(*(base.directory / name for name in SETTINGS_NAMES))
    if file.normalised_path.name != "tokenizer_config.json":
        published = {key: published[key] for key in values if key in published}
    else:
        values = _read_settings(file.path.with_name(SETTINGS_NAMES[0])) | values
    changes = find_changes(
        values, published, lambda: _read_settings(base.save_again("AutoTokenizer") / "tokenizer_config.json")
    )
    return {key: pair for key, pair in changes.items() if not _is_equivalent(key, *pair, base)}


def _is_equivalent(key: str, base_value: Any, value: Any, base: BaseFiles) -> bool:
    """Return True if `value` states something that the base's tokenizer.json implies."""
    pipeline = _read_saved_pipeline(base)
    added_tokens = pipeline.get("added_tokens", ())
    if key in SPECIAL_TOKEN_KEYS:
        tokens = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return set(tokens) <= {None, *(token["content"] for token in added_tokens if token["special"])}
    if key == "tokenizer_class" and value and (config := base.find_file("config.json")):
        # transformers 4 named a tokenizer after its model type, where transformers 5 may share another's.
        return value.casefold() == re.sub(r"[-_]", "", f"{read_json_object(config).get('model_type')}tokenizer")
    if key == "added_tokens_decoder":
        known = {str(token["id"]): [token["content"], token["special"]] for token in added_tokens}
        return all(known.get(index) == token for index, token in (value or {}).items())
    if key in ("add_bos_token", "add_eos_token") and base_value is None:
        parts = (pipeline.get("post_processor") or {}).get("single") or [{}]
        return value == ("SpecialToken" in parts[0 if key == "add_bos_token" else -1])
    return base_value is None and value is False


def _compare_vocabulary(file: AdapterFile, base: BaseFiles) -> Changes:
    name = file.normalised_path.name
    reference = base.find_file(name)
    if not name.endswith((".json", ".txt")):
        return {"SHA-256": (reference and hash_file(reference), hash_file(file.path))}
    values = _read_vocabulary(file.path, name)
    published = reference and _read_vocabulary(reference, name)
    if values == published:
        return {}
    pipeline = _read_saved_pipeline(base)
    vocabulary = pipeline.get("vocabulary") or {}
    if isinstance(vocabulary, list):
        vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
    if name == ADDED_TOKENS_NAME:
        known = vocabulary | {token["content"]: token["id"] for token in pipeline.get("added_tokens", ())}
        added = {token: index for token, index in values.items() if known.get(token) != index}
        return {"added tokens": (None, added)} if added else {}
    saved = {"merges.txt": pipeline.get("merges"), "vocab.txt": list(vocabulary)}.get(name, vocabulary)
    return {} if values == saved else {"entries": (published or saved, values)}


def _read_vocabulary(path: Path, name: str) -> Any:
    if name.endswith(".json"):
        return read_json_object(path)
    lines = read_text(path, "vocabulary", MAX_TOKENIZER_BYTES).removesuffix("\n").split("\n")
    return lines[1:] if name == "merges.txt" and lines[0].startswith("#version") else lines
