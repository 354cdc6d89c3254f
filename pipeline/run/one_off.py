"""Answers a list of requests on actors, with no output folder."""

import time
from contextlib import closing

from pipeline.cluster.dispatcher import Dispatcher
from pipeline.run.display import ProgressDisplay
from pipeline.run.prepare import PreparedJob
from pipeline.run.session import Session
from workers.protocol.requests import Answer, Request, RowError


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
        dispatcher.add(requests)
        while not dispatcher.is_idle:
            outcomes |= {result.row: result.outcome for _, result in dispatcher.advance()}
            seconds = time.monotonic() - started
            tokens = sum(actor.report.counters.generated_tokens for actor in pool.served)
            left = seconds * (len(requests) / len(outcomes) - 1) if outcomes else None
            display.update(len(outcomes), 0, tokens / seconds, left)
    return [outcomes[request.row] for request in requests]
