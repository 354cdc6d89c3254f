"""The columns of a job with questions: one row for each input row, and a few columns for each question."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import JobError
from pipeline.resume.columns import OutputColumns, count_errors
from pipeline.resume.keys import Mask, RowKeys, row_starts
from pipeline.resume.question_answers import stored_column, stored_samples
from pipeline.resume.question_keys import QuestionKeys
from pipeline.resume.stored import AnswerFile
from pipeline.sources.source import take_rows
from pipeline.spec.job import Job
from pipeline.storage.store import Store
from pipeline.task import Question, Task, error_record

ANSWERS = ("predicted_label", "parsed", "generated_text")  # the first of these that a question has is its answer
SUFFIXES = {"label_probabilities": "probabilities", "label_mass": "mass"}
# Written only if `output.columns` lists them.
DETAILS = (
    *("generated_text", "generated_tokens", "finish_reason", "num_input_tokens", "num_generated_tokens"),
    *("error_kind", "label_mass", "truncated"),
)
NOT_ASKED = "the row was kept from an earlier run, and has not been asked this"


class QuestionColumns(OutputColumns):
    """A question's answers are stored whole in one hidden column. Its written columns are copied from that."""

    def __init__(self, inputs: pa.Schema, task: Task, job: Job, keys: QuestionKeys) -> None:
        self._keys, self._questions = keys, task.questions
        self._ids = {question.name: question.id for question in keys.questions}
        self._copies, self._scored_columns = _copies(task.questions, job), job.scored_columns
        super().__init__(inputs, task, job)

    @property
    def error_columns(self) -> list[str]:
        return [f"{self._prefix}{question.name}_error" for question in self._questions]

    def table(self, inputs: pa.Table, answers: pa.Table, keys: RowKeys) -> pa.Table:
        columns = dict(zip(inputs.column_names, inputs.columns, strict=True))
        scored = inputs.select([name for name in inputs.column_names if name in self._scored_columns])
        for question in self._questions:
            samples = question.unmixed(answers.take(self._rows_of(question, keys)))
            rows = np.arange(len(inputs)).repeat(question.num_samples)
            derived = question.task.derive(take_rows(scored, rows), samples)
            samples = pa.Table.from_arrays([*samples.columns, *derived], schema=question.schema)
            columns[stored_column(question.name)] = _by_row(samples.to_struct_array(), question.num_samples)
            for name, source in self._copies[question.name].items():
                if name in self._whole.names:
                    columns[name] = _copy(samples, source, question, is_answer=name == self._prefix + question.name)
        return pa.Table.from_arrays([columns[name] for name in self._whole.names], schema=self._whole)

    def read_answers(self, store: Store, answer_file: AnswerFile) -> pa.Table:
        return self._answers_at(store, answer_file, np.arange(len(answer_file.keys)))

    def rebuild(self, store: Store, answer_file: AnswerFile, is_kept: Mask) -> tuple[pa.Table, RowKeys]:
        kept_rows = np.flatnonzero(is_kept[row_starts(answer_file.keys)])
        inputs = self._conformed(take_rows(answer_file.read(store), kept_rows), answer_file.name)
        keys, sources = self._keys.adopt(answer_file.keys[is_kept])
        answers = self._answers_at(store, answer_file, np.where(sources < 0, -1, np.flatnonzero(is_kept)[sources]))
        answers = answers.set_column(0, "sample_index", pa.array(keys["sample"], pa.int32()))
        return self.table(inputs, answers, keys), keys

    def errors(self, whole: pa.Table, keys: RowKeys) -> tuple[dict[str, int], str | None]:
        if not len(keys):
            return {}, None
        messages, kinds, places = [], [], []
        for question in self._questions:
            samples = stored_samples(whole, question.name)
            messages += pc.binary_join_element_wise(question.name, samples["error"], ": ").chunks
            kinds += samples["error_kind"].chunks
            places.append(self._rows_of(question, keys))
        order = np.argsort(np.concatenate(places))
        all_messages, all_kinds = (pa.chunked_array(chunks, pa.string()).take(order) for chunks in (messages, kinds))
        return count_errors(all_messages, all_kinds, keys)

    def _added(self, job: Job) -> tuple[list[pa.Field], list[str]]:
        added, usual = [], []
        taken = dict.fromkeys(self.inputs.names, "the input")
        for question in self._questions:
            for name, source in self._copies[question.name].items():
                is_answer = name == self._prefix + question.name
                is_usual = is_answer or source not in DETAILS or (source == "truncated" and job.prompt.truncate)
                # An input's column may have the name of a detail, and is then the one that the list means.
                if not is_usual and (name in self.inputs.names or name not in (job.output.columns or ())):
                    continue
                if name in taken:
                    raise JobError(
                        f"questions.{question.name} would add the column '{name}', which {taken[name]} has already; "
                        "rename the question" + (", or set output.prefix" if name in self.inputs.names else "")
                    )
                taken[name] = f"questions.{question.name}"
                added.append(pa.field(name, _type_of_copy(source, question)))
                if is_usual:
                    usual.append(name)
            added.append(pa.field(stored_column(question.name), pa.list_(pa.struct(question.schema))))
        return added, usual

    def _row_shape(self) -> object:
        return [(question.id, question.num_samples) for question in self._keys.questions]

    def _offered(self) -> list[str]:
        return [*self.inputs.names, *(name for copies in self._copies.values() for name in copies)]

    def _rows_of(self, question: Question, keys: RowKeys) -> npt.NDArray[np.intp]:
        return np.flatnonzero(keys["question"] == self._ids[question.name])

    def _answers_at(self, store: Store, answer_file: AnswerFile, wanted: npt.NDArray[np.intp]) -> pa.Table:
        """`wanted` are places among the file's keys. At -1, or at another job's question, there is an error."""
        keys = answer_file.keys
        asked = [question for question in self._questions if len(self._rows_of(question, keys))]
        table = answer_file.read(store, [stored_column(question.name) for question in asked]) if asked else None
        pieces = [pa.Table.from_pylist([error_record("input", NOT_ASKED)], self.answer_schema)]
        piece_row_of = np.zeros(len(keys) + 1, np.intp)  # the last is for -1
        for question in asked:
            assert table is not None
            rows = self._rows_of(question, keys)
            samples = stored_samples(table, question.name) if answer_file.part else question.unmixed(table.take(rows))
            piece_row_of[rows] = sum(map(len, pieces)) + np.arange(len(rows))
            pieces.append(question.mixed(samples, self.answer_schema))
        return pa.concat_tables(pieces).take(piece_row_of[wanted])


def _copies(questions: tuple[Question, ...], job: Job) -> dict[str, dict[str, str]]:
    """For each question, the columns that it offers, and what each is called in a job that asks it alone."""
    copies = {}
    for question in questions:
        names, stem = question.schema.names, job.output.prefix + question.name
        others = [name for name in names if name not in ("sample_index", "predicted_label", "parsed", "error")]
        copies[question.name] = {
            stem: next(name for name in ANSWERS if name in names),
            **{f"{stem}_{SUFFIXES.get(name, name)}": name for name in [*others, "error"]},
        }
    return copies


def _type_of_copy(source: str, question: Question) -> pa.DataType:
    kind = question.schema.field(source).type
    return kind if question.num_samples == 1 or source == "error" else pa.list_(kind)


def _copy(samples: pa.Table, source: str, question: Question, is_answer: bool) -> pa.Array | pa.ChunkedArray:
    values, count = samples[source], question.num_samples
    if is_answer and source == "generated_text":  # an answer that broke its pattern has both a text and an error
        values = pc.if_else(samples["error"].is_null(), values, None)
    if count == 1:
        return values
    if source == "error":  # of the first sample that has one
        return pc.coalesce(*(values.take(np.arange(sample, len(values), count)) for sample in range(count)))
    return _by_row(values, count)


def _by_row(samples: pa.ChunkedArray, num_samples: int) -> pa.Array:
    offsets = np.arange(0, len(samples) + 1, num_samples, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, samples.combine_chunks())
