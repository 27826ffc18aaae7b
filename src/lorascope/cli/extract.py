from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope import defaults
from lorascope.cli import classifier_options, options
from lorascope.cli.output import run_command


def execute(
    victim: Annotated[
        str,
        Argument(
            help="An adapter, a full model's directory, or your deployment's URL. Token: LORASCOPE_ENDPOINT_TOKEN."
        ),
    ],
    test: options.TestImages,
    budget: options.Budget,
    images: options.Images = None,
    texts: classifier_options.Texts = None,
    pool: options.Pool = None,
    synth: Annotated[Path | None, Option(help="Generate the attacker's inputs into this directory as needed.")] = None,
    attack: options.Attacks = None,
    defence: options.Defence = None,
    calibration: options.Calibration = None,
    steps: options.Steps = defaults.EXTRACTION_STEPS,
    price: options.Price = None,
    backbone: options.Backbone = None,
    protocol: options.EndpointProtocol = None,
    scores: options.Scores = None,
    input_name: options.InputName = None,
    timeout: Annotated[
        float, Option(help="Seconds to wait for one response.", rich_help_panel=options.ENDPOINT)
    ] = defaults.ENDPOINT_TIMEOUT,
    concurrency: Annotated[
        int, Option(help="Queries in flight at once.", rich_help_panel=options.ENDPOINT)
    ] = defaults.ENDPOINT_CONCURRENCY,
    text_column: classifier_options.TextColumn = None,
    label_column: classifier_options.LabelColumn = None,
    classes: options.Classes = None,
    base: options.Base = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the report and the full budget's best clone.")
    ] = None,
    rank: options.Rank = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    html: options.Html = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure how many queries it takes to clone an image or text classifier."""
    run_command(
        lambda: lorascope.extract(
            victim,
            test=test,
            budget=budget,
            images=images,
            texts=texts,
            pool=pool,
            synth=synth,
            attacks=attack or (),
            defence=defence,
            calibration=calibration,
            steps=steps,
            price=price,
            connection=lorascope.Connection().copy_with(
                protocol=protocol, scores=scores, input_name=input_name, timeout=timeout, concurrency=concurrency
            ),
            backbone=backbone,
            columns=(text_column, label_column),
            classes=classes,
            base=base,
            output=output,
            compute=lorascope.Compute(device=device, precision=precision),
            overwrite=overwrite,
            rank=rank,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        ),
        as_json,
        html,
        overwrite,
    )
