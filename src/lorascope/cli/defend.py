from typing import Annotated

from typer import Argument, Option

import lorascope
from lorascope import defaults
from lorascope.cli import classifier_options, options
from lorascope.cli.output import run_command


def execute(
    victim: Annotated[str, Argument(help="An adapter, or a full model's directory.")],
    test: options.TestImages,
    budget: options.Budget,
    images: options.Images = None,
    texts: classifier_options.Texts = None,
    pool: options.Pool = None,
    calibration: options.Calibration = None,
    defence: Annotated[
        list[str] | None, Option("--defence", "--defense", help=f"{options.DEFENCE_HELP} All if unset.")
    ] = None,
    attack: options.Attacks = None,
    lora_epochs: Annotated[int, Option(help="Also train a LoRA clone for this many epochs. Slow on a CPU.")] = 0,
    max_loss: Annotated[
        float, Option(help="The accepted loss of accuracy. One point is 0.01.")
    ] = defaults.MAX_ACCURACY_LOSS,
    steps: options.Steps = defaults.DEFENCE_STEPS,
    price: options.Price = None,
    backbone: options.Backbone = None,
    text_column: classifier_options.TextColumn = None,
    label_column: classifier_options.LabelColumn = None,
    classes: options.Classes = None,
    base: options.Base = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    html: options.Html = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Compare the defences against attackers that adapt, and recommend one."""
    run_command(
        lambda: lorascope.defend(
            victim,
            test=test,
            budget=budget,
            images=images,
            texts=texts,
            pool=pool,
            calibration=calibration,
            defences=defence or (),
            attacks=attack or (),
            lora_epochs=lora_epochs,
            max_loss=max_loss,
            steps=steps,
            price=price,
            backbone=backbone,
            columns=(text_column, label_column),
            classes=classes,
            base=base,
            seed=seed,
            compute=lorascope.Compute(device=device, precision=precision),
        ),
        as_json,
        html,
        overwrite,
    )
