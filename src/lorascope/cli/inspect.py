from typing import Annotated

from typer import Argument

import lorascope
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    adapters: Annotated[
        list[str], Argument(metavar="ADAPTER...", help="Adapters, directories of adapters, or Hub ids.")
    ],
    base: options.Base = None,
    policy: options.Policy = None,
    html: options.Html = None,
    sarif: options.Sarif = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Check every file of an adapter, with no model. Exits 1 for a finding, and 2 if a check could not run."""

    def call_api() -> lorascope.Record:
        from lorascope.api.sources import is_one_adapter

        if is_one_adapter(adapters):
            return lorascope.inspect(adapters[0], base=base, policy=policy)
        return lorascope.inspect_many(adapters, base=base, policy=policy)

    run_command(call_api, as_json, html, overwrite, sarif=sarif)
