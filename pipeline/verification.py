"""Sends a sample of a job's rows to one actor, to be checked against plain transformers."""

import random
from contextlib import closing
from itertools import chain, islice

from pipeline.cluster.connection import connect
from pipeline.cluster.pool import ActorPool
from pipeline.errors import JobError
from pipeline.prepared import PreparedJob
from workers.messages import Verification

CANDIDATES_PER_ROW = 16  # the sample is drawn from the input's start, so that little is read


def verify_sample(prepared: PreparedJob, num_rows: int) -> Verification:
    requests = chain.from_iterable(batch.requests for batch in prepared.reader() or ())
    candidates = list(islice(requests, num_rows * CANDIDATES_PER_ROW))
    if not candidates:
        raise JobError("the input has no usable row to verify")
    sample = random.Random(0).sample(candidates, min(num_rows, len(candidates)))
    spec = prepared.job.cluster.model_copy(update={"actors": 1, "min_actors": 1})
    with connect() as cluster:
        plan = prepared.plan_actors(spec, cluster.nodes())
        with closing(ActorPool(cluster, plan, prepared.engine_settings())) as pool:
            return pool.verify(sample, spec.wait_seconds)
