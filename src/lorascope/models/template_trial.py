"""A script that renders a chat template as transformers does, and fails if it exceeds the resource limits.

It reads `template`, `renderings` (the variables of each) and `input_length` as JSON from stdin. For each rendering,
it writes an object with either its `text` or its `error`.
"""

import json
import re
import sys
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_BYTES = 512 << 20
MAX_CHARACTERS = 100_000
MAX_ERROR_CHARACTERS = 200


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _dump_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile_template(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _dump_json
    sandbox.globals["raise_exception"] = _raise_exception
    # transformers' `generation` block only marks its content.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source))


def main() -> None:
    trial = json.load(sys.stdin)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    results = []
    for variables in trial["renderings"]:
        try:
            text = _compile_template(trial["template"]).render(tools=None, documents=None, **variables)
        except MemoryError:
            raise
        except Exception as error:  # A template can raise anything.
            results.append({"error": str(error)[:MAX_ERROR_CHARACTERS]})
            continue
        if len(text) > MAX_CHARACTERS + trial["input_length"]:
            sys.exit(1)
        results.append({"text": text})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
