"""Options of the commands that run both image and text classifiers."""

from pathlib import Path
from typing import Annotated

from typer import Option

TextColumn = Annotated[str | None, Option(help="A text classifier's input column, if it is not recognised.")]
LabelColumn = Annotated[str | None, Option(help="A text classifier's label column, if it is not recognised.")]
Texts = Annotated[Path | None, Option(help="The attacker's labelled texts, as a table.")]
