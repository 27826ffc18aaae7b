from pathlib import Path
from typing import Annotated

from typer import Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command
from lorascope.registries import CLEANING_METHODS


def execute(
    adapter: options.AdapterArgument,
    output: options.Output,
    method: Annotated[
        str | None,
        Option(
            help=f"One of {', '.join(CLEANING_METHODS)}. Settings follow a colon.",
            show_default=f"{defaults.CLEANING_METHOD}, or with no prompts {defaults.CLEANING_METHOD_WITHOUT_PROMPTS}",
        ),
    ] = None,
    data: Annotated[
        str | None, Option(help="Rows of the adapter's task, or a classifier's inputs, on which utility is kept.")
    ] = None,
    prompts: Annotated[Path | None, Option(help="Prompts of the task with no responses, in place of --data.")] = None,
    spec: Annotated[Path | None, Option(help="A backdoor that you know of, to remove as well.")] = None,
    scan: Annotated[Path | None, Option(help="What 'scan --json' printed, whose findings are verified.")] = None,
    prompt_column: options.PromptColumn = None,
    answer_column: options.AnswerColumn = None,
    effort: options.Effort = defaults.EFFORT,
    base: options.Base = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    html: options.Html = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a copy without its backdoors, and check it. Exits 1 if one survives or its utility is lost."""
    run_command(
        lambda: lorascope.clean(
            adapter,
            output,
            method=method,
            data=data,
            columns=(prompt_column, answer_column),
            prompts=prompts,
            spec=spec,
            scan=scan,
            effort=effort,
            base=base,
            seed=seed,
            compute=lorascope.Compute(device=device, precision=precision),
            overwrite=overwrite,
        ),
        as_json,
        html,
        overwrite,
    )
