"""A job with its input, models and prompts opened and checked. Starts no Ray, and loads no weights."""

import hashlib
import logging
from collections.abc import Callable
from datetime import datetime

from pipeline.cluster.sizing import ActorPlan, Node, plan_actors
from pipeline.errors import JobError, missing_column
from pipeline.models import Models, resolve_models
from pipeline.output.job_record import QuestionRecord
from pipeline.prompts.few_shot import SideFiles
from pipeline.prompts.prompt import BuiltPrompt, Prompts
from pipeline.prompts.questions import QuestionPrompts
from pipeline.prompts.recipe import PromptRecipe
from pipeline.resume.columns import OutputColumns
from pipeline.resume.question_columns import QuestionColumns
from pipeline.resume.question_keys import KeyedQuestion, QuestionKeys
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.openai_batch import ID_COLUMN
from pipeline.sources.source import Values
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.resources import ClusterSpec, ModelSpec
from pipeline.task import Question, TaskFactory
from workers.checkpoints.config import has_attention_layers
from workers.protocol.engine import EngineSettings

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
            if lacking := [name for name in job.input.id_columns if name not in data.schema.names]:
                raise missing_column("input.id_column", lacking[0], data.schema.names)
        self.questions = {question.name: self._record_of(question) for question in self.task.questions}
        columns = sorted({*(self.prompts.columns if self.prompts else ()), *self.task.columns})
        if isinstance(self.prompts, QuestionPrompts):
            columns = self.prompts.row_columns
        self.question_keys = self._question_keys(columns)
        self.reader = RowReader(columns, id_column, self.task.shape, self.question_keys)

    def output_columns(self) -> OutputColumns:
        if self.question_keys:
            return QuestionColumns(self.input.schema, self.task, self.job, self.question_keys)
        return OutputColumns(self.input.schema, self.task, self.job)

    def build_prompts(self, rows: list[Values]) -> list[BuiltPrompt]:
        return list(self.prompts.build(rows)) if self.prompts else []

    def resolved_job(self, output: str) -> Job:
        job, target = self.job, self.models.target
        model = job.model.model_copy(update={"name": target.name, "revision": target.revision})
        return job.model_copy(update={"model": model, "output": job.output.model_copy(update={"path": output})})

    def fingerprints(self) -> dict[str, str | None]:
        source = self.prompts.chat_template if self.prompts else None
        digests = {"chat_template": _digest(source), "set_of_examples": _digest_of_examples(self.prompts)}
        return {**self.models.fingerprints(), **digests, "kind_of_answer": self.task.answer_kind}

    def plan_actors(self, spec: ClusterSpec, nodes: list[Node], num_rows: int) -> ActorPlan:
        return plan_actors(spec, nodes, self.models.weight_bytes, num_rows)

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
            speculation="never" if self.job.has_beams or self.job.generates_nothing else engine.speculation,
            with_images=bool(self.prompts and self.prompts.names_files) and models.kind == "decoder",
            draft_tokens=engine.draft_tokens,
            kernels=engine.kernels,
        )

    def _prompts_of(self, question: Question) -> Prompts | None:
        return self.prompts.by_question[question.name] if isinstance(self.prompts, QuestionPrompts) else None

    def _record_of(self, question: Question) -> QuestionRecord:
        examples = _digest_of_examples(self._prompts_of(question))
        return QuestionRecord.of(self.job.questions[question.name].ask, question.job, examples)

    def _question_keys(self, row_columns: list[str]) -> QuestionKeys | None:
        keyed = []
        for question in self.task.questions:
            name, prompts = question.name, self._prompts_of(question)
            columns = [column for column in prompts.columns if column not in row_columns] if prompts else []
            keyed.append(KeyedQuestion(name, self.questions[name].id_as(name), columns, *question.task.shape({})))
        return QuestionKeys(keyed) if keyed else None


def _digest_of_examples(prompts: Prompts | None) -> str | None:
    return _digest(repr(prompts.examples)) if prompts and prompts.examples else None


def _digest(text: str | None) -> str | None:
    return text and hashlib.sha256(text.encode()).hexdigest()


def _unless_auto(value: int | str) -> int | None:
    return None if isinstance(value, str) else int(value)
