"""Runs one job: checks everything that is cheap to check, then starts actors and feeds them."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, fields
from importlib import metadata
from typing import Any

from pipeline.checkpoints import Models, resolve_models
from pipeline.cluster.connection import Cluster, connect
from pipeline.cluster.pool import Actor, ActorPool
from pipeline.cluster.sizing import plan_actors
from pipeline.dispatch import Dispatcher, Tally
from pipeline.errors import missing_column, without_credentials
from pipeline.output.columns import OutputColumns
from pipeline.output.folder import OutputFolder
from pipeline.output.summary import Summary, summary_record
from pipeline.parts import Part, PartReader
from pipeline.prefetch import Prefetcher
from pipeline.progress import ProgressDisplay
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.chat import map_text
from pipeline.sources.discovery import open_input
from pipeline.spec.job import Job
from pipeline.task import Task
from workers.messages import Counters, EngineSettings

log = logging.getLogger("shardgen")

LIBRARIES = ("shardgen", "torch", "transformers", "tokenizers", "ray", "pyarrow")


class Driver:
    def __init__(self, job: Job, make_task: Callable[[Job, Models], Task], data: Any = None) -> None:
        """Raises `JobError` for what is wrong with the job. Starts no Ray, and loads no weights."""
        self._job, self._started = job, time.monotonic()
        for note in job.idle_settings():
            log.warning("%s", note)
        self._source, files = open_input(job.input, data)
        self._folder = OutputFolder(job.output.path)
        self._folder.check(job.output.overwrite, files)
        self._models = models = resolve_models(job.model)
        self._task = make_task(job, models)
        schema = self._source.schema
        self._columns = OutputColumns(schema, self._task, job.output.prefix)
        self._prompts: PromptBuilder | None = None
        if schema.names or self._source.num_rows:  # an empty file has no columns to check
            self._prompts = PromptBuilder(job.prompt, schema, models.tokenizer, models.vocabulary_size)
            if job.input.id_column and job.input.id_column not in schema.names:
                raise missing_column("input.id_column", job.input.id_column, schema.names)
        self._fingerprints = self._take_fingerprints()

    def run(self) -> Summary:
        if self._prompts is None or self._source.num_rows == 0:
            self._folder.begin(self._job_record(self._job.model.dtype))
            return self._finish(Tally(), [])
        reader = PartReader(
            self._source, self._prompts, self._task, self._job.input.id_column, self._models.context_length
        )
        with connect() as cluster, closing(self._pool(cluster)) as pool, closing(Prefetcher(reader)) as parts:
            pool.start(self._job.cluster.min_actors, self._job.cluster.wait_seconds)
            # Only now is an earlier output replaced: the model has proved that it runs.
            self._folder.begin(self._job_record(pool.ready[0].engine.dtype))
            dispatcher = Dispatcher(pool, parts, self._write, self._task.samples_per_row)
            with ProgressDisplay(self._source.num_rows) as progress:
                while not dispatcher.is_done:
                    dispatcher.advance()
                    generated = sum(actor.report.counters.generated_tokens for actor in pool.ready)
                    progress.update(dispatcher.tally.rows, dispatcher.tally.rows_failed, generated)
            return self._finish(dispatcher.tally, pool.ready)

    def _pool(self, cluster: Cluster) -> ActorPool:
        job, models, engine = self._job, self._models, self._job.engine
        weight_bytes = models.num_parameters * (2 if job.model.dtype in ("bfloat16", "float16") else 4)
        plan = plan_actors(job.cluster, cluster.nodes(), weight_bytes, self._source.num_rows)
        if job.cluster.gpus_per_actor == "auto" and not plan.size.gpus:
            log.warning("Ray has no GPU, so the job runs on CPUs")
        log.info("loading %s on %d actor(s) with %s each", job.model.name, plan.count, plan.size)
        settings = EngineSettings(
            model=models.target,
            tokenizer=models.tokenizer_source,
            assistant=models.assistant,
            dtype=job.model.dtype,
            chunk_tokens=_unless_auto(engine.chunk_tokens),
            max_sequences=_unless_auto(engine.max_sequences),
            cache_bytes=_unless_auto(engine.cache_memory),
            prefix_sharing=engine.prefix_sharing,
            speculation=engine.speculation,
            draft_tokens=engine.draft_tokens,
        )
        return ActorPool(cluster, plan, settings)

    def _write(self, part: Part) -> None:
        self._folder.write_part(part.index, self._columns.table(part))

    def _take_fingerprints(self) -> dict[str, str | None]:
        chat = self._prompts and self._prompts.chat
        template = hashlib.sha256(chat.source.encode()).hexdigest() if chat else None
        return {**self._models.fingerprints(), "chat_template": template}

    def _job_record(self, dtype: str) -> dict[str, Any]:
        job, target = self._job.model_dump(mode="json"), self._models.target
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


def _unless_auto(value: int | str) -> int | None:
    return None if isinstance(value, str) else int(value)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # shardgen, run from a checkout
        return None
