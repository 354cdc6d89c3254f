"""`export`: writes a query over the finished output to one file. It needs no model."""

import json
import logging
import os
import uuid
from collections.abc import Iterator
from decimal import Decimal
from itertools import repeat
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from pipeline.errors import JobError, first_line
from pipeline.output.reader import read_parts
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Source, regroup
from pipeline.sources.sql.query import Query, check_query, run_query
from pipeline.sources.values import values_as_written
from pipeline.spec.output import ExportSpec
from pipeline.storage.files import File, locate
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")

ROW_GROUP_ROWS = 16_384
ROW_GROUP_BYTES = 64 << 20


class Export:
    def __init__(self, spec: ExportSpec, output: Store, schema: pa.Schema, inputs: list[File]) -> None:
        """`schema` is the output's. Raises `JobError` for what is wrong before there is a row."""
        assert spec.path
        self._url, self._output, self._schema = spec.path, output, schema
        self._file = File(*locate(spec.path))
        self._query = Query(spec.query, "export.query", "output", spec.query_memory)
        if _place(self._file).startswith(_place(output.file("")) + "/"):
            raise JobError(f"export.path ({self._file}) is inside output.path; put it beside that folder")
        if _place(self._file) in map(_place, inputs):
            raise JobError(f"export.path ({self._file}) is among the input's files; name one elsewhere")
        check_query(self._query, schema)

    def conclude(self, has_succeeded: bool) -> None:
        """The file is replaced whole, or not at all."""
        if not has_succeeded:
            log.warning("%s is not written, because too many rows failed", self._file)
            return
        parts = Source(str(self._output), self._schema, None, lambda: map(Rows, read_parts(self._output)))
        result = run_query(self._query, Input([parts], self._schema, None))
        with TemporaryFile() as content:
            try:
                WRITERS[self._file.extension](result, content)
            except (pa.ArrowException, ValueError) as error:
                raise JobError(
                    f"export.path: {self._file} cannot hold the result ({first_line(error)}); "
                    "cast or leave out that column in export.query, or write parquet"
                ) from None
            self._publish(content)
        log.info("exported %s rows to %s", f"{result.num_rows:,}", self._file)

    def _publish(self, content: IO[bytes]) -> None:
        parent, slash, name = self._url.rpartition("/")
        folder, staged = Store(parent + slash or "."), f".{name}.{uuid.uuid4().hex}"
        size = content.seek(0, os.SEEK_END)
        folder.make_folder("")
        try:
            folder.put(staged, content)
            folder.promote(staged, name, size)
        finally:
            folder.remove(staged)


def _place(file: File) -> str:
    name = str(file)
    return name if "://" in name else os.path.realpath(name)


def _tables(result: Source) -> Iterator[pa.Table]:
    return (rows.table for rows in regroup(result.read(), repeat(ROW_GROUP_ROWS), ROW_GROUP_BYTES))


def _write_parquet(result: Source, file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, result.schema, compression="zstd") as writer:
        for table in _tables(result):
            writer.write_table(table)


def _write_csv(result: Source, file: IO[bytes]) -> None:
    if nested := [column.name for column in result.schema if column.type.num_fields]:
        raise ValueError(f"'{nested[0]}' holds lists or objects")
    with pyarrow.csv.CSVWriter(file, result.schema) as writer:
        for table in _tables(result):
            writer.write_table(table)


def _write_json_lines(result: Source, file: IO[bytes]) -> None:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_json)
    for rows in result.read():
        for row in values_as_written(rows, result.schema.names):
            if isinstance(row, str):
                raise ValueError(row)
            file.write(f"{encoder.encode(row)}\n".encode())


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        raise ValueError("JSON has no bytes")
    if isinstance(value, Decimal) and Decimal(str(float(value))) == value:
        return float(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


WRITERS = {".parquet": _write_parquet, ".jsonl": _write_json_lines, ".csv": _write_csv}
