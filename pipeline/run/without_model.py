"""A job that scores a column of predictions. Its answers are in the input, so it needs no model and no Ray."""

import time
from contextlib import closing

from pipeline.errors import BadRowError, missing_column
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import Destination, Journal
from pipeline.resume.keys import ANSWERED, FAILED
from pipeline.resume.row_reader import RowReader
from pipeline.resume.writer import OutputWriter
from pipeline.run.chunks import read_chunks
from pipeline.run.prepare import PreparedJob
from pipeline.sources.combined import Input
from pipeline.spec.job import Job
from pipeline.task import Ask, TaskFactory, error_record

WAIT_SECONDS = 0.01


class PreparedWithoutModel(PreparedJob):
    """Has no `models`, `chat` or prompts."""

    def __init__(self, job: Job, make_task: TaskFactory, data: Input) -> None:
        self.job, self.input, self.prompts, self.questions = job, data, None, {}
        self.awaited_fits = set()
        if data.schema.names and (lacking := [name for name in job.input.id_columns if name not in data.schema.names]):
            raise missing_column("input.id_column", lacking[0], data.schema.names)
        task = make_task(job, None, None, data, None)
        self.asks = (Ask("", job, task, None),)
        self.reader = RowReader(list(task.columns), job.input.id_columns or None, self.asks)

    def resolved_job(self, output: str) -> Job:
        return self.job.model_copy(update={"output": self.job.output.model_copy(update={"path": output})})

    def fingerprints(self) -> dict[str, str | None]:
        return {"kind_of_answer": self.asks[0].task.answer_kind}


def copy_answers(prepared: PreparedJob, resume: ResumePlan, writer: OutputWriter) -> None:
    """Returns with every part written."""
    task = prepared.asks[0].task
    with closing(Journal(resume, prepared.output_columns(), writer)) as journal:
        for chunk in read_chunks(prepared, resume):
            journal.open(chunk.opened)
            for destination, error in chunk.failures:
                journal.add(destination, [error_record(error.kind, error.message)], FAILED)
            for row, (_, values) in zip(chunk.rows, chunk.values, strict=True):
                try:
                    record, state = task.given_record(values), ANSWERED
                except BadRowError as error:
                    record, state = error_record(error.kind, str(error)), FAILED
                journal.add(Destination(row.position, row.samples), [record], state)
            journal.poll()
            while not journal.has_room:
                time.sleep(WAIT_SECONDS)
                journal.poll()
        journal.drain()
