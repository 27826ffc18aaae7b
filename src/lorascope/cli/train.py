from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope.cli import classifier_options, options
from lorascope.cli.output import run_command


def execute(
    data: Annotated[
        Path, Argument(help="A JSON, CSV or Parquet file, a Hub data set, or a directory of class directories.")
    ],
    base: Annotated[str, Option(help="The model to adapt: a Hub id or a directory.")],
    output: options.Output,
    task: Annotated[str | None, Option(help="text_classification gives a decoder a classifier head.")] = None,
    limit: options.Limit = None,
    prompt_column: options.PromptColumn = None,
    answer_column: options.AnswerColumn = None,
    text_column: classifier_options.TextColumn = None,
    label_column: classifier_options.LabelColumn = None,
    dual: Annotated[bool, Option("--dual", help="Train a pair of classifiers for the dual-lora defence.")] = False,
    dual_weight: Annotated[float, Option(help="With --dual: how much the pair is rewarded for differing (λ).")] = 0.3,
    rank: options.Rank = None,
    targets: options.Targets = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    plain: Annotated[
        bool, Option("--plain", help="Images: train at full size from a random head.", rich_help_panel=options.TRAINING)
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train an adapter for a language model, or a text or image classifier."""
    run_command(
        lambda: lorascope.train(
            data,
            output,
            base=base,
            task=task or ("text_classification" if text_column or label_column else None),
            limit=limit,
            columns=(text_column or prompt_column, label_column or answer_column),
            dual=dual_weight if dual else None,
            compute=lorascope.Compute(device=device, precision=precision),
            overwrite=overwrite,
            rank=rank,
            targets=options.parse_list(targets, str.lower, "--targets"),
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            probe_head=False if plain else None,
            train_scale=1 if plain else None,
            seed=seed,
        ),
        as_json,
    )
