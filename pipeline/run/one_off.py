"""Runs requests on actors with no output folder: to answer them, or to check them against plain transformers."""

import random
import time
from contextlib import closing
from dataclasses import replace
from datetime import datetime

from pipeline.cluster.dispatcher import Dispatcher
from pipeline.errors import JobError
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import input_row_of
from pipeline.resume.scan import scan_input
from pipeline.resume.stored import Stored
from pipeline.run.feed import read_batches
from pipeline.run.job_input import open_job_input
from pipeline.run.prepare import PreparedJob
from pipeline.run.progress import ProgressDisplay
from pipeline.run.reasoning import always_reasons, as_always_reasoning
from pipeline.run.session import ModelCache, Session
from pipeline.spec.job import Job
from pipeline.task import TaskFactory
from workers.protocol.engine import Verification
from workers.protocol.requests import Answer, Request, RowError
from workers.protocol.wire import Shard

CANDIDATES_PER_ROW = 16  # the sample is drawn from the input's start, so that little is read


def answer_all(
    prepared: PreparedJob, requests: list[Request], session: Session | None = None
) -> list[Answer | RowError]:
    if not requests:
        return []
    outcomes: dict[int, Answer | RowError] = {}
    session = session or Session()
    with session.turn(), session.computing() as prompt_workers, closing(ProgressDisplay(len(requests))) as display:
        pool = session.start_pool(prepared, len(requests), prompt_workers)
        dispatcher, started = Dispatcher(pool), time.monotonic()
        dispatcher.add(Shard.of(requests))
        while not dispatcher.is_idle:
            outcomes |= dispatcher.outcomes()
            seconds = time.monotonic() - started
            tokens = sum(actor.report.counters.generated_tokens for actor in pool.served)
            left = seconds * (len(requests) / len(outcomes) - 1) if outcomes else None
            display.update(len(outcomes), 0, tokens, seconds, left)
    return [outcomes[request.row] for request in requests]


def verify_sample(job: Job, make_task: TaskFactory, num_rows: int) -> Verification:
    limit = num_rows * CANDIDATES_PER_ROW
    if job.input.limit is not None:
        limit = min(limit, job.input.limit)
    limited = job.model_copy(update={"input": job.input.model_copy(update={"limit": limit})})
    resolve = ModelCache().resolve
    prepared = PreparedJob(job, make_task, open_job_input(limited, resolve), datetime.now(), resolve)
    with Session() as session:
        if prepared.must_ask_about_reasoning and always_reasons(prepared, session, 1):
            prepared = PreparedJob(as_always_reasoning(job), make_task, prepared.input, prepared.chat.now)
        return session.verify(prepared, _sample(prepared, num_rows))


def _sample(prepared: PreparedJob, num_rows: int) -> list[Request]:
    scan = scan_input(prepared.input, prepared.reader, Stored(), "")
    row_at = input_row_of(scan.keys)
    batches = read_batches(prepared, ResumePlan(scan, Stored(), ""))
    requests = (request for batch in batches for request in batch.requests.requests())
    candidates = [replace(request, row=int(row_at[request.row])) for request in requests]
    if not candidates:
        raise JobError("the input has no usable row to verify")
    rows = list(dict.fromkeys(request.row for request in candidates))
    chosen = set(random.Random(0).sample(rows, min(num_rows, len(rows))))
    return [request for request in candidates if request.row in chosen]  # with all of a row's questions
