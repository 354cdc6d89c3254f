"""The one schema of a run's parts: the input's columns, the answers', then those derived from both.

A plain job's part has a row for each sample. With questions, it has one for each input row.
"""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.errors import JobError, suggestion
from pipeline.output.causes import Causes
from pipeline.resume.keys import RETRY, Mask, RowKeys, adopt, answer_keys, input_row_of, places_of, row_starts
from pipeline.resume.stored import AnswerFile, AnswerIndex
from pipeline.sources.features import features_metadata, features_of
from pipeline.sources.source import Rows, take_rows
from pipeline.sources.tables import index_metadata
from pipeline.sources.unification import conform
from pipeline.sources.values import values_in_table
from pipeline.spec.job import Job
from pipeline.task import (
    ANSWER_COLUMNS,
    SKIPPED,
    SUFFIXES,
    UNCALIBRATED,
    Ask,
    error_record,
    mixed_name,
    mixed_table,
    uncalibrated,
    with_schema,
)

# Written only if `output.columns` lists them.
DETAILS = (
    *("generated_text", "generated_tokens", "finish_reason", "num_input_tokens", "num_generated_tokens"),
    *("error_kind", "label_mass", "truncated"),
)
# A rating's, if the input has a column of its usual name, as a column of references often does.
SCORE, OTHER_SCORE = "score", "expected_score"
MAX_CHUNK_BYTES = 256 << 20
NOT_ASKED = "the row was kept from an earlier run, and has not been asked this"


class OutputColumns:
    """A whole table has every column. Its part holds those of `schema`, and hides the rest in `_state`."""

    def __init__(self, inputs: pa.Schema, asks: tuple[Ask, ...], job: Job) -> None:
        self.inputs, self._asks, self._prefix = inputs, asks, job.output.prefix
        self.answer_schema = pa.schema(
            [*pa.schema(ANSWER_COLUMNS), *(field for ask in asks for field in ask.mixed_fields)]
        )
        added, usual = self._added(job)
        self._whole = pa.schema([*inputs, *added], features_metadata(features_of(inputs)))
        names = self._chosen(job.output.columns) if job.output.columns else [*inputs.names, *usual]
        written = set(names)
        features = {name: feature for name, feature in features_of(inputs).items() if name in written}
        metadata = features_metadata(features) | index_metadata(inputs)
        self.schema = pa.schema(map(self._whole.field, names), metadata or None)
        needs_all = job.output.openai_jsonl or any(ask.task.reads_whole_row for ask in asks)
        needed = {*inputs.names} if needs_all else {*names, *job.scored_columns}
        self.unneeded_inputs = [name for name in inputs.names if name not in needed]
        # Rows that may outlive their input store all of it, so that the list can still grow.
        self.omitted_inputs = [] if job.output.removed_rows == "keep" else self.unneeded_inputs
        not_hidden = {*names, *self.unneeded_inputs}
        hidden = [column for column in self._whole if column.name not in not_hidden]
        described = [f"{column.name}: {column.type}" for column in self.schema]
        described += map(bytes.decode, metadata.values())
        described += (f"hidden {column.name}: {column.type}" for column in hidden)
        # Parts with equal layouts may stand side by side.
        self.layout = xxhash.xxh3_64_hexdigest(repr((described, *self._rules())).encode())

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
        not_hidden = {*self.schema.names, *omitted}
        return part, whole.select([name for name in whole.column_names if name not in not_hidden])

    def read_answers(self, answer_file: AnswerFile) -> pa.Table:
        """One for each of the file's keys."""
        if not answer_file.part:
            return with_schema(answer_file.read(), self.answer_schema)
        names = [self._prefix + name for name in self.answer_schema.names]
        return with_schema(self._read_uncalibrated(answer_file, names), self.answer_schema, names)

    def as_segment(self, part: AnswerFile, stored_names: dict[int, str]) -> pa.Table:
        """An answer for each of the part's keys, also with what this job does not ask for. Questions go by id."""
        names = {self._prefix + name: name for name in (*self.answer_schema.names, "tool_calls")}
        answers = self._read_uncalibrated(part, [name for name in names if name not in self.inputs.names])
        return answers.rename_columns([names[name] for name in answers.column_names])

    def rebuild(self, answer_file: AnswerFile, is_kept: Mask, others: AnswerIndex) -> tuple[pa.Table, RowKeys]:
        """Some of an earlier run's rows as a whole table in this run's layout, and their keys.

        Answers to questions that the file lacks are looked for in `others`.
        """
        rows = is_kept.nonzero()[0]
        inputs = self._conformed(take_rows(answer_file.read(), rows), answer_file.name)
        return self._joined(inputs, take_rows(self.read_answers(answer_file), rows)), answer_file.keys[is_kept]

    def derived_again(self, part: AnswerFile) -> pa.Table:
        """The whole table of a part that has this job's columns, and one row for each of the input's."""
        return self.table(self._conformed(part.read(self.inputs.names), part.name), self.read_answers(part), part.keys)

    def errors(self, whole: pa.Table, keys: RowKeys) -> tuple[dict[str, int], str | None]:
        """Failed input rows by cause, and the first one's message."""
        return count_errors(whole[f"{self._prefix}error"], whole[f"{self._prefix}error_kind"], keys)

    def _added(self, job: Job) -> tuple[list[pa.Field], list[str]]:
        """The columns that follow the input's, and the names of those that are written unless the job lists others."""
        prefix = self._prefix
        (ask,) = self._asks
        added = [column.with_name(_shown_name(prefix, column.name, ask, self.inputs)) for column in ask.schema]
        if clashes := [column.name for column in added if column.name in self.inputs.names]:
            raise JobError(
                f"the input already has the column '{clashes[0]}', which the job would add; "
                f"set output.prefix to something else, such as {prefix}new_"
            )
        if len({column.name for column in added}) < len(added):
            raise JobError("eval.metrics: a function has the name of one of the output's own columns; rename it")
        unwritten = {prefix + name for name in (*ask.task.unwritten, *_hidden_names(ask))}
        return added, [column.name for column in added if column.name not in unwritten]

    def _rules(self) -> tuple[object, str]:
        """How many samples a row has, and how columns are derived from them."""
        return self._asks[0].num_samples, self._asks[0].derivation

    def _offered(self) -> list[str]:
        hidden = {self._prefix + name for name in _hidden_names(self._asks[0])}
        return [name for name in self._whole.names if name not in hidden]

    def _read_uncalibrated(self, part: AnswerFile, names: list[str]) -> pa.Table:
        stem, hidden = self._prefix + UNCALIBRATED, part.entry.hidden.names if part.entry.hidden else []
        own = {self._prefix + name.removeprefix(stem): name for name in hidden if name.startswith(stem)}
        return uncalibrated(part.read([own.get(name, name) for name in names]), self._prefix)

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
        added = self._asks[0].with_derived(inputs, answers)
        return pa.Table.from_arrays([*inputs.columns, *added.columns], schema=self._whole)

    def _conformed(self, table: pa.Table, name: str) -> pa.Table:
        return conform(Rows(table), self.inputs, name).table


def _hidden_names(ask: Ask) -> list[str]:
    """Those that are only stored. A metric is the user's to name."""
    return [name for name in ask.schema.names if name.startswith("_") and name not in ask.task.derived_schema.names]


def _shown_name(stem: str, name: str, ask: Ask, inputs: pa.Schema) -> str:
    is_rating = name == SCORE and ask.job.task == "label"
    return stem + (OTHER_SCORE if is_rating and stem + name in inputs.names else name)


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


class QuestionColumns(OutputColumns):
    """A question's answers are stored whole in one hidden column. Its written columns are copied from that."""

    def __init__(self, inputs: pa.Schema, asks: tuple[Ask, ...], job: Job) -> None:
        self._copies, self._scored_columns = _copies(asks, job, inputs), job.scored_columns
        super().__init__(inputs, asks, job)

    @property
    def error_columns(self) -> list[str]:
        return [f"{self._prefix}{ask.name}_error" for ask in self._asks]

    def table(self, inputs: pa.Table, answers: pa.Table, keys: RowKeys) -> pa.Table:
        columns, wanted = dict(zip(inputs.column_names, inputs.columns, strict=True)), set(self._whole.names)
        scored = inputs.select([name for name in inputs.column_names if name in self._scored_columns])
        for ask in self._asks:
            samples = take_rows(ask.unmixed(answers), places_of(ask, keys))
            rows = np.arange(len(inputs)).repeat(ask.num_samples)
            samples = ask.with_derived(take_rows(inputs if ask.task.reads_whole_row else scored, rows), samples)
            columns[stored_column(ask.stored_as)] = _by_row(samples.to_struct_array(), ask.num_samples)
            for name, source in self._copies[ask.name].items():
                if name in wanted:
                    columns[name] = _copy(samples, source, ask, is_answer=name == self._prefix + ask.name)
        return pa.Table.from_arrays([columns[name] for name in self._whole.names], schema=self._whole)

    def read_answers(self, answer_file: AnswerFile) -> pa.Table:
        return self._answers_at(answer_file, np.arange(len(answer_file.keys)))

    def as_segment(self, part: AnswerFile, stored_names: dict[int, str]) -> pa.Table:
        ids = part.keys["question"]
        known = {id_: stored_names[id_] for id_ in np.unique(ids).tolist() if id_ in stored_names}
        table = part.read(list(map(stored_column, known.values())))
        tables, row_of = [pa.table({"error": [None]})], np.zeros(len(ids), np.intp)  # the first is for unknown ids
        for id_, name in known.items():
            samples = uncalibrated(stored_samples(table, name))
            row_of[ids == id_] = sum(map(len, tables)) + np.arange(len(samples))
            tables.append(samples.rename_columns([mixed_name(name, column) for column in samples.column_names]))
        return take_rows(pa.concat_tables(tables, promote_options="default"), row_of)

    def rebuild(self, answer_file: AnswerFile, is_kept: Mask, others: AnswerIndex) -> tuple[pa.Table, RowKeys]:
        kept_rows = np.flatnonzero(is_kept[row_starts(answer_file.keys)])
        inputs = self._conformed(take_rows(answer_file.read(), kept_rows), answer_file.name)
        values = values_in_table(Rows(inputs), sorted({name for ask in self._asks for name in ask.columns}))
        keys, sources = adopt(answer_file.keys[is_kept], self._asks, values)
        answers = self._answers_at(answer_file, np.where(sources < 0, -1, np.flatnonzero(is_kept)[sources]))
        # The key of a question that reads an omitted column cannot be known.
        unknown = [ask.id for ask in self._asks if not set(ask.columns).isdisjoint(answer_file.entry.omitted)]
        lacking = np.flatnonzero((keys["state"] == RETRY) & ~np.isin(keys["question"], np.array(unknown, "u8")))
        tables, row_of = [answers], np.arange(len(keys))
        for other, found, rows in others.by_file(answer_keys(keys[lacking])):
            keys["state"][lacking[found]] = other.keys["state"][rows]
            row_of[lacking[found]] = sum(map(len, tables)) + np.arange(len(rows))
            tables.append(self._answers_at(other, rows))
        answers = take_rows(pa.concat_tables(tables), row_of)
        answers = answers.set_column(0, "sample_index", pa.array(keys["sample"], pa.int32()))
        return self.table(inputs, answers, keys), keys

    def errors(self, whole: pa.Table, keys: RowKeys) -> tuple[dict[str, int], str | None]:
        if not len(keys):
            return {}, None
        messages, kinds, places = [], [], []
        for ask in self._asks:
            samples = stored_samples(whole, ask.stored_as)
            messages += pc.binary_join_element_wise(ask.name, samples["error"], ": ").chunks
            kinds += samples["error_kind"].chunks
            places.append(places_of(ask, keys))
        order = np.argsort(np.concatenate(places))
        all_messages, all_kinds = (pa.chunked_array(chunks, pa.string()).take(order) for chunks in (messages, kinds))
        return count_errors(all_messages, all_kinds, keys)

    def _added(self, job: Job) -> tuple[list[pa.Field], list[str]]:
        added, usual = [], []
        taken = dict.fromkeys(self.inputs.names, "the input")
        for ask in self._asks:
            for name, source in self._copies[ask.name].items():
                is_answer = name == self._prefix + ask.name
                is_usual = is_answer or source not in DETAILS or (source == "truncated" and job.prompt.truncate)
                # An input's column may have the name of a detail, and is then the one that the list means.
                if not is_usual and (name in self.inputs.names or name not in (job.output.columns or ())):
                    continue
                if name in taken:
                    raise JobError(
                        f"questions.{ask.name} would add the column '{name}', which {taken[name]} has already; "
                        "rename the question" + (", or set output.prefix" if name in self.inputs.names else "")
                    )
                taken[name] = f"questions.{ask.name}"
                added.append(pa.field(name, _type_of_copy(source, ask)))
                if is_usual:
                    usual.append(name)
            added.append(pa.field(stored_column(ask.stored_as), pa.list_(pa.struct(ask.schema))))
        return added, usual

    def _rules(self) -> tuple[object, str]:
        renamed = [(ask.name, ask.stored_as) for ask in self._asks if ask.name != ask.stored_as]
        samples = [(ask.id, ask.num_samples) for ask in self._asks]
        return [*samples, *renamed], repr([ask.derivation for ask in self._asks])

    def _offered(self) -> list[str]:
        return [*self.inputs.names, *(name for copies in self._copies.values() for name in copies)]

    def _answers_at(self, answer_file: AnswerFile, wanted: npt.NDArray[np.intp]) -> pa.Table:
        """`wanted` are places among the file's keys. At -1, or at another job's question, there is an error."""
        keys = answer_file.keys
        asked = [ask for ask in self._asks if len(places_of(ask, keys))]
        table = answer_file.read([stored_column(ask.stored_as) for ask in asked]) if asked else None
        by_ask, start = [], 1  # after the error
        row_of = np.zeros(len(keys) + 1, np.intp)  # the last is for -1
        for ask in asked:
            assert table is not None
            rows = places_of(ask, keys)
            if answer_file.part:
                samples = uncalibrated(stored_samples(table, ask.stored_as))
            else:
                samples = take_rows(ask.unmixed(table), rows)
            row_of[rows] = start + np.arange(len(rows))
            start += len(rows)
            by_ask.append((ask, with_schema(samples, ask.task.answer_schema)))
        error = pa.Table.from_pylist([error_record("input", NOT_ASKED)], self.answer_schema)
        return take_rows(pa.concat_tables([error, mixed_table(by_ask, self.answer_schema)]), row_of[wanted])


def _copies(asks: tuple[Ask, ...], job: Job, inputs: pa.Schema) -> dict[str, dict[str, str]]:
    """For each question, the columns that it offers, and what each is called in a job that asks it alone."""
    copies = {}
    for ask in asks:
        names, stem = ask.schema.names, job.output.prefix + ask.name
        left_out = {"sample_index", "predicted_label", "predicted_labels", "parsed", "error", *_hidden_names(ask)}
        others = [name for name in names if name not in left_out]
        copies[ask.name] = {
            stem: ask.variables[ask.name],
            **{_shown_name(f"{stem}_", SUFFIXES.get(name, name), ask, inputs): name for name in [*others, "error"]},
        }
    return copies


def _type_of_copy(source: str, ask: Ask) -> pa.DataType:
    kind = ask.schema.field(source).type
    return kind if ask.num_samples == 1 or source == "error" else pa.list_(kind)


def _copy(samples: pa.Table, source: str, ask: Ask, is_answer: bool) -> pa.Array | pa.ChunkedArray:
    values, count = samples[source], ask.num_samples
    if is_answer and source == "generated_text":  # an answer that broke its pattern has both a text and an error
        values = pc.if_else(samples["error"].is_null(), values, None)
    if source == "error" and count > 1:  # of the first sample that has one
        return pc.coalesce(*(values.take(np.arange(sample, len(values), count)) for sample in range(count)))
    values = values if count == 1 else _by_row(values, count)
    if not (ask.earlier or ask.condition) or source == "finish_reason":
        return values
    is_skipped = pc.equal(samples["finish_reason"], SKIPPED).to_numpy()[::count]
    return values.take(pa.array(np.arange(len(values)), mask=is_skipped)) if is_skipped.any() else values


def _by_row(samples: pa.ChunkedArray, num_samples: int) -> pa.ChunkedArray:
    """In several chunks if need be, since one holds at most 2 GiB of text."""
    if samples.nbytes > MAX_CHUNK_BYTES and len(samples) > num_samples:
        half = len(samples) // num_samples // 2 * num_samples
        halves = _by_row(samples[:half], num_samples), _by_row(samples[half:], num_samples)
        return pa.chunked_array([*halves[0].chunks, *halves[1].chunks])
    offsets = np.arange(0, len(samples) + 1, num_samples, dtype=np.int32)
    return pa.chunked_array([pa.ListArray.from_arrays(offsets, samples.combine_chunks())])


def stored_column(question: str) -> str:
    return f"_answers.{question}"


def stored_samples(part: pa.Table, question: str) -> pa.Table:
    return pa.Table.from_struct_array(pc.list_flatten(part[stored_column(question)]))
