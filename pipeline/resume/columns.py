"""The one schema of a run's parts: the input's columns, the answers', then those derived from both."""

import numpy as np
import pyarrow as pa
import xxhash

from pipeline.errors import JobError, suggestion
from pipeline.output.causes import Causes
from pipeline.resume.keys import Mask, RowKeys, input_row_of
from pipeline.resume.stored import AnswerFile
from pipeline.sources.features import features_metadata, features_of
from pipeline.sources.source import Rows, take_rows
from pipeline.sources.tables import index_metadata
from pipeline.sources.unification import conform
from pipeline.spec.job import Job
from pipeline.storage.store import Store
from pipeline.task import Task, with_schema


class OutputColumns:
    """A whole table has every column. Its part holds those of `schema`, and hides the rest in `_state`."""

    def __init__(self, inputs: pa.Schema, task: Task, job: Job) -> None:
        self.inputs, self.answer_schema, self._task, self._prefix = inputs, task.answer_schema, task, job.output.prefix
        added, usual = self._added(job)
        self._whole = pa.schema([*inputs, *added], features_metadata(features_of(inputs)))
        names = self._chosen(job.output.columns) if job.output.columns else [*inputs.names, *usual]
        features = {name: feature for name, feature in features_of(inputs).items() if name in names}
        metadata = features_metadata(features) | index_metadata(inputs)
        self.schema = pa.schema(map(self._whole.field, names), metadata or None)
        needed = inputs.names if job.output.openai_jsonl else {*names, *job.scored_columns}
        self.unneeded_inputs = [name for name in inputs.names if name not in needed]
        # Rows that may outlive their input store all of it, so that the list can still grow.
        self.omitted_inputs = [] if job.keeps_removed_rows else self.unneeded_inputs
        hidden = [column for column in self._whole if column.name not in {*names, *self.unneeded_inputs}]
        described = [f"{column.name}: {column.type}" for column in self.schema]
        described += map(bytes.decode, metadata.values())
        described += (f"hidden {column.name}: {column.type}" for column in hidden)
        # Parts with equal layouts may stand side by side.
        self.layout = xxhash.xxh3_64_hexdigest(repr((described, self._row_shape(), task.derivation)).encode())

    @property
    def error_columns(self) -> list[str]:
        return [f"{self._prefix}error"]

    def table(self, inputs: pa.Table, answers: pa.Table, keys: RowKeys) -> pa.Table:
        """The whole table, from a slice's input rows and an answer for each of their keys."""
        if len(keys) > len(inputs):  # some row has several samples
            inputs = take_rows(inputs, input_row_of(keys))
        return self._joined(inputs, answers)

    def empty_table(self) -> pa.Table:
        """Arrow's own cannot make a column with JSON inside it."""
        return pa.Table.from_arrays([pa.nulls(0, column.type) for column in self._whole], schema=self._whole)

    def split(self, whole: pa.Table, omitted: list[str]) -> tuple[pa.Table, pa.Table]:
        """The part, and its hidden columns."""
        part = pa.Table.from_arrays(whole.select(self.schema.names).columns, schema=self.schema)
        return part, whole.drop_columns([*self.schema.names, *omitted])

    def read_answers(self, store: Store, answer_file: AnswerFile) -> pa.Table:
        """One for each of the file's keys."""
        names = self.answer_schema.names
        if answer_file.part:
            names = [self._prefix + name for name in names]
        return with_schema(answer_file.read(store, names), self.answer_schema, names)

    def rebuild(self, store: Store, answer_file: AnswerFile, is_kept: Mask) -> tuple[pa.Table, RowKeys]:
        """Some of an earlier run's rows as a whole table in this run's layout, and their keys."""
        rows = is_kept.nonzero()[0]
        inputs = self._conformed(take_rows(answer_file.read(store), rows), answer_file.name)
        return self._joined(inputs, self.read_answers(store, answer_file).take(rows)), answer_file.keys[is_kept]

    def errors(self, whole: pa.Table, keys: RowKeys) -> tuple[dict[str, int], str | None]:
        """Failed input rows by cause, and the first one's message."""
        return count_errors(whole[f"{self._prefix}error"], whole[f"{self._prefix}error_kind"], keys)

    def _added(self, job: Job) -> tuple[list[pa.Field], list[str]]:
        """The columns that follow the input's, and the names of those that are written unless the job lists others."""
        task, prefix = self._task, self._prefix
        added = [column.with_name(prefix + column.name) for column in [*task.answer_schema, *task.derived_schema]]
        if clashes := [column.name for column in added if column.name in self.inputs.names]:
            raise JobError(
                f"the input already has the column '{clashes[0]}', which the job would add; "
                f"set output.prefix to something else, such as {prefix}new_"
            )
        if len({column.name for column in added}) < len(added):
            raise JobError("eval.metrics: a function has the name of one of the output's own columns; rename it")
        return added, [column.name for column in added]

    def _row_shape(self) -> object:
        return self._task.shape({})[0]

    def _offered(self) -> list[str]:
        return list(self._whole.names)

    def _chosen(self, wanted: list[str]) -> list[str]:
        offered = self._offered()
        unknown = [name for name in wanted if name not in offered]
        if unknown and self.inputs.names:  # an empty file has no columns
            raise JobError(
                f"output.columns names '{unknown[0]}', which the output would not have"
                f"{suggestion(unknown[0], offered)}. Choose from: {', '.join(map(repr, offered))}"
            )
        index = self.inputs.pandas_metadata["index_columns"] if index_metadata(self.inputs) else []
        return [name for name in dict.fromkeys([*wanted, *index]) if name not in unknown]

    def _joined(self, inputs: pa.Table, answers: pa.Table) -> pa.Table:
        derived = self._task.derive(inputs, answers)
        return pa.Table.from_arrays([*inputs.columns, *answers.columns, *derived], schema=self._whole)

    def _conformed(self, table: pa.Table, name: str) -> pa.Table:
        return conform(Rows(table), self.inputs, name).table


def count_errors(messages: pa.ChunkedArray, kinds: pa.ChunkedArray, keys: RowKeys) -> tuple[dict[str, int], str | None]:
    """Given a message and a kind for each key. A row counts once, under its first error."""
    if messages.null_count == len(messages):
        return {}, None
    failed_keys = np.flatnonzero(messages.is_valid().to_numpy())
    _, first_of_row = np.unique(input_row_of(keys)[failed_keys], return_index=True)
    failed = failed_keys[first_of_row]
    causes, texts = Causes(), messages.take(failed).to_pylist()
    for kind, message in zip(kinds.take(failed).to_pylist(), texts, strict=True):
        causes.add(kind, message)
    return causes.counts, next(iter(texts), None)
