"""Reads and writes an adapter in any registered format."""

from collections.abc import Sequence
from pathlib import Path

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.format import IMAGE_GENERATION_TASK, AdapterFormat, require_resolved_modules
from lorascope.adapters.location import Location, locate_weights
from lorascope.errors import LorascopeError
from lorascope.registries import FORMATS
from lorascope.runtime.output import stage_directory


def read_adapter(source: str | Path | Adapter, *, base: str | None = None) -> Adapter:
    """Return an adapter as a value. Nothing in its files is imported or executed.

    Args:
        source: A directory, a weights file, or a Hub id. A value is returned as it is.
        base: The base as `name[@revision]`, for a format that needs its config to be read (GGUF). The default is the
            one that the adapter names, which is also the result's `base_model`.
    """
    adapter = source if isinstance(source, Adapter) else locate_weights(source, base).read_adapter()
    require_resolved_modules(adapter)
    return adapter


def write_adapter(
    adapter: Adapter, directory: str | Path, *, format: str | AdapterFormat = "peft", overwrite: bool = False
) -> None:
    """Write an adapter, completely or not at all.

    Args:
        adapter: The value to write.
        directory: The output directory.
        format: A registered format's name, or an instance.
        overwrite: Allow replacing an earlier output in `directory`.
    """
    with stage_directory(directory, overwrite) as staging:
        write_adapter_files(adapter, staging, format)


def write_adapter_files(adapter: Adapter, directory: Path, format: str | AdapterFormat = "peft") -> None:
    """Write an adapter into a directory that the caller is staging."""
    output_format = FORMATS.create(format)
    require_resolved_modules(adapter)
    is_for_image_generator = adapter.task == IMAGE_GENERATION_TASK
    if output_format.is_for_image_generators != is_for_image_generator:
        kind = "an image generator" if is_for_image_generator else "a transformers model"
        remedy = "kohya or diffusers" if is_for_image_generator else "peft"
        raise LorascopeError(
            f"The format '{output_format.name}' cannot hold an adapter for {kind}; use `format` {remedy}."
        )
    directory.mkdir(exist_ok=True)
    output_format.write_adapter(adapter, directory)


def choose_output_format(locations: Sequence[Location]) -> AdapterFormat:
    """Return the format of the first of `locations` if it is writable and can hold them all, and otherwise PEFT."""
    formats = [location.format for location in locations]
    is_uniform = len({format.name for format in formats}) == 1
    if formats and formats[0].is_writable and (is_uniform or formats[0].is_for_image_generators):
        return formats[0]
    return FORMATS.create("peft")
