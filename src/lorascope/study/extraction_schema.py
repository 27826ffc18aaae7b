"""The setup and the cells of an extraction study. Field names are keys of study files."""

from typing import Literal

from pydantic import ConfigDict, Field

from lorascope.settings import Settings, SynthesisConfig
from lorascope.study.experiment import ExperimentSetup
from lorascope.study.plan import Fields


class VictimPlan(Settings):
    """`images` are real images that substitute for generated ones. Without them, images are generated on demand."""

    train: str
    test: str
    images: str | None = None
    classes: int | None = Field(None, ge=2, description="Keep a random sample of this many classes.")
    context: str = ""
    recipe: Fields = Field(default_factory=dict)


class Setup(ExperimentSetup):
    backbones: dict[str, str]
    pool: str
    budget: int = Field(ge=1)
    resolution: int | None = Field(None, ge=16)
    label_noise: float = Field(0, ge=0, le=1, description="The fraction of `images` relabelled as a similar class.")
    features: str = "facebook/dinov2-small"
    analysed_pictures: int = Field(1000, ge=3)
    victims: dict[str, VictimPlan]
    clone: Fields = Field(default_factory=dict)
    backbone_recipes: dict[str, Fields] = Field(default_factory=dict, description="Changes to `clone`, by backbone.")
    attacks: dict[str, Fields] = Field(default_factory=dict)
    synthesis: SynthesisConfig = SynthesisConfig()
    endpoint: str | None = None


class Cell(Settings):
    """Any other field is a setting of the attack. `pictures = "private"` gives it the victim's training set."""

    model_config = ConfigDict(extra="allow")
    victim: str
    attack: str
    backbone: str
    budget: int | None = Field(None, ge=0)
    defence: str | None = None
    dual: float | None = Field(None, ge=0)
    pictures: Literal["outside", "private"] = "outside"
    prompting: Literal["template", "no-template", "no-model"] | None = None
    writer: str | None = None
    seed: int = 0
