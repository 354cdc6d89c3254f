"""The keys that say where results go, which are kept, and how they are exported."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.spec.input import DEFAULT_QUERY_MEMORY, QueryMemory
from pipeline.spec.section import Location, Section, Text, as_list

EXPORT_EXTENSIONS = (".parquet", ".jsonl", ".csv", ".xlsx")
WHOLE_OUTPUT = "SELECT * FROM output"


class ExportSpec(Section):
    path: Location | None = None
    query: Text = WHOLE_OUTPUT
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY
    overwrite: bool = False
    escape_formulas: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is not None and not self.path.lower().endswith(EXPORT_EXTENSIONS):
            raise ValueError(f"path names a file, and must end in one of {', '.join(EXPORT_EXTENSIONS)}")
        if self.path is None and self.model_dump(exclude_defaults=True):
            raise ValueError("give a path, for the file to write")
        if self.path and not self.escape_formulas and not self.path.lower().endswith(".csv"):
            raise ValueError("escape_formulas applies only to a .csv file; remove it")
        return self


class OutputSpec(Section):
    path: Location | None = None  # the command needs one; Python then writes to a temporary folder
    prefix: str = ""
    columns: Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(as_list)] = None
    removed_rows: Literal["auto", "move", "drop", "keep"] = "auto"
    openai_jsonl: bool = False
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    overwrite: bool = False
    redo: Annotated[list[Text], BeforeValidator(as_list)] = []  # questions that may have changed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise ValueError(f"columns names '{repeated[0]}' twice")
        return self
