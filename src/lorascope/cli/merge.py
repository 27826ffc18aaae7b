from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope.cli import options
from lorascope.cli.output import run_command
from lorascope.registries import FORMATS


def execute(
    adapters: Annotated[list[str], Argument(help="One or more adapters.")],
    output: options.Output,
    weights: Annotated[str | None, Option(help="One for each adapter, such as 1,-0.5.")] = None,
    drop: Annotated[list[str] | None, Option(help="Module kinds to leave out, from q,k,v,o,ff,head.")] = None,
    drop_layers: Annotated[str | None, Option(help="Layers to leave out, such as 0,1,2.")] = None,
    rank: Annotated[int | None, Option(help="Compress the sum to this rank by SVD.")] = None,
    base: options.Base = None,
    format: Annotated[str | None, Option(help=f"One of {', '.join(FORMATS)}. The default is the adapters'.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Add, scale and trim adapters exactly, with no model loaded."""
    run_command(
        lambda: lorascope.merge(
            adapters,
            output,
            weights=options.parse_list(weights, float, "--weights"),
            drop=options.parse_list(",".join(drop or ()), str, "--drop") or (),
            drop_layers=options.parse_list(drop_layers, int, "--drop-layers") or (),
            rank=rank,
            base=base,
            format=format,
            overwrite=overwrite,
        ),
        as_json,
    )
