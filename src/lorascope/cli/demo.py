from pathlib import Path

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    output: options.Output = Path(defaults.DEMO_OUTPUT),
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run both audits on real models with built-in data, and write an HTML report."""
    compute = lorascope.Compute(device=device, precision=precision)
    run_command(lambda: lorascope.demo(output, seed=seed, compute=compute, overwrite=overwrite), as_json)
