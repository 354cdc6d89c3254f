"""The keys of a job's last step, which makes one file of its output."""

from typing import Self

from pydantic import model_validator

from pipeline.spec.input import DEFAULT_QUERY_MEMORY, QueryMemory
from pipeline.spec.section import Location, Section, Text

EXPORT_EXTENSIONS = (".parquet", ".jsonl", ".csv")
WHOLE_OUTPUT = "SELECT * FROM output"


class ExportSpec(Section):
    path: Location | None = None
    query: Text = WHOLE_OUTPUT
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is not None and not self.path.lower().endswith(EXPORT_EXTENSIONS):
            raise ValueError(f"path names a file, and must end in one of {', '.join(EXPORT_EXTENSIONS)}")
        if self.path is None and (self.query, self.query_memory) != (WHOLE_OUTPUT, DEFAULT_QUERY_MEMORY):
            raise ValueError("give a path, for the file to write")
        return self
