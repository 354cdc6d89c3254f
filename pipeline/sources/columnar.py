"""Parquet and Arrow files, which state their own schema."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source
from pipeline.storage.files import File

ARROW_FILE_MAGIC = b"ARROW1"


def open_parquet(file: File) -> Source:
    def read() -> Iterator[Rows]:
        with file.open_bytes() as raw:
            parquet = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            for batch in parquet.iter_batches(min(BATCH_ROWS, BATCH_BYTES // (row_bytes + 1) + 1)):
                yield Rows(pa.Table.from_batches([batch]))

    with file.open_bytes() as raw:
        parquet = pq.ParquetFile(raw)
        return Source(str(file), parquet.schema_arrow, parquet.metadata.num_rows, read)


def open_arrow(file: File) -> Source:
    def read() -> Iterator[Rows]:
        with file.open_bytes() as raw:
            for batch in _arrow_batches(raw)[1]:
                yield Rows(pa.Table.from_batches([batch]))

    with file.open_bytes() as raw:
        schema, batches = _arrow_batches(raw)
        return Source(str(file), schema, sum(map(len, batches)), read)


def _arrow_batches(raw: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Both of Arrow's layouts go by `.arrow`: files, and the streams that `datasets` writes."""
    is_file = raw.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    raw.seek(0)
    if is_file:
        reader = pa.ipc.open_file(raw)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(raw)
    return stream.schema, iter(stream)
