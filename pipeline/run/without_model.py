"""A job that scores a column of predictions. Its answers are in the input, so it needs no model and no Ray."""

import time
from contextlib import closing

import numpy as np
import pyarrow as pa

from pipeline.errors import BadRowError
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import DESTINATION, Journal
from pipeline.resume.keys import ANSWERED, FAILED
from pipeline.resume.row_reader import RowReader
from pipeline.resume.writer import OutputWriter
from pipeline.run.chunks import read_chunks
from pipeline.run.prepare import PreparedJob
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.task import Ask, Record, Task, TaskFactory, error_record
from workers.protocol.requests import RowError

WAIT_SECONDS = 0.01


class PreparedWithoutModel(PreparedJob):
    """Has no `models`, `chat` or prompts."""

    def __init__(self, job: Job, make_task: TaskFactory, data: Input) -> None:
        self.job, self.input, self.prompts, self.questions = job, data, None, {}
        self.awaited_fits = set()
        if data.schema.names:  # an empty file has no columns to check
            self._check_id_columns()
        task = make_task(job, None, None, data, None)
        self.asks = (Ask("", job, task, None),)
        self.reader = RowReader(list(task.columns), job.input.id_columns or None, self.asks)

    def resolved_job(self, output: str) -> Job:
        return self.job.model_copy(update={"output": self.job.output.model_copy(update={"path": output})})

    def fingerprints(self) -> dict[str, str | None]:
        return {"kind_of_answer": self.asks[0].task.answer_kind}


def copy_answers(prepared: PreparedJob, resume: ResumePlan, writer: OutputWriter) -> None:
    """Returns with every part written."""
    (ask,) = prepared.asks
    with closing(Journal(resume, prepared.output_columns(), writer)) as journal:
        for chunk in read_chunks(prepared, resume):
            journal.open(chunk.opened)
            rows = chunk.work.read(prepared.reader)
            records = [_given_record(ask.task, values) for _, values in rows]
            destinations = np.array([row.destination() for row, _ in rows], DESTINATION)
            states = np.array([FAILED if record.get("error") else ANSWERED for record in records], np.uint8)
            journal.add(ask, destinations, pa.Table.from_pylist(records, ask.task.answer_schema), states)
            journal.poll()
            while not journal.has_room:
                time.sleep(WAIT_SECONDS)
                journal.poll()
        journal.drain()


def _given_record(task: Task, values: Values | RowError) -> Record:
    if isinstance(values, RowError):
        return error_record(values.kind, values.message)
    try:
        return task.given_record(values)
    except BadRowError as error:
        return error_record(error.kind, str(error))
