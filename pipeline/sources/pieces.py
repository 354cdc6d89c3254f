"""`input.chunk`: a row for each piece of a text, with the other columns of the row that it is from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from pipeline.errors import JobError, missing_column
from pipeline.sources.combined import Input, first_rows
from pipeline.sources.cutting import Cutter
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source
from pipeline.sources.values import fault_in, is_json, json_array, values_as_written
from pipeline.spec.input import CHUNK_COLUMNS, ChunkSpec

CUTTING_VERSION = 1  # raise it when a text would be cut differently, so that unchanged files are read again
ADDED = pa.schema(zip(CHUNK_COLUMNS, (pa.int32(), pa.int64(), pa.int64()), strict=True))
Spans = npt.NDArray[np.int64]  # [pieces, 2]


def in_pieces(data: Input, spec: ChunkSpec, count_tokens: Callable[[str], int], tokenizer_id: str | None) -> Input:
    """`data.limit` then counts pieces. `tokenizer_id` changes when `count_tokens` would."""
    if not data.schema.names:  # an empty file
        return data
    pieces, sources, remaining = _Pieces(data, spec, count_tokens), [], data.limit
    for source in data.sources:
        # What follows the space in a stamp is the file's size, which `discovery.py` compares.
        version, space, size = (source.stamp or "").partition(" ")
        stamp = xxhash.xxh3_128_hexdigest(repr((CUTTING_VERSION, version, spec, tokenizer_id)).encode()) + space + size
        num_rows = 0 if source.num_rows == 0 else None
        cut = Source(source.name, pieces.schema, num_rows, partial(pieces.read, source), source.stamp and stamp)
        if remaining is not None:
            num_rows = sum(map(len, first_rows(cut, remaining).read()))
            cut, remaining = first_rows(replace(cut, num_rows=num_rows), remaining), remaining - num_rows
        sources.append(cut)
        if remaining == 0:
            break
    return replace(data, sources=sources, schema=pieces.schema)


class _Pieces:
    def __init__(self, data: Input, spec: ChunkSpec, count_tokens: Callable[[str], int]) -> None:
        self._data, self._column, names = data, spec.column, data.schema.names
        if data.is_openai_batch:
            raise JobError("an OpenAI batch file brings its own requests; remove input.chunk")
        if spec.column not in names:
            raise missing_column("input.chunk.column", spec.column, names)
        if clashes := [name for name in CHUNK_COLUMNS if name in names]:
            raise JobError(f"the input has the column '{clashes[0]}', which input.chunk adds; rename it in input.query")
        self._field = field = data.schema.field(spec.column)
        if not is_json(field.type):
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
                raise JobError(f"input.chunk.column: '{spec.column}' holds {field.type}; name a column of text")
            self._field = field.with_type(pa.string())
        self._place = names.index(spec.column)
        self.schema = pa.schema([*data.schema.set(self._place, self._field), *ADDED], data.schema.metadata)
        self._cutter = Cutter(count_tokens, spec.tokens, spec.overlap)
        self._spans: dict[bytes, Spans] = {}  # by a text's hash: a run reads its input more than once

    def read(self, source: Source) -> Iterator[Rows]:
        for rows in self._data.read(source):
            for start in range(0, len(rows), BATCH_ROWS):  # a table in memory comes in one batch
                yield from self._cut(rows.slice(start, min(start + BATCH_ROWS, len(rows))))

    def _cut(self, rows: Rows) -> Iterator[Rows]:
        """A row whose text is null or unreadable stays one row."""
        read = values_as_written(Rows(rows.table), [self._column])
        faults = {row: values for row, values in enumerate(read) if isinstance(values, str)}
        texts = [None if isinstance(values, str) else values[self._column] for values in read]
        spans = [self._spans_of(text) if isinstance(text, str) else np.zeros((1, 2), np.int64) for text in texts]
        parents = np.repeat(np.arange(len(rows)), list(map(len, spans)))
        added = np.column_stack([np.concatenate([np.arange(len(each)) for each in spans]), np.concatenate(spans)])
        # Without the whole text, which would be copied for each of its pieces.
        table = rows.table.set_column(self._place, self._field, pa.nulls(len(rows), self._field.type))
        written = (
            rows.written
            if isinstance(rows.written, list)
            else _with(rows.written, {self._column: table.column(self._place)})
        )
        bare = Rows(table, faults | rows.faults, written)
        sizes = np.diff(added[:, 1:])[:, 0] + _row_bytes(table, spans)[parents]
        batches = np.cumsum(np.maximum(sizes, BATCH_BYTES // BATCH_ROWS)) // BATCH_BYTES
        for batch in np.split(np.arange(len(parents)), np.flatnonzero(np.diff(batches)) + 1):
            cuts = zip(parents[batch].tolist(), added[batch].tolist(), strict=True)
            pieces = [texts[row][start:end] if end else texts[row] for row, (_, start, end) in cuts]
            yield self._filled(bare.take(parents[batch]), pieces, added[batch])

    def _filled(self, rows: Rows, pieces: list[Any], added: npt.NDArray[np.int64]) -> Rows:
        columns = {self._column: json_array(pieces) if is_json(self._field.type) else pa.array(pieces, pa.string())}
        columns |= {field.name: pa.array(values, field.type) for field, values in zip(ADDED, added.T, strict=True)}
        table = pa.Table.from_arrays(_with(rows.table, columns).columns, schema=self.schema)
        if not isinstance(rows.written, list):
            return Rows(table, rows.faults, _with(rows.written, columns))
        records = []
        for record, piece, (index, start, end) in zip(rows.written, pieces, added.tolist(), strict=True):
            is_cut = bool(end) and not fault_in([record.get(self._column)])
            own = dict(zip(CHUNK_COLUMNS, (index, start, end), strict=True))
            records.append(record | own | ({self._column: piece} if is_cut else {}))
        return Rows(table, rows.faults, records)

    def _spans_of(self, text: str) -> Spans:
        if text.isascii() and len(text) < self._cutter.tokens:  # each token has a character, but for a leading space
            return np.array([[0, len(text)]], np.int64)
        key = xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))
        if key not in self._spans:
            self._spans[key] = np.array(list(self._cutter.spans(text)), np.int64)
        return self._spans[key]


def _row_bytes(table: pa.Table, spans: list[Spans]) -> npt.NDArray[np.int64]:
    """The size of each row that is copied for several pieces, and 0 for the others."""
    return np.array([table.slice(row, 1).nbytes if len(each) > 1 else 0 for row, each in enumerate(spans)], np.int64)


def _with(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
