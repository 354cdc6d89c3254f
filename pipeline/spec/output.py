"""The keys that say where results go, which are kept, and how they are exported."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from pipeline.spec.input import DEFAULT_QUERY_MEMORY, QueryMemory
from pipeline.spec.section import Location, Section, Text, as_list

EXPORT_EXTENSIONS = (".parquet", ".jsonl", ".csv", ".xlsx")
WHOLE_OUTPUT = "SELECT * FROM output"
ColumnNames = Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(as_list)]


def _check_unique(key: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{key} names '{repeated[0]}' twice")


class ExportSpec(Section):
    path: Location | None = None
    query: Text = WHOLE_OUTPUT
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY
    overwrite: bool = False
    escape_formulas: bool = True
    partition_by: ColumnNames = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.partition_by:
            _check_unique("partition_by", self.partition_by)
            if (self.path or "").lower().endswith(EXPORT_EXTENSIONS[1:]):
                raise ValueError("partition_by writes parquet, and path names its folder")
        elif self.path is not None and not self.path.lower().endswith(EXPORT_EXTENSIONS):
            raise ValueError(f"path names a file, and must end in one of {', '.join(EXPORT_EXTENSIONS)}")
        if self.path is None and self.model_dump(exclude_defaults=True):
            raise ValueError("give a path, for the file to write")
        if self.path and not self.escape_formulas and not self.path.lower().endswith(".csv"):
            raise ValueError("escape_formulas applies only to a .csv file; remove it")
        return self


# The tags are in the locations of pydantic's errors, which `explain.py` takes them out of.
ONE, SEVERAL = "(one)", "(several)"
Exports = Annotated[
    Annotated[ExportSpec, Tag(ONE)] | Annotated[list[ExportSpec], Tag(SEVERAL)],
    Discriminator(lambda value: SEVERAL if isinstance(value, list | tuple) else ONE),
]


class OutputSpec(Section):
    path: Location | None = None  # the command needs one; Python then writes to a temporary folder
    prefix: str = ""
    columns: ColumnNames = None
    removed_rows: Literal["auto", "move", "drop", "keep"] = "auto"
    openai_jsonl: bool = False
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    overwrite: bool = False
    refit: bool = False  # the labels' calibration and threshold
    redo: Annotated[list[Text], BeforeValidator(as_list)] = []  # questions that may have changed

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_unique("columns", self.columns or [])
        return self
