"""Generates a text classifier's queries from its class names, with a language model."""

import random
import re
from typing import Any

from lorascope.data import TextSet
from lorascope.errors import LorascopeError
from lorascope.extraction.synthesis.class_names import format_class_name
from lorascope.extraction.synthesis.rows import PROMPTS_NAME, RowSynthesiser

DEFAULT_CONTEXT = "a short text"
# The part that varies comes last, so that the requests of a batch share a prefix.
REQUEST = 'Write {context}, in one sentence. {style}Topic: "{subject}"'
# A small model repeats itself unless the request varies.
STYLES = ("Ask a question. ", "Describe a problem. ", "Make a request. ", "Use the first person. ", "Be informal. ")
MAX_QUERY_TOKENS = 28


def extract_query(response: str) -> str:
    """Return the first line of `response` that is not an introduction or a greeting, without quotation marks."""
    lines = (line.strip() for line in response.splitlines())
    line = next((line for line in lines if line and not line.endswith((":", ","))), "")
    return re.sub(r'^[^"]*: *"|["*]', "", line).strip()


class TextSynthesiser(RowSynthesiser):
    """Its rows are a labelled table. A class's name is the query where the response has none."""

    modality = "text"

    def take(self, start: int, count: int) -> TextSet:
        if len(self.rows) < start + count:
            self.write_prompts(start + count)
        rows = self.rows[start : start + count]
        if not all(
            isinstance(r, dict) and isinstance(r.get("text"), str) and r.get("class") in self._classes for r in rows
        ):
            raise LorascopeError(
                f"Expected a `text` and a known `class` in each row of {self.directory / PROMPTS_NAME}; restore it or "
                "use a new directory."
            )
        return TextSet(
            [row["text"] for row in rows], [self._classes.index(row["class"]) for row in rows], self._classes
        )

    def _generate_rows(self, indices: range) -> list[dict[str, Any]]:
        names = self._list_class_names(indices)
        subjects = list(map(format_class_name, names))
        responses = [""] * len(names)
        if self._config.prompting != "no-model":
            requests = [self._build_request(index, subject) for index, subject in zip(indices, subjects, strict=True)]
            seed = random.Random(self._derive_seed(indices[0])).getrandbits(30)
            responses = self._text_generator.generate_texts(
                requests, max_tokens=MAX_QUERY_TOKENS, temperature=0.9, seed=seed
            )
        self.generated_count += len(names)
        return [
            {"text": extract_query(response) or subject, "class": name}
            for name, subject, response in zip(names, subjects, responses, strict=True)
        ]

    def _build_request(self, index: int, subject: str) -> str:
        if re.fullmatch(r"(LABEL )?-?\d+", subject):
            raise LorascopeError(f"Expected class names that describe a text, got '{subject}'; pass `classes`.")
        style = STYLES[index // len(self._classes) % len(STYLES)] if self._config.prompting == "template" else ""
        return REQUEST.format(context=self._config.context or DEFAULT_CONTEXT, style=style, subject=subject)
