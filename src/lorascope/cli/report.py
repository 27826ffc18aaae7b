from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    source: Annotated[Path, Argument(metavar="RUN", help="A run record, or an output directory that holds run.json.")],
    output: Annotated[Path, Option("--output", "-o", help="The .html, .md or .sarif file to write.")],
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write the report of an earlier run."""
    run_command(lambda: lorascope.render(source, output, overwrite=overwrite), as_json, use_exit_status=False)
