from pathlib import Path
from typing import Annotated

from typer import Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    adapter: options.AdapterArgument,
    defence: options.Defence = None,
    calibration: options.Calibration = None,
    host: Annotated[str, Option(help="Any other than loopback needs LORASCOPE_SERVE_KEYS.")] = defaults.SERVER_HOST,
    port: Annotated[int, Option(help="0 selects a free port.")] = defaults.SERVER_PORT,
    name: Annotated[str, Option(help="The model's name in URLs.")] = defaults.SERVER_MODEL_NAME,
    quota: Annotated[int | None, Option(help="Inputs that each key may send in --quota-seconds.")] = None,
    quota_seconds: Annotated[
        float, Option(help="The period after which a quota resets.")
    ] = defaults.SERVER_QUOTA_SECONDS,
    throttle: Annotated[
        int | None, Option(help="The quota of a key whose queries are unlike --calibration. 0 blocks it.")
    ] = None,
    access_log: Annotated[Path | None, Option(help="Append each request and alert to this file, as JSON.")] = None,
    max_megabytes: Annotated[float, Option(help="The largest request.")] = defaults.SERVER_MAX_MEGABYTES,
    batch_size: Annotated[int, Option(help="The largest batch of queued inputs.")] = defaults.SERVER_BATCH_SIZE,
    classes: options.Classes = None,
    base: options.Base = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Serve an image or text classifier behind a defence, until Ctrl-C or SIGTERM."""
    run_command(
        lambda: lorascope.serve(
            adapter,
            defence=defence,
            calibration=calibration,
            classes=classes,
            base=base,
            compute=lorascope.Compute(device=device, precision=precision),
            host=host,
            port=port,
            name=name,
            quota=quota,
            quota_seconds=quota_seconds,
            throttle=throttle,
            access_log=access_log,
            max_megabytes=max_megabytes,
            batch_size=batch_size,
        ),
        as_json,
    )
