"""A job with its input, models and prompts opened and checked. Starts no Ray, and loads no weights."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pipeline.cluster.sizing import ActorPlan, Node, plan_actors
from pipeline.errors import JobError, missing_column
from pipeline.models import Resolver, resolve_models
from pipeline.output.job_record import QuestionRecord, with_stored_names
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.few_shot import SideFiles
from pipeline.prompts.media.roots import MediaRoots
from pipeline.prompts.pooled import PooledPrompts
from pipeline.prompts.prompt import BuiltPrompt, Prompts
from pipeline.prompts.recipe import AskedRow, PromptRecipe, build_prompts, make_prompts
from pipeline.prompts.text import TextPrompts
from pipeline.resume.columns import OutputColumns, QuestionColumns
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.openai_batch import ID_COLUMN
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.questions import naming_question
from pipeline.spec.resources import ClusterSpec
from pipeline.spec.section import as_list, refuse_keys
from pipeline.task import Ask, Task, TaskFactory
from workers.checkpoints.config import has_attention_layers
from workers.protocol.engine import EngineSettings

log = logging.getLogger("shardgen")

CACHE_KEYS = ("cache_memory", "cache_dtype", "prefix_sharing")


class PreparedJob:
    def __init__(
        self,
        job: Job,
        make_task: TaskFactory,
        data: Input,
        now: datetime,
        resolve: Resolver = resolve_models,
        known_questions: Sequence[QuestionRecord] = (),
    ) -> None:
        """`now` is the date that templates see. `known_questions` are those that the output folder has been asked."""
        self.job = job = with_files_inlined(job)
        self.input = data
        for note in job.idle_settings():
            log.warning("%s", note)
        self.models = resolve(job.model, job.head)
        if self.models.is_encoder:
            refuse_keys("engine", job.engine, "an encoder, which has no KV cache", *CACHE_KEYS)
        if job.engine.cache_dtype != "auto" and not has_attention_layers(self.models.config):
            raise JobError("engine.cache_dtype applies to attention layers, and this model has none; remove it")
        is_layer_split = job.cluster.gpus_per_actor != "auto" and job.cluster.gpus_per_actor > 1
        if is_layer_split and (self.models.kind != "decoder" or self.models.is_encoder):
            raise JobError("an encoder or an encoder-decoder model runs on one GPU; set cluster.gpus_per_actor to 1")
        if job.questions and data.is_openai_batch:
            raise JobError("an OpenAI batch file brings its own requests; remove questions")
        if job.questions and self.models.kind == "speech":
            raise JobError("a speech model cannot answer questions; transcribe first, and run this job on that output")
        self.chat = ChatFormat(job.prompt, self.models.tokenizer, now)
        self.media_roots = MediaRoots(job.prompt.media_roots, as_list(job.input.path or []), data.files)
        jobs, tasks = job.plain_jobs, {}
        for name, alone in jobs.items():
            with naming_question(name):
                tasks[name] = make_task(alone, self.models, self.chat, data, job.questions.get(name))
        self.recipes = [self._recipe(name, task) for name, task in tasks.items()]
        self._prompts: list[Prompts] = []
        if data.schema.names or data.num_rows:  # an empty file has no columns to check
            self._prompts = make_prompts(self.recipes)
            if lacking := [name for name in job.input.id_columns if name not in data.schema.names]:
                raise missing_column("input.id_column", lacking[0], data.schema.names)
        self.prompts = next(iter(self._prompts), None)  # all questions have the same chat template and media
        if job.prompt.max_pixels and self.prompts and not self.prompts.names_files:
            raise JobError("prompt.max_pixels: these rows have no images; set prompt.image_column, or remove it")
        prompts = dict(zip(jobs, self._prompts, strict=False))
        records = {  # the unnamed question's record is the job's own
            name: QuestionRecord.of(question.ask, jobs[name], _digest_of_examples(prompts.get(name)))
            for name, question in job.questions.items()
        }
        self.questions = with_stored_names(records, known_questions)
        self.asks = tuple(self._ask(name, alone, tasks[name], prompts.get(name)) for name, alone in jobs.items())
        for ask in self.asks:
            if isinstance(ask.prompts, TextPrompts):
                ask.prompts.check_input(data, is_scored=ask.job.task == "eval" or bool(ask.job.label.reference_column))
        columns = {*_row_columns(self.prompts), *self.asks[0].task.columns}
        id_column = job.input.id_columns or (ID_COLUMN if data.is_openai_batch else None)
        self.reader = RowReader(sorted(columns), id_column, self.asks)
        if isinstance(text := self.prompts, TextPrompts | PooledPrompts):
            self.reader = replace(self.reader, templated_columns=text.templated_columns, chat_columns=text.chat_columns)

    @property
    def must_ask_about_reasoning(self) -> bool:
        """Whether its requests depend on `prompt.always_reasons`, which only the model can still tell."""
        is_open = self.job.prompt.always_reasons == "auto"
        return is_open and any(ask.task.depends_on_own_reasoning({}) for ask in self.asks)

    def output_columns(self) -> OutputColumns:
        return (QuestionColumns if self.questions else OutputColumns)(self.input.schema, self.asks, self.job)

    def build_prompts(self, rows: list[AskedRow]) -> list[BuiltPrompt]:
        return list(build_prompts(self._prompts, rows))

    def resolved_job(self, output: str) -> Job:
        job, target = self.job, self.models.target
        model = job.model.model_copy(update={"name": target.name, "revision": target.revision})
        return job.model_copy(update={"model": model, "output": job.output.model_copy(update={"path": output})})

    def fingerprints(self) -> dict[str, str | None]:
        source = self.prompts.chat_template if self.prompts else None
        examples, kind = _digest_of_examples(self.prompts), self.asks[0].task.answer_kind
        if self.questions:  # each has its examples in its own record
            examples, kind = None, "answers to questions"
        digests = {"chat_template": _digest(source), "set_of_examples": examples}
        return {**self.models.fingerprints(), **digests, "kind_of_answer": kind}

    def plan_actors(self, spec: ClusterSpec, nodes: list[Node], num_rows: int) -> ActorPlan:
        return plan_actors(spec, nodes, self.models.weight_bytes, num_rows)

    def engine_settings(self) -> EngineSettings:
        models, engine = self.models, self.job.engine
        return EngineSettings(
            model=replace(models.target, max_pixels=self.job.prompt.max_pixels),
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

    def _recipe(self, name: str, task: Task) -> PromptRecipe:
        spec, data, question = self.job.prompt, self.input, self.job.questions.get(name)
        needs = replace(task.needs, ask=question.ask) if question else task.needs
        files = SideFiles(spec, question.few_shot_answer if question else None)
        return PromptRecipe(spec, data.schema, data.is_openai_batch, self.models, self.chat, needs, files, name)

    def _ask(self, name: str, alone: Job, task: Task, prompts: Prompts | None) -> Ask:
        if not name:
            return Ask(name, alone, task, prompts)
        record = self.questions[name]
        columns = sorted({*(prompts.columns if prompts else ())} - {*_row_columns(prompts)})
        return Ask(name, alone, task, prompts, record.id, tuple(columns), record.stored_as)


def _row_columns(prompts: Prompts | None) -> list[str]:
    """Without those that only a question's `ask` reads, which only text can have."""
    if isinstance(prompts, TextPrompts):
        return prompts.row_columns
    return prompts.columns if prompts else []


def _digest_of_examples(prompts: Prompts | None) -> str | None:
    return _digest(repr(prompts.examples)) if prompts and prompts.examples else None


def _digest(text: str | None) -> str | None:
    return text and hashlib.sha256(text.encode()).hexdigest()


def _unless_auto(value: int | str) -> int | None:
    return None if isinstance(value, str) else int(value)
