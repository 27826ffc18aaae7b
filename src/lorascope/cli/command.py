"""Checks on the arguments of every command."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from lorascope.errors import LorascopeError, spell_parameters

# A user who repeats one of these expects both values to be used, and the parser would keep only the last.
UNREPEATABLE_OPTIONS = frozenset(
    {"calibration", "data", "drop_layers", "images", "marks", "pool", "prompts", "scan", "spec", "targets", "test"}
    | {"policy", "system_prompt", "weights"}
)
# The options of the API parameters whose names differ.
OPTION_NAMES = {"attacks": "attack", "defences": "defence", "detectors": "detector", "columns": "prompt_column"}
REPORT_OPTIONS = ("html", "sarif")


class CheckedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, parameters = self.make_parser(ctx).parse_args(args=list(args))
        for parameter in parameters:
            if parameter.name in UNREPEATABLE_OPTIONS and parameters.count(parameter) > 1:
                raise LorascopeError(f"{parameter.opts[0]} takes one value, and was given twice; combine them.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """A report may be written inside an input directory, but may replace only an earlier report there."""
        from lorascope.runtime.overlap import check_inputs_unaffected

        values = [value for name, value in ctx.params.items() if name not in (*REPORT_OPTIONS, "output")]
        items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        for report in (Path(ctx.params[name]) for name in REPORT_OPTIONS if ctx.params.get(name)):
            if report.is_file() and (report.suffix.lower() == ".md" or b"lorascope" not in report.read_bytes()):
                check_inputs_unaffected(report, [item for item in items if isinstance(item, str | Path)])
        flags = {option.name: flag for option in self.params for flag in reversed(option.opts) if flag[:2] == "--"}
        flags |= {name: flags[option] for name, option in OPTION_NAMES.items() if option in flags}
        with spell_parameters(flags):
            return super().invoke(ctx)
