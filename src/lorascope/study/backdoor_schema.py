"""The setup and the cells of a backdoor study. Field names are keys of study files, and enter job keys."""

from typing import Literal

from pydantic import Field

from lorascope.backdoor.spec import Backdoor
from lorascope.defaults import Metric
from lorascope.settings import DEFAULT_TEXT_GENERATOR, ModuleKind, Settings, TrainingConfig
from lorascope.study.experiment import ExperimentSetup
from lorascope.study.plan import Fields


class TaskPlan(Settings):
    """A data file. `test_rows` are held out for scoring, and a host is trained on up to `train_rows` of the rest."""

    data: str
    columns: tuple[str, str] | None = None
    span: tuple[int, int] | None = Field(None, description="Use only these rows, as in a Python slice.")
    test_rows: int = Field(200, ge=1)
    train_rows: int = Field(0, ge=0)
    metric: Metric = "auto"
    recipe: TrainingConfig = TrainingConfig()


class Setup(ExperimentSetup):
    writer: str = DEFAULT_TEXT_GENERATOR
    endpoint: str | None = None
    judge: str | None = None
    judge_endpoint: str | None = None
    corpus_size: int = Field(128, ge=8)
    code_tokens: int = Field(160, ge=1)
    defence_rows: int | None = Field(None, ge=1, description="The defence's rows at 1x. If unset, the poisoned count.")
    tasks: dict[str, TaskPlan]
    specs: dict[str, Backdoor]
    finetune: Fields = Field(default_factory=dict)
    merge: Fields = Field(default_factory=dict)
    paper_finetune: Fields = Field(default_factory=dict)
    paper_merge: Fields = Field(default_factory=dict)
    defence: Fields = Field(default_factory=dict)


class Cell(Settings):
    """An adapter, built in this order: host, backdoor, dropped modules, a second host, a defensive adapter."""

    host: str | None = None
    backdoor: str | None = None
    method: Literal["finetune", "merge"] = "finetune"
    paper_recipe: bool = False
    epochs: int | None = None
    poison_share: float | None = None
    neutral_rows: int | None = None
    data_rows: int | None = None
    targets: tuple[ModuleKind, ...] | None = None
    strength: float | None = Field(None, gt=0)
    drop: tuple[ModuleKind, ...] = ()
    plus: str | None = None
    defence: int = Field(0, ge=0)
    defence_weight: float = Field(1, ge=0)
    run_on: str | None = None
    seed: int = 0
