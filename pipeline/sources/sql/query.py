"""Runs a query once, in bounded memory, and keeps its result in a temporary file."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from pipeline.errors import JobError, RunError
from pipeline.sources.combined import Input
from pipeline.sources.features import features_metadata, features_of
from pipeline.sources.openai_batch import is_openai_batch
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source, regroup, spool
from pipeline.sources.sql.originals import Originals
from pipeline.sources.sql.other_files import check_parquet_patterns, register_other_files
from pipeline.sources.sql.statement import Statement
from pipeline.sources.sql.types import cast_exactly, computed_type, for_duckdb, passed_on_type
from pipeline.sources.tables import UNNAMED_INDEX, index_metadata
from pipeline.sources.values import fault_in
from pipeline.spec.input import InputSpec
from pipeline.spec.output import ExportSpec
from pipeline.spec.secrets import hiding_secrets, secrets_in, without_secrets

FETCH_ROWS = 256  # few, since a row may hold an image
SETTINGS = {
    # With one thread, equal input gives an equal result: its order, its ties and the rounding of its sums.
    "threads": 1,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,  # or our variables would be tables
}
SETUP = (
    "SET TimeZone = 'UTC'",
    "SET enable_progress_bar = false",
    "SELECT setseed(0)",
    # Makes a sort merge 2,048 rows at a time. The usual 122,880 do not fit in memory when rows are documents.
    "PRAGMA verify_parallelism",
)


class StreamedTable:
    """The input as an Arrow stream, which DuckDB may scan more than once."""

    def __init__(self, data: Input) -> None:
        self._data = data
        self._schema = pa.schema([(column.name, for_duckdb(column.type)) for column in data.schema])
        self.on_rows: Callable[[Rows], None] = lambda rows: None
        self.columns_read: list[str] = []
        self.faults: dict[str, None] = {}  # of malformed rows, which SQL does not see; once each, in order
        self.error: BaseException | None = None  # DuckDB would keep only its text

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for source in self._data.sources:
                for rows in regroup(self._data.read(source), itertools.repeat(BATCH_ROWS), BATCH_BYTES):
                    if faults := self._faults_of(rows):
                        self.faults |= dict.fromkeys(faults.values())
                        rows = rows.take(np.delete(np.arange(len(rows)), list(faults)))
                    self.on_rows(rows)
                    yield from rows.table.cast(self._schema).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            raise

    def _faults_of(self, rows: Rows) -> dict[int, str]:
        if not isinstance(rows.written, list):
            return rows.faults
        found = (fault_in(map(row.get, self.columns_read)) for row in rows.written)
        return {index: fault for index, fault in enumerate(found) if fault} | rows.faults


@dataclass(frozen=True)
class Query:
    text: str
    key: str  # the job key that holds it, for messages
    table: str  # what the text calls the rows
    memory_bytes: int

    @classmethod
    def of_input(cls, spec: InputSpec) -> "Query":
        assert spec.query is not None
        return cls(spec.query, "input.query", "input", spec.query_memory)

    @classmethod
    def of_export(cls, spec: ExportSpec) -> "Query":
        return cls(spec.query, "export.query", "output", spec.query_memory)


@dataclass(frozen=True)
class _Bound:
    relation: duckdb.DuckDBPyRelation
    names: list[str]
    origins: dict[str, pa.Field]  # for each column that is only passed on, the input's


def paths_named_by(query: Query) -> list[str]:
    """The texts in a query that may name files. None of the files is opened."""
    with _connected(query, StreamedTable(Input([], pa.schema([]), None))) as connection:
        return Statement(connection, query.text, query.key, query.table).paths


def check_query(query: Query, schema: pa.Schema) -> pa.Schema:
    """Reads no row. Returns the schema of the result."""
    table = StreamedTable(Input([], schema, None))
    with _connected(query, table) as connection:
        bound = _bind(connection, query, table, schema)
        with bound.relation.limit(0).to_arrow_reader() as result:
            return _schema_of(bound, result.schema, schema)


def run_query(query: Query, data: Input, limit: int | None = None) -> Source:
    """Malformed rows of the input follow the result, still as faults, so that no filter can hide them."""
    table = StreamedTable(data)
    with _connected(query, table) as connection:
        bound = _bind(connection, query, table, data.schema)
        originals = Originals(list({column.name: column for column in bound.origins.values()}.values()))
        table.on_rows = originals.note
        result = bound.relation.to_arrow_reader(FETCH_ROWS)
        schema = _schema_of(bound, result.schema, data.schema)
        with result:
            exact = (pa.record_batch(list(map(cast_exactly, batch.columns, schema.types)), schema) for batch in result)
            num_rows, stored = spool(exact, schema, limit)
    originals.warn_of_doubts(query.key)
    faults = list(table.faults)

    def as_written(rows: pa.Table) -> pa.Table:
        for name, origin in bound.origins.items():
            if origin.name in originals.altered:
                rows = rows.set_column(schema.get_field_index(name), name, originals.restored(rows[name], origin.name))
        return rows.drop_columns([name for name in schema.names if name.startswith(UNNAMED_INDEX)])

    def read() -> Iterator[Rows]:
        batches = (Rows(pa.table(batch)) for batch in stored())
        for rows in regroup(batches, itertools.repeat(BATCH_ROWS), BATCH_BYTES):
            yield Rows(rows.table, {}, as_written(rows.table))
        if faults:
            nulls = pa.Table.from_arrays([pa.nulls(len(faults), column.type) for column in schema], schema=schema)
            yield Rows(nulls, dict(enumerate(faults)), as_written(nulls))

    return Source(f"the result of {query.key}", schema, num_rows + len(faults), read)


@contextmanager
def _connected(query: Query, table: StreamedTable) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with TemporaryDirectory(prefix="shardgen-query-") as folder:
            settings: dict[str, Any] = {"memory_limit": f"{query.memory_bytes}B", "temp_directory": folder}
            with duckdb.connect(config=SETTINGS | settings) as connection:
                for statement in SETUP:
                    connection.execute(statement).fetchall()
                yield connection
    except (JobError, RunError):
        raise
    except Exception as error:  # DuckDB's arrive as Arrow's or the system's too, and a storage client's as they are
        raise table.error or _explained(error, query) from None
    if table.error:
        raise table.error


def _explained(error: Exception, query: Query) -> BaseException:
    message = hiding_secrets(str(error).strip(), query.text)
    if message.startswith(("Query interrupted", "INTERRUPT")):
        return KeyboardInterrupt()
    if re.search("No space left|disk is full|max_temp_directory_size", message):
        return RunError(f"{query.key} has filled the temporary folder; set TMPDIR to one with more room")
    if message.startswith("Out of Memory"):
        return JobError(
            f"{query.key}: {message.splitlines()[0]}\nDuckDB cannot move all of this query's work to disk; "
            f"raise {query.key}_memory, or select fewer columns"
        )
    return JobError(f"{query.key}: {message}")


def _bind(connection: duckdb.DuckDBPyConnection, query: Query, table: StreamedTable, inputs: pa.Schema) -> _Bound:
    statement = Statement(connection, query.text, query.key, query.table)
    register_other_files(connection, statement, query.key)
    if query.table == "input":  # an export reads its output before that is marked as finished
        check_parquet_patterns(statement)
    table.columns_read = [name for name in inputs.names if statement.may_read(name.lower())]
    connection.register(query.table, table)
    view = connection.table(query.table)
    # DuckDB renames a column whose name is empty, or another's in other letter case.
    by_sql_name = dict(zip(map(str.lower, view.columns), zip(inputs, view.types, strict=True), strict=True))
    relation = connection.sql(statement.text)
    # A frame's rows take their index along, so that the answers can be joined to it.
    index = inputs.pandas_metadata["index_columns"] if query.table == "input" and index_metadata(inputs) else []
    lost = [name for name in index if name.startswith(UNNAMED_INDEX) and name not in relation.columns]
    if lost and (text := statement.selecting_also(lost)):
        with suppress(duckdb.BinderException):
            relation = connection.sql(text)
    # DuckDB names a computed column by its expression, and the output would keep that name.
    if query.table == "input" and (secrets := set(secrets_in(query.text))):
        for name in relation.columns:
            if name.lower() not in by_sql_name and secrets.intersection(secrets_in(name)):
                raise JobError(f"{query.key} gives the column {without_secrets(name)} no name; add one with AS")
    if len(set(relation.columns)) < len(relation.columns):
        repeated = max(relation.columns, key=relation.columns.count)
        raise JobError(f"{query.key} gives two columns named '{repeated}'; rename one with AS, or join with USING")
    names, origins = [], {}
    for name, sql_type in zip(relation.columns, relation.types, strict=True):
        if sql_origin := statement.origin(name.lower(), set(by_sql_name)):
            origin, origin_type = by_sql_name[sql_origin]
            if name.lower() == sql_origin and sql_origin != origin.name.lower():
                name = origin.name
            if str(origin_type) == str(sql_type):
                origins[name] = origin
        names.append(name)
    return _Bound(relation, names, origins)


def _schema_of(bound: _Bound, exported: pa.Schema, inputs: pa.Schema) -> pa.Schema:
    """`exported` is the result's schema as DuckDB gives it."""
    origins = bound.origins
    schema = pa.schema(
        (name, passed_on_type(origins[name].type) if name in origins else computed_type(kind, sql_type))
        for name, kind, sql_type in zip(bound.names, exported.types, bound.relation.types, strict=True)
    )
    if is_openai_batch(inputs) and set(schema.names) >= set(inputs.names):
        return schema.with_metadata(inputs.metadata)
    features = features_of(inputs)
    kept = {name: features[origin.name] for name, origin in origins.items() if origin.name in features}
    unrenamed = pa.schema([origin for name, origin in origins.items() if name == origin.name], inputs.metadata)
    return schema.with_metadata(features_metadata(kept) | index_metadata(unrenamed))
