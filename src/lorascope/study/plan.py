"""The schema of a study file: its setup, tables and claims."""

from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lorascope.settings import Settings, read_toml

Fields = dict[str, Any]
MAX_CELLS = 10_000
MAX_SEEDS = 100


def format_fields(fields: Fields) -> str:
    """Return a label such as "knockoff, budget 16". A string value is shown without its key."""
    return ", ".join(
        value if isinstance(value, str) else f"{key} {_format_value(value)}" for key, value in fields.items()
    )


def _format_value(value: object) -> str:
    return ("+".join(map(str, value)) or "none") if isinstance(value, list) else str(value)


def _expand_grid(grid: dict[str, list[Any]]) -> Iterator[Fields]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


class TablePlan(Settings):
    """Rows are `grid` times `rows`, and columns are `across` times `measures`. `cell` has the fields that all share.

    `paper` has one list for each row, with "-" where the paper has no value. `plot` names a field or a measure to
    plot the first measure against.
    """

    title: str
    note: str = ""
    measures: tuple[str, ...] = Field(min_length=1)
    cell: Fields = Field(default_factory=dict)
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    rows: tuple[Fields, ...] = Field(({},), min_length=1)
    across: dict[str, list[Any]] = Field(default_factory=dict)
    paper: tuple[tuple[float | Literal["-"], ...], ...] = ()
    plot: str | None = None

    def expand_rows(self) -> list[tuple[str, Fields]]:
        """Return each row's label and its own fields."""
        rows = []
        for grid_fields, row in product(_expand_grid(self.grid), self.rows):
            row_fields = {key: value for key, value in row.items() if key != "label"}
            labels = [format_fields(grid_fields), str(row.get("label") or format_fields(row_fields))]
            rows.append((", ".join(filter(None, labels)), grid_fields | row_fields))
        return rows

    def expand_columns(self) -> list[tuple[Fields, str]]:
        """Return each column's own fields and its measure."""
        return list(product(_expand_grid(self.across), self.measures))

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        cell_count = len(self.rows) * prod(len(values) for values in (*self.grid.values(), *self.across.values()))
        if not 0 < cell_count <= MAX_CELLS:
            raise ValueError(f"expected 1 to {MAX_CELLS:,} cells in a table, got {cell_count:,}")
        rows = self.expand_rows()
        column_count = len(self.expand_columns())
        if self.paper and [len(row) for row in self.paper] != [column_count] * len(rows):
            raise ValueError(f"paper needs {len(rows)} lists of {column_count} values")
        is_numeric_field = all(isinstance(fields.get(self.plot or ""), int | float) for _, fields in rows)
        if self.plot and self.plot not in self.measures and not is_numeric_field:
            raise ValueError("plot must name one of the measures, or a number that every row sets")
        return self


class ClaimPlan(Settings):
    """The claim holds if `a` exceeds `b` (or zero) by more than `margin` under every entry of `each`.

    `cell`, `each`, `a` and `b` are merged in that order, and one of them gives the `measure`. A claim
    with no `a` is listed as not tested, and its `note` gives the reason. `paper` is the published figure, as text.
    """

    text: str
    paper: str = ""
    note: str = ""
    cell: Fields = Field(default_factory=dict)
    each: tuple[Fields, ...] = Field(({},), min_length=1)
    a: Fields | None = None
    b: Fields | None = None
    margin: float = 0

    def expand_comparisons(self) -> list[tuple[str, list[Fields]]]:
        """Return the label of each comparison, and the fields of its one or two sides."""
        if self.a is None:
            return []
        sides = [self.a] if self.b is None else [self.a, self.b]
        return [(format_fields(each), [self.cell | each | side for side in sides]) for each in self.each]


class Plan(Settings):
    """Every cell runs once for each of `seeds`, unless it sets `seed` itself."""

    title: str
    note: str = ""
    audit: Literal["backdoor", "extraction"]
    data: str = Field(".", description="The root of the setup's data paths, relative to the study file.")
    seeds: tuple[Annotated[int, Field(ge=0, lt=1 << 32)], ...] = Field((0,), min_length=1, max_length=MAX_SEEDS)
    setup: Fields
    tables: tuple[TablePlan, ...] = Field(min_length=1)
    claims: tuple[ClaimPlan, ...] = ()

    @field_validator("seeds")
    @classmethod
    def _check_seeds_distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError(f"expected distinct seeds, got {list(seeds)}")
        return seeds


def read_plan(path: str | Path) -> Plan:
    return Plan.parse(read_toml(path, "study"), str(path))
