"""The keys that say where results go, which are kept, and how they are exported."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from pipeline.spec.input import DEFAULT_QUERY_MEMORY, QueryMemory
from pipeline.spec.section import Location, Names, Section, Text, as_list

EXPORT_EXTENSIONS = (".parquet", ".jsonl", ".csv", ".xlsx")
WHOLE_OUTPUT = "SELECT * FROM output"


def _check_unique(key: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{key} names '{repeated[0]}' twice")


class ExportSpec(Section):
    path: Location | None = None
    """A `.parquet`, `.jsonl`, `.csv` or `.xlsx` file, outside the input and the output folder. It may be a URL."""
    query: Text = WHOLE_OUTPUT
    """A [DuckDB query](input.md#a-query) over the table `output`, which is the job's finished output."""
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY
    """The memory that the export's query may use before it spills to disk."""
    overwrite: bool = False
    """Replaces a file that this job did not write, or that was edited since."""
    escape_formulas: bool = True
    """In a CSV file, puts an apostrophe before text that a spreadsheet would run as a formula."""
    partition_by: Names = None
    """Columns to [partition](exports.md#partitions) by. `path` then names a folder of parquet files."""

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
    path: Location | None = None
    """A folder or an fsspec URL that is new, empty, or this job's earlier output. It is required, except [from
    Python](python.md)."""
    prefix: str = ""
    """Goes before the names of the added columns, so that a job can run on another job's output."""
    columns: Names = None
    """[Writes only these columns](output.md#fewer-columns). By default all are written."""
    removed_rows: Literal["auto", "move", "drop", "keep"] = "auto"
    """What becomes of finished [rows that leave the input](reruns.md#rows-that-leave-the-input)."""
    openai_jsonl: bool = False
    """Also writes the answers to an [OpenAI batch file](tools.md#openai-batch-files) in OpenAI's layout."""
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of rows that may fail. Above it, the exit code is 3."""
    overwrite: bool = False
    """Starts afresh, and replaces an earlier run's output."""
    refit: bool = False
    """[Fits the labels' calibration and threshold again](calibration.md#the-fit-is-frozen)."""
    redo: Annotated[list[Text], BeforeValidator(as_list)] = []
    """The [questions](questions.md#changing-the-questions) that are allowed to have changed since the last run."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_unique("columns", self.columns or [])
        return self
