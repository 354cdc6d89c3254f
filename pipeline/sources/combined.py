"""All of a job's sources, read under one schema."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.sources.openai_batch import is_openai_batch
from pipeline.sources.source import Rows, Source
from pipeline.sources.unification import conform, unified_schema
from pipeline.storage.files import File


@dataclass(frozen=True)
class Input:
    sources: list[Source]
    schema: pa.Schema
    limit: int | None  # or the sample's size: there may be rows that this run leaves out
    files: list[File] = field(default_factory=list)  # also those beyond the limit

    @classmethod
    def of(cls, sources: list[Source], limit: int | None, files: list[File] | None = None) -> "Input":
        if len({is_openai_batch(source.schema) for source in sources if source.num_rows}) > 1:
            raise JobError("input.path mixes OpenAI batch files with other files; list one kind")
        return cls(sources, _schema_of(sources), limit, files or [])

    @property
    def num_rows(self) -> int | None:
        counts = [source.num_rows for source in self.sources if source.num_rows is not None]
        return sum(counts) if len(counts) == len(self.sources) else None

    @property
    def is_openai_batch(self) -> bool:
        return is_openai_batch(self.schema)

    @cached_property
    def one_file_per_folder(self) -> list[File]:
        return list({str(file).rpartition("/")[0]: file for file in self.files}.values())

    def files_of(self, source: Source) -> list[File]:
        """The source's own file. A query's rows may come from any file, so it gets one from each folder."""
        own = self._files_by_name.get(source.name)
        return [own] if own else self.one_file_per_folder

    @cached_property
    def _files_by_name(self) -> dict[str, File]:
        return {str(file): file for file in self.files}

    def with_columns(self, earlier: pa.Schema, replace_current: bool = False) -> "Input":
        if replace_current or earlier.equals(self.schema, check_metadata=True):
            return replace(self, schema=earlier)
        kept = Source("the output", earlier, 0, lambda: iter(()))
        schema = _schema_of([kept, *self.sources])
        return replace(self, schema=schema.with_metadata((self.schema.metadata or {}) | (schema.metadata or {})))

    def read(self, source: Source) -> Iterator[Rows]:
        return (conform(rows, self.schema, source.name) for rows in source.read())


def first_rows(source: Source, limit: int | None) -> Source:
    if limit is None or (source.num_rows is not None and source.num_rows < limit):
        return source

    def read() -> Iterator[Rows]:
        left = limit
        for rows in source.read() if limit else ():
            yield rows.slice(0, min(left, len(rows)))
            if (left := left - len(rows)) <= 0:
                return

    return Source(source.name, source.schema, limit if source.num_rows is not None or not limit else None, read)


def _schema_of(sources: list[Source]) -> pa.Schema:
    schema = unified_schema(sources)
    batch_file = next((source for source in sources if is_openai_batch(source.schema)), None)
    return schema.with_metadata(batch_file.schema.metadata) if batch_file else schema
