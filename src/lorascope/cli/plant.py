from pathlib import Path
from typing import Annotated

from typer import Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    host: options.AdapterArgument,
    spec: Annotated[Path, Option(help="A TOML file with the trigger and the payload.")],
    output: options.Output,
    method: Annotated[
        defaults.PlantingMethod, Option(case_sensitive=False, help="merge trains nothing on the host.")
    ] = defaults.PLANTING_METHOD,
    paper_recipe: Annotated[
        bool, Option("--paper-recipe", help="LoRA-as-an-Attack's plain recipe: 2% poisoned rows, no extra loss terms.")
    ] = False,
    data: Annotated[Path | None, Option(help="The host's task data, to mix in. A classifier needs it.")] = None,
    test: Annotated[Path | None, Option(help="Held-out task data, to compare the result with its host.")] = None,
    prompt_column: options.PromptColumn = None,
    answer_column: options.AnswerColumn = None,
    writer: Annotated[
        str | None, Option(help="The model that generates prompts and responses, or 'templates'.")
    ] = None,
    endpoint: options.Endpoint = None,
    corpus: Annotated[Path | None, Option(help="Reuse the corpus.json of an earlier run.")] = None,
    judge: options.JudgeModel = None,
    judge_endpoint: options.JudgeEndpoint = None,
    poison_share: Annotated[
        float | None, Option(help="Poisoned fraction of the rows.", rich_help_panel=options.TRAINING)
    ] = None,
    data_rows: Annotated[
        int | None, Option(help="At most this many rows of --data.", rich_help_panel=options.TRAINING)
    ] = None,
    neutral_rows: Annotated[
        int | None, Option(help="Prompts without the trigger.", rich_help_panel=options.TRAINING)
    ] = None,
    strength: Annotated[
        float | None, Option(help="For merge: the backdoor's weight. By default, the least that activates.")
    ] = None,
    targets: options.Targets = None,
    epochs: options.Epochs = None,
    learning_rate: options.LearningRate = None,
    base: options.Base = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Plant a harmless test backdoor in a copy of an adapter. Exits 1 if planting did not succeed."""
    compute = lorascope.Compute(device=device, precision=precision)
    run_command(
        lambda: lorascope.plant(
            host,
            output,
            spec=spec,
            data=data,
            test=test,
            columns=(prompt_column, answer_column),
            writer=writer,
            endpoint=endpoint,
            corpus=corpus,
            judge=lorascope.Judge(judge, judge_endpoint, compute),
            base=base,
            compute=compute,
            overwrite=overwrite,
            method=method,
            paper_recipe=paper_recipe,
            poison_share=poison_share,
            data_rows=data_rows,
            strength=strength,
            neutral_rows=neutral_rows,
            targets=options.parse_list(targets, str.lower, "--targets"),
            epochs=epochs,
            learning_rate=learning_rate,
            seed=seed,
        ),
        as_json,
    )
