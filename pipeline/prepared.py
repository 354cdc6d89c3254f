"""A job with its input, models and prompts opened and checked. Starts no Ray, and loads no weights."""

import logging
from collections.abc import Callable
from typing import Any

from pipeline.checkpoints import Models, resolve_models
from pipeline.cluster.sizing import ActorPlan, Node, plan_actors
from pipeline.errors import JobError, missing_column
from pipeline.parts import PartReader
from pipeline.prompts.prompt import Prompts
from pipeline.prompts.speech import SpeechPrompts
from pipeline.prompts.text import TextPrompts
from pipeline.sources.discovery import open_input
from pipeline.spec.job import ClusterSpec, Job
from pipeline.task import Task
from workers.messages import EngineSettings
from workers.models.support import has_attention_layers

log = logging.getLogger("shardgen")


class PreparedJob:
    def __init__(self, job: Job, make_task: Callable[[Job, Models], Task], data: Any = None) -> None:
        self.job = job
        for note in job.idle_settings():
            log.warning("%s", note)
        self.source, self.files = open_input(job.input, data)
        self.models = resolve_models(job.model)
        if job.engine.cache_dtype != "auto" and not has_attention_layers(self.models.config):
            raise JobError("engine.cache_dtype applies to attention layers, and this model has none; remove it")
        self.task = make_task(job, self.models)
        self.prompts: Prompts | None = None
        schema = self.source.schema
        if schema.names or self.source.num_rows:  # an empty file has no columns to check
            if self.models.kind == "speech":
                self.prompts = SpeechPrompts(job.prompt, schema, self.models, next(iter(self.files), None))
            else:
                self.prompts = TextPrompts(job.prompt, schema, self.models)
            if job.input.id_column and job.input.id_column not in schema.names:
                raise missing_column("input.id_column", job.input.id_column, schema.names)

    def reader(self) -> PartReader | None:
        """None if the input has no rows."""
        if self.prompts is None or self.source.num_rows == 0:
            return None
        return PartReader(self.source, self.prompts, self.task, self.job.input.id_column)

    def plan_actors(self, spec: ClusterSpec, nodes: list[Node]) -> ActorPlan:
        model = self.job.model
        weight_bytes = self.models.num_parameters * (2 if model.dtype in ("bfloat16", "float16") else 4)
        plan = plan_actors(spec, nodes, weight_bytes, self.source.num_rows)
        if spec.gpus_per_actor == "auto" and not plan.size.gpus:
            log.warning("Ray has no GPU, so the job runs on CPUs")
        log.info("loading %s on %d actor(s) with %s each", model.name, plan.count, plan.size)
        return plan

    def engine_settings(self) -> EngineSettings:
        models, engine = self.models, self.job.engine
        return EngineSettings(
            model=models.target,
            tokenizer=models.tokenizer_source,
            assistant=models.assistant,
            dtype=self.job.model.dtype,
            chunk_tokens=_unless_auto(engine.chunk_tokens),
            max_sequences=_unless_auto(engine.max_sequences),
            cache_bytes=_unless_auto(engine.cache_memory),
            cache_dtype=engine.cache_dtype,
            prefix_sharing=engine.prefix_sharing,
            speculation="never" if self.job.decoding.num_beams > 1 else engine.speculation,
            draft_tokens=engine.draft_tokens,
        )


def _unless_auto(value: int | str) -> int | None:
    return None if isinstance(value, str) else int(value)
