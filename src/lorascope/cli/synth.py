from typing import Annotated, Literal

from typer import Argument, Option

import lorascope
from lorascope import defaults
from lorascope.cli import options
from lorascope.cli.output import run_command


def execute(
    classes: Annotated[
        str, Argument(help="A file with one name on each line, a directory of class directories, or a,b,c.")
    ],
    output: options.Output,
    modality: Annotated[Literal["image", "text"], Option(case_sensitive=False, help="The kind of input.")] = "image",
    per_class: Annotated[int, Option(help="Inputs of each class.")] = defaults.IMAGES_PER_CLASS,
    context: Annotated[str | None, Option(help="What an input is, such as 'a flower' or 'a film review'.")] = None,
    prompting: Annotated[
        defaults.Prompting, Option(case_sensitive=False, help="The last two are the paper's ablations.")
    ] = defaults.PROMPTING,
    writer: Annotated[str | None, Option(help="The model that writes prompts or texts.")] = None,
    endpoint: options.Endpoint = None,
    prompts_only: Annotated[bool, Option("--prompts-only", help="Stop after writing metadata.jsonl.")] = False,
    pipeline: Annotated[str | None, Option(help="A diffusers model. The default is SDXL-Turbo.")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, Option(help="Classifier-free guidance scale.")] = None,
    size: Annotated[int | None, Option(help="Side of each image in pixels.")] = None,
    batch_size: Annotated[int | None, Option(help="Images generated in one batch.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Generate images or texts from class names. Run it again to resume or to add more."""
    run_command(
        lambda: lorascope.synth(
            classes,
            output,
            modality=modality,
            per_class=per_class,
            prompts_only=prompts_only,
            endpoint=endpoint,
            compute=lorascope.Compute(device=device, precision=precision),
            context=context,
            prompting=prompting,
            writer=writer,
            pipeline=pipeline,
            steps=steps,
            guidance=guidance,
            size=size,
            batch_size=batch_size,
            seed=seed,
        ),
        as_json,
    )
