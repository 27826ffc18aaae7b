"""The command line: parse, call the API, render. Nothing heavy is imported until a command runs."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from lorascope.cli import (
    clean,
    defend,
    demo,
    evaluate,
    extract,
    inspect,
    merge,
    plant,
    report,
    scan,
    serve,
    study,
    synth,
    train,
    watermark,
)
from lorascope.cli.command import CheckedCommand
from lorascope.errors import LorascopeError

COMMANDS = {
    "demo": demo,
    "inspect": inspect,
    "scan": scan,
    "clean": clean,
    "merge": merge,
    "train": train,
    "plant": plant,
    "eval": evaluate,
    "synth": synth,
    "extract": extract,
    "defend": defend,
    "serve": serve,
    "watermark": watermark,
    "study": study,
    "report": report,
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lorascope {version('lorascope')}")
        raise typer.Exit


def _parse_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Audit LoRA adapters for backdoors and for how cheaply they can be cloned."""


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Return the application. If `arguments` start with a command, it has only that, since each is slow to build."""
    app = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Exit status: 0 done and nothing found, 1 findings, 2 a check or the job could not run.",
    )
    for name in COMMANDS.keys() & arguments[:1] or COMMANDS:
        app.command(name, cls=CheckedCommand)(COMMANDS[name].execute)
    return app


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # Its extensions would report the uncollected objects as leaks.
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Imports create many objects and no garbage, so collections during them and at exit only cost time.
        gc.set_threshold(20_000)
        atexit.register(_skip_final_collection)
        # pydantic would read every installed package's metadata to find plug-ins, which no command uses.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        build_app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="lorascope")
    except SystemExit as system_exit:
        if system_exit.code == 130:
            print("Interrupted; no half-written output was left.", file=sys.stderr)
        raise
    except (LorascopeError, OSError, MemoryError) as error:
        from lorascope.report import escape_control_characters

        print(f"Error: {escape_control_characters(_format_error(error))}", file=sys.stderr)
        sys.exit(2)
    except Exception:  # Python's own status for a crash is 1, which here would read as a finding.
        traceback.print_exc()
        sys.exit(2)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError):
        location = f" at {error.filename}" if error.filename else ""
        return f"{error.strerror or error}{location}; check the path, its permissions and the free space."
    return "Memory ran out; use a smaller model or batch." if isinstance(error, MemoryError) else str(error)
