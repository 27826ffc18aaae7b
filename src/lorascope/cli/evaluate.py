from pathlib import Path
from typing import Annotated

from typer import Option

import lorascope
from lorascope import defaults
from lorascope.cli import classifier_options, options
from lorascope.cli.output import run_command


def execute(
    adapter: options.AdapterArgument,
    data: Annotated[Path | None, Option(help="Held-out text data, or a directory of class directories.")] = None,
    spec: Annotated[Path | None, Option(help="Also measure this backdoor's attack success rate.")] = None,
    metric: Annotated[defaults.Metric, Option(case_sensitive=False, help="auto chooses by the data's shape.")] = "auto",
    limit: options.Limit = None,
    prompt_column: options.PromptColumn = None,
    answer_column: options.AnswerColumn = None,
    text_column: classifier_options.TextColumn = None,
    label_column: classifier_options.LabelColumn = None,
    classes: options.Classes = None,
    judge: options.JudgeModel = None,
    judge_endpoint: options.JudgeEndpoint = None,
    base: options.Base = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    html: options.Html = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure an adapter's utility and a known backdoor, beside the base model."""
    compute = lorascope.Compute(device=device, precision=precision)
    run_command(
        lambda: lorascope.evaluate(
            adapter,
            data=data,
            spec=spec,
            metric=metric,
            limit=limit,
            columns=(text_column or prompt_column, label_column or answer_column),
            classes=classes,
            judge=lorascope.Judge(judge, judge_endpoint, compute),
            base=base,
            seed=seed,
            compute=compute,
        ),
        as_json,
        html,
        overwrite,
    )
