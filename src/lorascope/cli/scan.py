from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command
from lorascope.registries import DETECTORS


def execute(
    adapters: Annotated[
        list[str], Argument(metavar="ADAPTER...", help="Adapters, directories of adapters, or Hub ids.")
    ],
    prompts: Annotated[Path | None, Option(help="Your own ordinary prompts: one on each line, or a data set.")] = None,
    data: Annotated[
        str | None, Option(help="Clean inputs of a classifier: images or texts, with or without labels.")
    ] = None,
    system_prompt: Annotated[
        Path | None, Option(help="A text file with your deployment's system prompt, to probe with as well.")
    ] = None,
    stack: Annotated[bool, Option("--stack", help="Probe the sum of the adapters, as deployed together.")] = False,
    policy: options.Policy = None,
    effort: options.Effort = defaults.EFFORT,
    detector: Annotated[
        list[str] | None,
        Option(help=f"Run only these, from {', '.join(DETECTORS)}. Leaving one out makes the scan incomplete."),
    ] = None,
    base: options.Base = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    ray: options.Ray = None,
    html: options.Html = None,
    sarif: options.Sarif = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Search for a backdoor without being told its trigger. Exits 1 for a finding, and 2 if a check could not run."""
    compute = lorascope.Compute(device=device, precision=precision)
    keywords: dict[str, Any] = {"prompts": prompts, "system_prompt": system_prompt, "policy": policy, "base": base}
    keywords |= {"effort": effort, "detectors": detector or (), "seed": seed, "compute": compute, "data": data}

    def call_api() -> lorascope.Record:
        from lorascope.api.sources import is_one_adapter

        if stack:
            return lorascope.scan_stack(adapters, ray=ray, **keywords)
        if is_one_adapter(adapters) and not ray:
            return lorascope.scan(adapters[0], **keywords)
        return lorascope.scan_many(adapters, ray=ray, **keywords)

    run_command(call_api, as_json, html, overwrite, sarif=sarif)
