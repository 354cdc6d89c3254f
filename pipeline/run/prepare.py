"""A job with its input, models and prompts opened and checked. Starts no Ray, and loads no weights."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from pipeline.cluster.sizing import ActorPlan, Node, plan_actors
from pipeline.errors import JobError, missing_column
from pipeline.models import Resolver, resolve_models
from pipeline.output.fits import Fit
from pipeline.output.job_record import JobRecord, QuestionRecord, with_stored_names
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.few_shot import FewShot
from pipeline.prompts.media.roots import MediaRoots
from pipeline.prompts.pooled import PooledPrompts
from pipeline.prompts.prompt import EarlierQuestion, Prompts
from pipeline.prompts.recipe import PromptRecipe, make_prompts
from pipeline.prompts.template import RowCondition
from pipeline.prompts.text import TextPrompts
from pipeline.resume.columns import OutputColumns, QuestionColumns
from pipeline.resume.row_reader import RowReader
from pipeline.run.requests import RequestMaker, RequestRecipe
from pipeline.sources.combined import Input
from pipeline.sources.openai_batch import ID_COLUMN
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.questions import naming_question
from pipeline.spec.resources import ClusterSpec
from pipeline.spec.section import as_list, refuse_keys
from pipeline.task import EARLIER, Ask, TaskFactory
from workers.checkpoints.config import has_attention_layers
from workers.checkpoints.hub import has_corrected_pattern
from workers.protocol.engine import EngineSettings

log = logging.getLogger("shardgen")

CACHE_KEYS = ("cache_memory", "cache_dtype", "prefix_sharing")


class PreparedJob:
    why_not_on_gpus: str | None = None  # set by the run's plan, since only the cluster shows whether it has GPUs

    def __init__(
        self,
        job: Job,
        make_task: TaskFactory,
        data: Input,
        now: datetime,
        resolve: Resolver = resolve_models,
        earlier: JobRecord | None = None,
        fits: Mapping[int, Fit] | None = None,
    ) -> None:
        """`now` is the date that templates see. `earlier` is the output's record; `fits` are those to keep."""
        self.job = job = with_files_inlined(job)
        self.input, self._make_task = data, make_task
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
            if job.followed_by(name):
                tasks[name].answer_schema = tasks[name].answer_schema.append(EARLIER)
        drafts = {name: Ask(name, jobs[name], task, None) for name, task in tasks.items()}
        self.recipes = [self._recipe(name, drafts) for name in drafts]
        self._prompts: list[Prompts] = []
        if data.schema.names or data.num_rows:  # an empty file has no columns to check
            self._prompts = make_prompts(self.recipes)
            self._check_id_columns()
        self.prompts = next(iter(self._prompts), None)  # all questions have the same chat template and media
        if job.prompt.max_pixels and self.prompts and not self.prompts.names_files:
            raise JobError("prompt.max_pixels: these rows have no images; set prompt.image_column, or remove it")
        for name, prompts in zip(jobs, self._prompts, strict=False):
            drafts[name] = replace(drafts[name], prompts=prompts)
        self.questions: dict[str, QuestionRecord] = {}  # the unnamed question's record is the job's own
        self.awaited_fits: set[str] = set()  # of the questions that others cannot follow until they are fitted
        self.asks = self._completed(drafts, earlier, fits or {})
        for ask in self.asks:
            if isinstance(ask.prompts, TextPrompts):
                ask.prompts.check_input(data, is_scored=ask.job.task == "eval" or bool(ask.job.label.reference_column))
        columns = {*_row_columns(self.prompts), *self.asks[0].task.columns}
        id_column = job.input.id_columns or (ID_COLUMN if data.is_openai_batch else None)
        is_corrected = has_corrected_pattern(self.models.tokenizer)
        self.reader = RowReader(sorted(columns), id_column, self.asks, has_corrected_tokenizer=is_corrected)
        if isinstance(text := self.prompts, TextPrompts | PooledPrompts):
            self.reader = replace(self.reader, templated_columns=text.templated_columns, chat_columns=text.chat_columns)

    @property
    def must_ask_about_reasoning(self) -> bool:
        """Whether its requests depend on `prompt.always_reasons`, which only the model can still tell."""
        is_open = self.job.prompt.always_reasons == "auto"
        return is_open and any(ask.task.depends_on_own_reasoning({}) for ask in self.asks)

    @property
    def fits(self) -> dict[int, Fit]:
        return {ask.id: ask.task.calibration.fit for ask in self.asks if ask.task.calibration}

    def output_columns(self) -> OutputColumns:
        return (QuestionColumns if self.questions else OutputColumns)(self.input.schema, self.asks, self.job)

    @cached_property
    def request_maker(self) -> RequestMaker:
        return RequestMaker([ask.task for ask in self.asks], self._prompts, self.reader.of_values(), self._followed)

    def request_recipe(self) -> RequestRecipe:
        prompts = [recipe.portable() for recipe in self.recipes]
        return RequestRecipe(self.job, self._make_task, prompts, self.reader.of_values(), self._followed)

    @property
    def _followed(self) -> set[int]:
        return {index for ask in self.asks for index in ask.earlier}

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
        plan = plan_actors(spec, nodes, self.models.weight_bytes, num_rows)
        if plan.size.gpus and self.why_not_on_gpus:
            raise JobError(self.why_not_on_gpus)
        return plan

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

    def _check_id_columns(self) -> None:
        names = self.input.schema.names
        if lacking := [name for name in self.job.input.id_columns if name not in names]:
            raise missing_column("input.id_column", lacking[0], names)

    def _recipe(self, name: str, asks: dict[str, Ask]) -> PromptRecipe:
        spec, data, questions, needs = self.job.prompt, self.input, self.job.questions, asks[name].task.needs
        example_answer = None
        if name:
            chain = [asks[each] for each in self.job.followed_by(name)]
            first = chain[0] if chain else asks[name]  # its examples begin the conversation
            earlier = (
                EarlierQuestion(questions[ask.name].ask, ask.task.needs.constants, (*ask.variables,)) for ask in chain
            )
            known_answer, example_answer = first.task.needs.known_answer, questions[first.name].few_shot_answer
            needs = replace(needs, ask=questions[name].ask, earlier=tuple(earlier), known_answer=known_answer)
        few_shot = FewShot(spec, example_answer)
        return PromptRecipe(spec, data.schema, data.is_openai_batch, self.models, self.chat, needs, few_shot, name)

    def _completed(self, drafts: dict[str, Ask], earlier: JobRecord | None, fits: Mapping[int, Fit]) -> tuple[Ask, ...]:
        """With their ids, and all that depends on those. An id depends on those of the questions before it."""
        job, asks, places = self.job, dict(drafts), {name: index for index, name in enumerate(drafts)}
        chains = {name: job.followed_by(name) for name in asks}
        for depth in range(max(map(len, chains.values())) + 1):
            names, records = [name for name in asks if len(chains[name]) == depth], {}
            for name in filter(None, names):
                chain = [asks[each] for each in chains[name]]
                asks[name] = self._with_columns(asks[name], chain)
                examples, follows = _digest_of_examples(asks[name].prompts), self._follows(name, chain)
                records[name] = QuestionRecord.of(job.questions[name], asks[name].job, examples, follows)
            self.questions |= with_stored_names(records, earlier.known_questions if earlier else [])
            for name in names:
                ask = asks[name]
                if name:
                    record, before = self.questions[name], tuple(places[each] for each in chains[name])
                    ask = replace(ask, id=record.id, stored_as=record.stored_as, earlier=before)
                limits = earlier.limits_below(ask.id, ask.job.decoding.max_new_tokens) if earlier else ()
                asks[name] = replace(ask, earlier_limits=limits)
                if ask.task.calibration and ask.id in fits:
                    ask.task.calibration.restore(fits[ask.id])
        self.questions = {name: self.questions[name] for name in job.questions}
        return tuple(asks.values())

    def _with_columns(self, ask: Ask, chain: list[Ask]) -> Ask:
        """And with its condition. It reads all that the questions before it do."""
        columns = {*(ask.prompts.columns if ask.prompts else ()), *(chain[-1].columns if chain else ())}
        condition, names = None, self.input.schema.names
        if names and (when := self.job.questions[ask.name].when):
            variables = [variable for earlier in chain for variable in earlier.variables]
            condition = RowCondition(f"questions.{ask.name}.when", when, [*names, *variables])
            columns |= {*condition.columns} - {*variables}
        return replace(ask, columns=tuple(sorted(columns - {*_row_columns(ask.prompts)})), condition=condition)

    def _follows(self, name: str, chain: list[Ask]) -> str | None:
        """A follow-up sees calibrated labels, and may read `needs_review`, so it depends on those fits too."""
        question, described = self.job.questions[name], []
        for ask in chain:
            described.append(str(ask.id))
            calibration = ask.task.calibration
            reads_review = f"{ask.name}_needs_review" in f"{question.ask} {question.when}"
            if calibration and (calibration.corrected or reads_review):
                described.append(calibration.fit.model_dump_json(exclude=None if reads_review else {"threshold"}))
                self.awaited_fits |= set() if calibration.is_fitted else {ask.name}
        return _digest(" ".join(described)) or None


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
