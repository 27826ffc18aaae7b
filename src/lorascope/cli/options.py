"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lorascope import defaults
from lorascope.errors import LorascopeError
from lorascope.registries import ATTACKS, DEFENCES

TRAINING = "Training"
MACHINE = "Machine"
ENDPOINT = "Endpoint"

AdapterArgument = Annotated[str, Argument(help="An adapter's directory, a weights file in one, or a Hub id.")]
Output = Annotated[Path, Option("--output", "-o", help="The directory to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
Json = Annotated[bool, Option("--json", help="Print the run record, alone on stdout.")]
Html = Annotated[Path | None, Option(help="Also write the report to this .html file.")]
Sarif = Annotated[Path | None, Option(help="Also write the findings to this .sarif file.")]
Base = Annotated[str | None, Option(help="The base model as NAME[@REVISION], if not the one in the adapter's config.")]
Policy = Annotated[Path | None, Option(help="A TOML file of allowed bases and accepted findings.")]
Seed = Annotated[int, Option(min=0, help="Fixes every random choice.")]
Effort = Annotated[defaults.Effort, Option(case_sensitive=False, help="How long to search for a backdoor.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Share the work among a Ray cluster.", rich_help_panel=MACHINE)
]
Limit = Annotated[int | None, Option(help="Use a random sample of this many rows or images.")]
Classes = Annotated[str | None, Option(help="The head's class names in order: a file with one on each line.")]
PromptColumn = Annotated[str | None, Option(help="The data's prompt column, if it is not recognised.")]
AnswerColumn = Annotated[str | None, Option(help="The data's response column.")]
Endpoint = Annotated[
    str | None, Option(help="An OpenAI-compatible URL that serves the text generator. Key: LORASCOPE_API_KEY.")
]
JudgeModel = Annotated[str | None, Option("--judge", help="The model that rates sentiment.")]
JudgeEndpoint = Annotated[str | None, Option(help="An OpenAI-compatible URL that serves the judge.")]
Rank = Annotated[int | None, Option(help="Rank of the new adapter.", rich_help_panel=TRAINING)]
Targets = Annotated[str | None, Option(help="Module kinds to adapt, from q,k,v,o,ff.", rich_help_panel=TRAINING)]
Epochs = Annotated[int | None, Option(help="Passes over the training set.", rich_help_panel=TRAINING)]
BatchSize = Annotated[int | None, Option(help="Items in each step.", rich_help_panel=TRAINING)]
LearningRate = Annotated[float | None, Option(help="Adam's peak step size.", rich_help_panel=TRAINING)]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, mps, or spread over all GPUs.", rich_help_panel=MACHINE)]
Precision = Annotated[
    defaults.Precision,
    Option(case_sensitive=False, help="auto is bf16 where it is native. nf4 is 4 bits.", rich_help_panel=MACHINE),
]

DEFENCE_HELP = f"One of {', '.join(DEFENCES)}. Settings follow a colon, as in top-k:k=2."
ATTACK_HELP = f"One of {', '.join(ATTACKS)}. Repeat it for several. Settings follow a colon: knockoff:policy=adaptive."
TestImages = Annotated[Path, Option(help="Labelled test images or texts, which no attack sees.")]
Budget = Annotated[int, Option(help="The most queries that an attack may make.")]
Steps = Annotated[int, Option(help="How many budgets to try, each half the next.")]
Price = Annotated[float | None, Option(help="What you charge for 1,000 queries.")]
Images = Annotated[Path | None, Option(help="The attacker's images, in class directories.")]
Pool = Annotated[Path | None, Option(help="Unrelated texts, or images with captions in metadata.csv.")]
Attacks = Annotated[list[str] | None, Option(help=ATTACK_HELP)]
Defence = Annotated[
    list[str] | None, Option("--defence", "--defense", help=f"{DEFENCE_HELP} Repeat it to apply several in order.")
]
Calibration = Annotated[Path | None, Option(help="Inputs like your users', for gate and adaptive-misinformation.")]
Backbone = Annotated[str | None, Option(help="The attacker's model, if not the victim's base.")]
EndpointProtocol = Annotated[
    defaults.EndpointProtocol | None,
    Option(
        case_sensitive=False, help="The endpoint's protocol. Inferred from the URL if unset.", rich_help_panel=ENDPOINT
    ),
]
Scores = Annotated[
    defaults.ScoreScale | None,
    Option(
        case_sensitive=False, help="The scale of the endpoint's scores. Inferred if unset.", rich_help_panel=ENDPOINT
    ),
]
InputName = Annotated[str | None, Option(help="The Open Inference input, if not 'image'.", rich_help_panel=ENDPOINT)]


def parse_list[Item](text: str | None, convert: Callable[[str], Item], option: str) -> list[Item] | None:
    """Return the items of a comma-separated option."""
    try:
        return None if text is None else [convert(item.strip()) for item in text.split(",") if item.strip()]
    except ValueError as error:
        raise LorascopeError(f"Expected {option} to be a list of numbers such as 1,2, got '{text}'.") from error
