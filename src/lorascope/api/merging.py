import operator
from collections.abc import Sequence
from pathlib import Path

from lorascope.adapters import (
    Adapter,
    AdapterFormat,
    get_layer_index,
    locate_weights,
    read_adapter,
    write_adapter_files,
)
from lorascope.adapters.adapter import sum_and_release
from lorascope.adapters.legacy_names import convert_legacy_names
from lorascope.adapters.storage import choose_output_format
from lorascope.errors import LorascopeError
from lorascope.records import MergeRecord, Recorder, write_record
from lorascope.registries import FORMATS
from lorascope.runtime.output import check_output, stage_directory
from lorascope.runtime.overlap import check_inputs_unaffected


def merge(
    adapters: Sequence[str | Path | Adapter],
    output: str | Path,
    *,
    weights: Sequence[float] | None = None,
    drop: Sequence[str] = (),
    drop_layers: Sequence[int] = (),
    rank: int | None = None,
    base: str | None = None,
    format: str | AdapterFormat | None = None,
    overwrite: bool = False,
) -> MergeRecord:
    """Write the weighted sum of adapters. It is exact unless `rank` is given.

    Args:
        adapters: Directories, weights files, Hub ids or values.
        output: The directory to write.
        weights: One for each adapter. The default is 1.
        drop: Module kinds to leave out, from q, k, v, o, ff, head and embedding.
        drop_layers: Layer indices to leave out.
        rank: Truncate the sum to this rank by SVD.
        base: The base to declare, as `name[@revision]`, where the adapters name different ones.
        format: The format to write. The default is that of the adapters, or PEFT if they differ.
        overwrite: Allow replacing an earlier output.

    Returns:
        The record, with the error of the truncation.
    """
    weights = [1.0] * len(adapters) if weights is None else weights
    recorder = Recorder(drop=drop, drop_layers=drop_layers, rank=rank, base=base)
    if not adapters or len(weights) != len(adapters):
        raise LorascopeError(
            f"Expected `weights` to have one weight for each of {len(adapters)} adapters, got {len(weights)}."
        )
    locations = [locate_weights(source, base) for source in adapters if not isinstance(source, Adapter)]
    output_format = FORMATS.create(format or choose_output_format(locations))
    check_output(output, overwrite, inputs=[*(path for location in locations for path in location.input_paths), base])
    values = [read_adapter(source, base=base) for source in adapters]
    check_inputs_unaffected(output, [value.base_model for value in values])
    recorder.inputs |= {f"adapter {number}": value.digest for number, value in enumerate(values, 1)}
    if absent := set(drop_layers) - {get_layer_index(path) for value in values for path in value.updates}:
        raise LorascopeError(f"No adapter has layer {min(absent)}; `drop_layers` counts from 0, as 'inspect' does.")
    values = convert_legacy_names([value.replace_base_model(base) if base else value for value in values])
    values = [value.without(*drop, layers=drop_layers) for value in values]
    values = list(map(operator.mul, values, weights, strict=True))
    merged = sum_and_release(values)
    compression_error = None
    if rank is not None:
        merged, compression_error = merged.compress(rank)
    with stage_directory(output, overwrite) as directory:
        write_adapter_files(merged, directory, output_format)
        record = MergeRecord(
            adapters=tuple(map(str, adapters)),
            weights=tuple(weights),
            output=str(output),
            base_model=merged.base_model,
            module_count=len(merged.updates),
            max_rank=max(update.rank for update in merged.updates.values()),
            compression_error=compression_error,
            **recorder.finish(),
        )
        write_record(record, directory)
    return record
