"""A job with its input, models and prompts opened and checked. Starts no Ray, and loads no weights."""

import hashlib
import logging
from collections.abc import Callable
from datetime import datetime

from pipeline.cluster.sizing import ActorPlan, Node, plan_actors
from pipeline.errors import JobError, missing_column
from pipeline.models import Models, resolve_models
from pipeline.prompts.prompt import BuiltPrompt, Prompts
from pipeline.prompts.recipe import PromptRecipe
from pipeline.prompts.side_files import SideFiles
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.openai_batch import ID_COLUMN
from pipeline.sources.source import Values
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.resources import ClusterSpec, ModelSpec
from pipeline.task import TaskFactory
from workers.messages import EngineSettings
from workers.models.support import has_attention_layers

log = logging.getLogger("shardgen")


class PreparedJob:
    def __init__(
        self,
        job: Job,
        make_task: TaskFactory,
        data: Input,
        now: datetime,
        resolve: Callable[[ModelSpec], Models] = resolve_models,
    ) -> None:
        """`now` is the date that templates see."""
        self.job = job = with_files_inlined(job)
        self.input = data
        for note in job.idle_settings():
            log.warning("%s", note)
        self.models = resolve(job.model)
        if job.engine.cache_dtype != "auto" and not has_attention_layers(self.models.config):
            raise JobError("engine.cache_dtype applies to attention layers, and this model has none; remove it")
        is_layer_split = job.cluster.gpus_per_actor != "auto" and job.cluster.gpus_per_actor > 1
        if is_layer_split and self.models.kind != "decoder":
            raise JobError("an encoder-decoder model runs on one GPU; set cluster.gpus_per_actor to 1")
        self.task = make_task(job, self.models, data)
        self.prompt_recipe = PromptRecipe(
            job.prompt, data.schema, data.is_openai_batch, self.models, now, self.task.needs, SideFiles(job.prompt)
        )
        self.prompts: Prompts | None = None
        id_column = job.input.id_column or (ID_COLUMN if data.is_openai_batch else None)
        if data.schema.names or data.num_rows:  # an empty file has no columns to check
            self.prompts = self.prompt_recipe.make()
            if id_column and id_column not in data.schema.names:
                raise missing_column("input.id_column", id_column, data.schema.names)
        columns = sorted({*(self.prompts.columns if self.prompts else ()), *self.task.columns})
        self.reader = RowReader(columns, id_column, self.task.shape)

    def build_prompts(self, rows: list[Values]) -> list[BuiltPrompt]:
        return list(self.prompts.build(rows)) if self.prompts else []

    def resolved_job(self, output: str) -> Job:
        job, target = self.job, self.models.target
        model = job.model.model_copy(update={"name": target.name, "revision": target.revision})
        return job.model_copy(update={"model": model, "output": job.output.model_copy(update={"path": output})})

    def fingerprints(self) -> dict[str, str | None]:
        source = self.prompts.chat_template if self.prompts else None
        examples = repr(self.prompts.examples) if self.prompts and self.prompts.examples else None
        texts = {"chat_template": source, "set_of_examples": examples}
        digests = {name: text and hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        return {**self.models.fingerprints(), **digests, "kind_of_answer": self.task.answer_kind}

    def plan_actors(self, spec: ClusterSpec, nodes: list[Node], num_rows: int) -> ActorPlan:
        model = self.job.model
        weight_bytes = self.models.num_parameters * (2 if model.dtype in ("bfloat16", "float16") else 4)
        return plan_actors(spec, nodes, weight_bytes, num_rows)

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
            speculation="never"
            if self.job.decoding.num_beams > 1 or self.job.generates_nothing
            else engine.speculation,
            draft_tokens=engine.draft_tokens,
        )


def _unless_auto(value: int | str) -> int | None:
    return None if isinstance(value, str) else int(value)
