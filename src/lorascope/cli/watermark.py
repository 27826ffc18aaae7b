from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    suspect: Annotated[str, Argument(help="An adapter, or the URL of an endpoint that you may query.")],
    marks: Annotated[Path, Option(help="The directory that the watermark defence filled.")],
    level: Annotated[
        float, Option(help="The accepted probability of flagging an independent model.")
    ] = defaults.WATERMARK_LEVEL,
    classes: options.Classes = None,
    base: options.Base = None,
    protocol: options.EndpointProtocol = None,
    scores: options.Scores = None,
    input_name: options.InputName = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    html: options.Html = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Test whether a model was cloned from your watermarked service, and through which API key. Exits 1 if it was."""
    run_command(
        lambda: lorascope.verify_watermark(
            suspect,
            marks=marks,
            level=level,
            classes=classes,
            base=base,
            connection=lorascope.Connection().copy_with(protocol=protocol, scores=scores, input_name=input_name),
            compute=lorascope.Compute(device=device, precision=precision),
        ),
        as_json,
        html,
        overwrite,
    )
