"""Answers a list of requests on actors, with no output folder."""

import time
from contextlib import closing

from pipeline.cluster.connection import connect
from pipeline.cluster.dispatcher import Dispatcher
from pipeline.cluster.pool import ActorPool
from pipeline.run.display import ProgressDisplay
from pipeline.run.prepare import PreparedJob
from workers.messages import Answer, Request, RowError


def answer_all(prepared: PreparedJob, requests: list[Request]) -> list[Answer | RowError]:
    if not requests:
        return []
    spec = prepared.job.cluster
    outcomes: dict[int, Answer | RowError] = {}
    with connect() as cluster:
        plan = prepared.plan_actors(spec, cluster.nodes(), len(requests))
        pool = ActorPool(cluster, plan, prepared.engine_settings(), spec)
        with closing(pool), closing(ProgressDisplay(len(requests))) as display:
            pool.start()
            dispatcher, started = Dispatcher(pool), time.monotonic()
            dispatcher.add(requests)
            while not dispatcher.is_idle:
                outcomes |= {result.row: result.outcome for _, result in dispatcher.advance()}
                seconds = time.monotonic() - started
                tokens = sum(actor.report.counters.generated_tokens for actor in pool.served)
                left = seconds * (len(requests) / len(outcomes) - 1) if outcomes else None
                display.update(len(outcomes), 0, tokens / seconds, left)
    return [outcomes[request.row] for request in requests]
