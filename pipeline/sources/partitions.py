"""Hive partitions: a folder named `day=2026-01-31` gives its files' rows that column, as text."""

from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from pipeline.sources.source import Rows, Source

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
Partition = dict[str, str | None]


def partition_of(path: str, root: str) -> Partition:
    """Only the folders below `root` count."""
    folders = (folder.partition("=") for folder in path.removeprefix(root).split("/")[:-1])
    return {
        unquote(key): None if text == HIVE_NULL else unquote(text) for key, equals, text in folders if key and equals
    }


def with_partition(source: Source, partition: Partition) -> Source:
    added = {name: value for name, value in partition.items() if name not in source.schema.names}
    if not added:
        return source
    schema = pa.schema([*source.schema, *((name, pa.string()) for name in added)], source.schema.metadata)

    def read() -> Iterator[Rows]:
        for rows in source.read():
            table = rows.table
            for name, value in added.items():
                table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(rows)))
            records = [row | added for row in rows.written] if isinstance(rows.written, list) else None
            yield Rows(table, rows.faults, records)

    return replace(source, schema=schema, read=read)
