from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    file: Annotated[Path, Argument(help="The study, in TOML.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The directory for its work and report.")] = None,
    data: Annotated[Path | None, Option(help="The directory that the study's data paths start from.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate the cost of what is left, and run nothing.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Run a grid of experiments and compare the results with a paper's. Run it again to resume."""
    compute = lorascope.Compute(device=device, precision=precision)
    run_command(
        lambda: lorascope.run_study(file, output, data=data, dry_run=dry_run, compute=compute, ray=ray), as_json
    )
