"""Runs one job: checks everything that is cheap to check, then starts actors and feeds them."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, fields
from importlib import metadata
from typing import Any

from pipeline.checkpoints import Models
from pipeline.cluster.connection import connect
from pipeline.cluster.pool import Actor, ActorPool
from pipeline.dispatch import Dispatcher, Tally
from pipeline.errors import without_credentials
from pipeline.output.columns import OutputColumns
from pipeline.output.folder import OutputFolder
from pipeline.output.summary import Summary, summary_record
from pipeline.parts import Batch, Part
from pipeline.prefetch import Prefetcher
from pipeline.prepared import PreparedJob
from pipeline.progress import ProgressDisplay
from pipeline.prompts.chat import map_text
from pipeline.spec.job import Job
from pipeline.task import Task
from workers.messages import Counters

log = logging.getLogger("shardgen")

LIBRARIES = ("shardgen", "torch", "transformers", "tokenizers", "ray", "pyarrow")


class Driver:
    def __init__(self, job: Job, make_task: Callable[[Job, Models], Task], data: Any = None) -> None:
        """Raises `JobError` for what is wrong with the job. Starts no Ray, and loads no weights."""
        self._job, self._started = job, time.monotonic()
        self._prepared = prepared = PreparedJob(job, make_task, data)
        self._folder = OutputFolder(job.output.path)
        self._folder.check(job.output.overwrite, prepared.files)
        self._columns = OutputColumns(prepared.source.schema, prepared.task, job.output.prefix)
        self._fingerprints = self._take_fingerprints()

    def run(self) -> Summary:
        prepared, spec = self._prepared, self._job.cluster
        if (reader := prepared.reader()) is None:
            self._folder.begin(self._job_record(self._job.model.dtype))
            return self._finish(Tally(), [])
        with connect() as cluster:
            pool = ActorPool(cluster, prepared.plan_actors(spec, cluster.nodes()), prepared.engine_settings())
            with closing(pool), closing(Prefetcher(reader)) as batches:
                pool.start(spec.min_actors, spec.wait_seconds)
                # Only now is an earlier output replaced: the model has proved that it runs.
                self._folder.begin(self._job_record(pool.ready[0].engine.dtype))
                return self._finish(self._dispatch(pool, batches), pool.ready)

    def _dispatch(self, pool: ActorPool, batches: Prefetcher[Batch]) -> Tally:
        dispatcher = Dispatcher(pool, batches, self._write, self._prepared.task.sequences_per_row)
        with ProgressDisplay(self._prepared.source.num_rows) as progress:
            while not dispatcher.is_done:
                dispatcher.advance()
                generated = sum(actor.report.counters.generated_tokens for actor in pool.ready)
                progress.update(dispatcher.tally.rows, dispatcher.tally.rows_failed, generated)
        return dispatcher.tally

    def _write(self, part: Part) -> None:
        self._folder.write_part(part.index, self._columns.table(part))

    def _take_fingerprints(self) -> dict[str, str | None]:
        source = self._prepared.prompts.chat_template if self._prepared.prompts else None
        template = hashlib.sha256(source.encode()).hexdigest() if source else None
        return {**self._prepared.models.fingerprints(), "chat_template": template}

    def _job_record(self, dtype: str) -> dict[str, Any]:
        job, target = self._job.model_dump(mode="json"), self._prepared.models.target
        job["model"].update(name=target.name, revision=target.revision, dtype=dtype)
        job["output"]["path"] = str(self._folder)
        for section, key in (("input", "path"), ("prompt", "chat_template")):
            job[section][key] = map_text(job[section][key], without_credentials)
        return {"job": job, "fingerprint": self._fingerprints, "versions": {name: _version(name) for name in LIBRARIES}}

    def _finish(self, tally: Tally, actors: list[Actor]) -> Summary:
        if tally.rows == 0:  # readers still get the schema
            self._folder.write_part(0, self._columns.schema.empty_table())
        first_ready = min((actor.ready_at for actor in actors if actor.ready_at), default=tally.last_result_at)
        totals = {
            key.name: sum(getattr(actor.report.counters, key.name) for actor in actors) for key in fields(Counters)
        }
        summary = Summary(
            output=str(self._folder),
            succeeded=tally.rows_failed / max(tally.rows, 1) <= self._job.output.max_error_rate,
            rows=tally.rows,
            rows_computed=tally.rows,
            rows_reused=0,
            rows_failed=tally.rows_failed,
            first_error=tally.first_error,
            prompt_tokens=tally.prompt_tokens,
            **totals,
            seconds=round(time.monotonic() - self._started, 3),
            generation_seconds=round(max(tally.last_result_at - first_ready, 0), 3),
            actors=list(map(_describe, actors)),
            _folder=self._folder,
        )
        self._folder.finish(summary_record(summary), summary.succeeded)
        if tally.rows_failed:
            log.warning("%d of %d rows failed. The first: %s", tally.rows_failed, tally.rows, tally.first_error)
        return summary


def _describe(actor: Actor) -> dict[str, Any]:
    return {
        **(actor.location or {}),
        **asdict(actor.engine),
        "rows": actor.rows_done,
        "peak_memory_bytes": actor.report.peak_memory_bytes,
    }


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # shardgen, run from a checkout
        return None
