"""What the driver needs from a kind of job, and the questions that a job asks of each row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.output.fits import Fit
from pipeline.output.reader import FinishedOutput
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.spec.questions import QuestionSpec
from workers.protocol.requests import ErrorKind, Request
from workers.protocol.wire import Shard

if TYPE_CHECKING:  # these bring in torch, which `shardgen peek` does without
    from pipeline.models import Models
    from pipeline.prompts.chat.format import ChatFormat
    from pipeline.prompts.prompt import Prompt, PromptNeeds, Prompts
    from pipeline.prompts.template import RowCondition

Record = dict[str, Any]
Columns = dict[str, Any]  # by name, whatever `pa.table` takes
ANSWER_COLUMNS = {
    "sample_index": pa.int32(),
    "generated_text": pa.string(),
    "generated_tokens": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "num_input_tokens": pa.int32(),
    "num_generated_tokens": pa.int32(),
    "truncated": pa.bool_(),
    "error": pa.string(),
    "error_kind": pa.string(),
}
SKIPPED = "skipped"  # the finish reason of a question that `when` did not ask
# Before the model's own answer, where calibration takes its column. A name that begins with _ is stored, and not shown.
UNCALIBRATED = "_uncalibrated."
# Stored with the answer to a follow-up, for each answer before it. It tells whether one of those was cut off.
EARLIER = pa.field(
    "_earlier",
    pa.list_(
        pa.struct(
            {name: ANSWER_COLUMNS[name] for name in ("finish_reason", "num_input_tokens", "num_generated_tokens")}
        )
    ),
)
# The first of these that a question has is its answer.
ANSWERS = ("predicted_label", "predicted_labels", "parsed", "generated_text")
SUFFIXES = {"label_probabilities": "probabilities", "label_mass": "mass"}  # after its name, for its other columns


def error_record(kind: ErrorKind, message: str) -> Record:
    return {"finish_reason": "error", "num_generated_tokens": 0, "error": message, "error_kind": kind}


def with_schema(answers: pa.Table, schema: pa.Schema, names: list[str] | None = None) -> pa.Table:
    """The columns `names`, as those of `schema`. Earlier answers lack `tool_calls` if only later rows have tools."""
    index_of = answers.schema.get_field_index  # listing all names would take time for every question
    columns = [
        answers[name] if index_of(name) >= 0 else pa.nulls(len(answers), column.type)
        for name, column in zip(names or schema.names, schema, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def finished_answers(columns: Columns, schema: pa.Schema) -> pa.Table:
    """For a task that scores or pools, and so is never cut off. Unless `columns` count them, there are no tokens."""
    count = len(next(iter(columns.values())))
    defaults = {"finish_reason": pa.repeat("stop", count), "num_generated_tokens": np.zeros(count, np.int32)}
    return with_schema(pa.table(defaults | columns), schema)


def uncalibrated(table: pa.Table, prefix: str = "") -> pa.Table:
    """With the model's own answers in the columns that calibration has corrected."""
    stem = prefix + UNCALIBRATED
    own = {prefix + name.removeprefix(stem): table[name] for name in table.column_names if name.startswith(stem)}
    others = {name: table[name] for name in table.column_names if not name.startswith(stem)}
    return pa.table(others | own) if own else table


class Calibration(ABC):
    """Corrects answers, and adds columns, by parameters that are fitted once to a whole output."""

    fit: Fit
    corrected: tuple[str, ...]  # answer columns
    schema: pa.Schema  # of the columns that it adds

    @property
    @abstractmethod
    def is_fitted(self) -> bool: ...

    @abstractmethod
    def restore(self, stored: Fit) -> None:
        """Takes what was fitted under this job's settings."""

    @abstractmethod
    def fit_to(self, output: FinishedOutput) -> None:
        """Fits what is missing, as far as there are rows enough."""

    @abstractmethod
    def lacks_probabilities(self, answers: pa.Table) -> npt.NDArray[np.bool_]:
        """Which stored answers it cannot correct."""

    @abstractmethod
    def apply(self, answers: pa.Table) -> dict[str, pa.Array]:
        """The columns of `corrected` and of `schema`."""

    @abstractmethod
    def figures(self, output: FinishedOutput) -> dict[str, Any]:
        """For the summary's `labels`."""


class Task(ABC):
    """Answers cost a model's time, and are stored. Derived columns are made again whenever a part is."""

    answer_schema: pa.Schema  # begins with `ANSWER_COLUMNS`
    answer_kind: str | None = None  # of answers that are not generated text
    reads_each_row = False  # for its shape and its marks, which are otherwise the job's
    unwritten: tuple[str, ...] = ()  # of `ANSWER_COLUMNS`: those that say nothing here, unless the job lists them
    needs: PromptNeeds
    columns: tuple[str, ...] = ()  # that an answer depends on, besides the prompt's
    derived_schema: pa.Schema = pa.schema([])
    reads_whole_row = False  # to derive its columns
    derivation = ""  # changes when derived columns would
    calibration: Calibration | None = None

    @abstractmethod
    def shape(self, values: Values) -> tuple[int, bool]:
        """A row's number of samples, and whether they are random. Given no values, the job's own."""

    @abstractmethod
    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        """What to ask of the engine. May raise `BadRowError`."""

    @abstractmethod
    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        """A row of `answer_schema` for each sample of each result. The columns that describe the prompt are null."""

    def given_record(self, values: Values) -> Record:
        """In a job without a model, the answer that the row brings. May raise `BadRowError`."""
        raise NotImplementedError

    def is_asked_anew(self, values: Values) -> bool:
        """Whether a row's key gets a mark, so that an answer stored under a since corrected rule is not reused."""
        return False

    def depends_on_own_reasoning(self, values: Values) -> bool:
        """Whether `prompt.always_reasons` changes a row's request. Given no values, whether it may change any."""
        return False

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return []

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        """Figures for the summary."""
        return {}


@dataclass(frozen=True, eq=False)
class Ask:
    """One question that a job asks of each row. A job without `questions` has one, with no name, id or columns.

    On their way to a part, the answers to all questions are mixed in one table: they share `ANSWER_COLUMNS`,
    and each other column is one question's.
    """

    name: str
    job: Job  # that asks it alone
    task: Task
    prompts: Prompts | None  # None for an empty input file, which has no columns
    id: int = 0  # changes when its answers would
    columns: tuple[str, ...] = ()  # that its `ask` reads, and the row's prompt does not
    stored_as: str = ""  # see `QuestionRecord`
    earlier: tuple[int, ...] = ()  # among the job's: the questions whose conversation it continues, from the first
    condition: RowCondition | None = None
    earlier_limits: tuple[int, ...] = ()  # lower values of `max_new_tokens`, under which answers may be stored

    @cached_property
    def variables(self) -> dict[str, str]:
        """What later questions can read, with the column of each."""
        names = self.schema.names
        others = ("confidence", "label_probabilities", "score", "needs_review") if self.job.task == "label" else ()
        variables = {f"{self.name}_{SUFFIXES.get(name, name)}": name for name in others if name in names}
        return {self.name: next(name for name in ANSWERS if name in names), **variables}

    def has_reasoning_mark(self, row: Values | str) -> bool:
        """Part of the output format. Earlier answers to such a row began where the model would have reasoned."""
        if self.job.prompt.always_reasons is not True or isinstance(row, str):
            return False
        return self.task.depends_on_own_reasoning(row)

    @cached_property
    def num_samples(self) -> int:
        return self.task.shape({})[0]

    @cached_property
    def schema(self) -> pa.Schema:
        answers, calibration = self.task.answer_schema, self.task.calibration
        own = [answers.field(name).with_name(UNCALIBRATED + name) for name in self._corrected]
        return pa.schema([*answers, *self.task.derived_schema, *(calibration.schema if calibration else ()), *own])

    @property
    def derivation(self) -> str:
        """Changes when `with_derived` would, and when stored answers may have become outdated."""
        fit = self.task.calibration.fit.model_dump_json() if self.task.calibration else ""
        return self.task.derivation + fit + "".join(f"<{limit}" for limit in self.earlier_limits)

    def with_derived(self, inputs: pa.Table, answers: pa.Table) -> pa.Table:
        """The columns of `schema`. Only the input's columns that the task reads are needed."""
        task, columns = self.task, dict(zip(answers.column_names, answers.columns, strict=True))
        columns |= {UNCALIBRATED + name: answers[name] for name in self._corrected}
        columns |= task.calibration.apply(answers) if task.calibration else {}
        derived = task.derive(inputs, pa.table({name: columns[name] for name in answers.column_names}))
        columns |= zip(task.derived_schema.names, derived, strict=True)
        table = pa.Table.from_arrays([columns[name] for name in self.schema.names], schema=self.schema)
        if not pc.any(is_skipped := pc.equal(answers["finish_reason"], SKIPPED)).as_py():
            return table
        rows = pa.array(np.arange(len(table)), mask=is_skipped.to_numpy())
        made = (column.take(rows) for column in table.columns[answers.num_columns :])
        return pa.Table.from_arrays([*table.columns[: answers.num_columns], *made], schema=self.schema)

    @property
    def _corrected(self) -> tuple[str, ...]:
        return self.task.calibration.corrected if self.task.calibration else ()

    @property
    def mixed_fields(self) -> list[pa.Field]:
        columns = (column for column in self.task.answer_schema if column.name not in ANSWER_COLUMNS)
        return [column.with_name(self._mixed_name(column.name)) for column in columns]

    def unmixed(self, answers: pa.Table) -> pa.Table:
        schema = self.task.answer_schema
        return with_schema(answers, schema, list(map(self._mixed_name, schema.names)))

    def _mixed_name(self, column: str) -> str:
        return mixed_name(self.stored_as, column)


def mixed_table(answers: list[tuple[Ask, pa.Table]], schema: pa.Schema) -> pa.Table:
    """The questions' answers, one question after another, in time that is linear in their number."""
    chunks = {name: [each for _, table in answers for each in table[name].chunks] for name in ANSWER_COLUMNS}
    start, total = 0, sum(len(table) for _, table in answers)
    for ask, table in answers:
        for column, own in zip(ask.mixed_fields, table.columns[len(ANSWER_COLUMNS) :], strict=True):
            after = total - start - len(table)
            chunks[column.name] = [pa.nulls(start, column.type), *own.chunks, pa.nulls(after, column.type)]
        start += len(table)
    columns = (pa.chunked_array(chunks.get(each.name) or [pa.nulls(total, each.type)], each.type) for each in schema)
    return pa.Table.from_arrays(list(columns), schema=schema)


def mixed_name(stored_as: str, column: str) -> str:
    return f"{stored_as}.{column}" if stored_as and column not in ANSWER_COLUMNS else column


TaskFactory = Callable[[Job, "Models | None", "ChatFormat | None", Input, QuestionSpec | None], Task]
