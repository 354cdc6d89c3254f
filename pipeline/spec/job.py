"""A job: its sections, and the checks that span them."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import ValidationError, model_validator

from pipeline.errors import JobError, naming_job_file, suggestion
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.explain import explain, sections_of
from pipeline.spec.input import CHUNK_COLUMNS, DEFAULT_QUERY_MEMORY, InputSpec
from pipeline.spec.output import Exports, ExportSpec, OutputSpec
from pipeline.spec.parsing import check_size
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.questions import QUESTION_NAME, QuestionSpec, about_question, naming_question
from pipeline.spec.resources import ClusterSpec, EngineSpec, ModelSpec
from pipeline.spec.scoring import DEFAULT_REFERENCE, EmbedSpec, EvalSpec, LabelSpec
from pipeline.spec.section import Section, refuse_keys
from pipeline.spec.sweep import RUN_NAME, combinations, in_own_folder
from workers.protocol.engine import HeadName

PREFIX_WITHOUT_MODEL = "eval_"


class SweepRun(NamedTuple):
    job: "Job"
    values: dict[str, str]  # as a reader sees them, by swept key


class Job(Section):
    """A job, with each section as a dict: `Job(model={"name": ...}, input={...}, output={...})`.

    Raises `JobError` if a key is unknown or a value is wrong.
    """

    task: Literal["generate", "label", "eval", "embed", "classify"] = "generate"
    """What to do with each row: generate text, [label](labelling.md) it, [evaluate](eval.md) the model on it, or [embed
    or classify](embeddings.md) it."""
    model: ModelSpec = ModelSpec()
    """The model to run. [Models](models.md) lists the supported families."""
    input: InputSpec = InputSpec()
    """Where the rows are, and which of them to use. [Input](input.md) says how each format is read. A key that does not
    apply to a file's format is an error."""
    prompt: PromptSpec = PromptSpec()
    """How a row becomes a prompt. [Prompts](prompts.md) explains templates and conversations."""
    decoding: DecodingSpec = DecodingSpec()
    """How tokens are chosen. [Sampling](job-file.md#sampling) says what a sample depends on."""
    label: LabelSpec = LabelSpec()
    """The keys of [`task: label`](labelling.md)."""
    eval: EvalSpec = EvalSpec()
    """The keys of [`task: eval`](eval.md)."""
    embed: EmbedSpec = EmbedSpec()
    """The keys of [`task: embed`](embeddings.md). `auto` follows the checkpoint's sentence-transformers files."""
    questions: dict[str, QuestionSpec] = {}
    """Several [questions](questions.md) about each row, by name. They take the place of `task`."""
    engine: EngineSpec = EngineSpec()
    """Speed and memory. [Performance](performance.md#tuning) says when to set these keys. Only `cache_dtype` can change
    results, and `kernels: torch` by its rounding."""
    cluster: ClusterSpec = ClusterSpec()
    """The Ray actors that run the model. See [Clusters](clusters.md)."""
    output: OutputSpec = OutputSpec()
    """Where results go. [Output](output.md) describes the folder."""
    export: Exports = ExportSpec()
    """A file to [write from the finished output](exports.md), or a list of such files."""
    sweep: dict[str, Any] = {}  # the other sections then have its first values
    """Job keys with several values each. The job [runs once for each combination](sweeps.md)."""
    _runs: dict[str, SweepRun] = {}

    def __init__(self, /, **sections: Any) -> None:
        for name, keys in sections.items():
            check_size(keys, name)
        # A heading with nothing under it is null in YAML.
        given = {name: keys for name, keys in sections.items() if keys is not None or name not in Job.model_fields}
        runs: dict[str, SweepRun] = {}
        if (sweep := given.pop("sweep", {})) != {}:
            given, runs = _swept(given, sweep)
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise JobError(explain(error, Job)) from None
        self._runs = runs
        if not self.has_model and "prefix" not in self.output.model_fields_set:  # the input may well have `prediction`
            self.__dict__["output"] = self.output.model_copy(update={"prefix": PREFIX_WITHOUT_MODEL})

    @property
    def runs(self) -> dict[str, SweepRun]:
        """Of its sweep, by the names of their folders."""
        return self._runs

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.has_model:
            self._check_without_model()
        elif not self.model.name:
            raise JobError("model.name is required")
        if self.task != "embed":
            refuse_keys("embed", self.embed, f"task '{self.task}'", *EmbedSpec.model_fields)
        if self.task != "classify":
            refuse_keys("prompt", self.prompt, f"task '{self.task}'", "pair_column")
        if self.head:
            self._check_head()
        if self.questions:
            self._check_questions()
        else:
            refuse_keys("output", self.output, "a job without questions", "redo")
            self._check_task()
        if self.output.refit and not any(spec.is_fitted for spec in (self.label, *self.questions.values())):
            raise JobError("output.refit needs label.calibrate or label.target_precision; remove it")
        return self

    def asking(self, name: str) -> "Job":
        """The job of a plain task that answers this question, given its prompt."""
        if not name:
            return self
        with naming_question(name):
            sections = self.questions[name].sections(self.decoding, self.eval.group_column)
            return Job(**self.model_dump(exclude={"questions", "sweep"}) | sections)

    def decoding_with(self, keys: dict[str, Any]) -> DecodingSpec:
        """For one request that brings keys of its own. They are checked as the job's are."""
        return Job(**self.model_dump() | {"decoding": self.decoding.model_dump() | keys}).decoding

    def followed_by(self, name: str) -> list[str]:
        """The questions whose conversation this one continues, from the first."""
        chain = [name]
        while name and (after := self.questions[chain[-1]].after):
            if after not in self.questions:
                raise JobError(
                    f"questions.{chain[-1]}.after: there is no question '{after}'{suggestion(after, self.questions)}"
                )
            if after in chain:
                cycle = " follows ".join([*chain[chain.index(after) :], after])
                raise JobError(f"questions.{after}.after makes a cycle ({cycle}); one of them must come first")
            chain.append(after)
        return chain[:0:-1]

    @property
    def plain_jobs(self) -> dict[str, "Job"]:
        """By the name of its question. A job without `questions` is one question whose name is empty."""
        return {name: self.asking(name) for name in self.questions or [""]}

    @property
    def exports(self) -> list[ExportSpec]:
        return [spec for spec in (self.export if isinstance(self.export, list) else [self.export]) if spec.path]

    @property
    def has_model(self) -> bool:
        return self.eval.prediction_column is None

    @property
    def head(self) -> HeadName | None:
        """What the model is loaded to give, if not the next token."""
        return self.task if self.task == "embed" or self.task == "classify" else None

    @property
    def is_by_likelihood(self) -> bool:
        return self.task == "label" or bool(self.eval.choices_column) or self.eval.is_perplexity

    @property
    def generates_nothing(self) -> bool:
        jobs = self.plain_jobs.values()
        return bool(self.head) or all(job.is_by_likelihood and not job.decoding.max_thinking_tokens for job in jobs)

    @property
    def has_beams(self) -> bool:
        return any(job.decoding.num_beams > 1 for job in self.plain_jobs.values())

    @property
    def keeps_removed_rows(self) -> bool:
        return self.input.is_partial or self.output.removed_rows == "keep"

    @property
    def scored_columns(self) -> list[str]:
        """The input's columns that scores and comparisons read from a finished output."""
        scoring = self.eval
        names = [*self.input.id_columns, self.label.reference_column, scoring.group_column]
        names += CHUNK_COLUMNS if self.input.chunk else []
        if self.task == "eval" and not scoring.is_perplexity:
            names += [scoring.reference_column or DEFAULT_REFERENCE, scoring.choices_column]
        names += (name for question in self.questions.values() for name in question.reference_columns)
        return [name for name in names if name]

    def _check_questions(self) -> None:
        what, few_shot = "a job with questions", self.prompt.few_shot
        if self.task != "generate":
            raise JobError("questions stand in place of task; remove task")
        if unknown := [name for name in self.output.redo if name not in self.questions]:
            raise JobError(f"output.redo: there is no question '{unknown[0]}'{suggestion(unknown[0], self.questions)}")
        if few_shot and few_shot.answer:
            raise JobError("prompt.few_shot.answer would answer every question; give each its own few_shot_answer")
        for name, question in self.questions.items():
            if not QUESTION_NAME.fullmatch(name):
                raise JobError(
                    f"questions: {name!r} names columns, so use letters and digits, with _ or - between them"
                )
            if question.few_shot_answer and not few_shot:
                raise JobError(f"questions.{name}.few_shot_answer needs prompt.few_shot")
        refuse_keys("label", self.label, f"{what}, each of which has its own", *LabelSpec.model_fields)
        refuse_keys("output", self.output, what, "openai_jsonl")
        keys = (key for key in EvalSpec.model_fields if key != "group_column")
        refuse_keys("eval", self.eval, f"{what}, each of which has its own reference and metrics", *keys)
        if not any(question.reference_column for question in self.questions.values()):
            refuse_keys("eval", self.eval, "questions without a reference_column", "group_column")
        taken = {key for question in self.questions.values() for key in question.defaults_from(self.decoding)}
        keys = (key for key in DecodingSpec.model_fields if key not in taken)
        refuse_keys("decoding", self.decoding, "questions with choices, which generate nothing", *keys)
        samples = {name: self.asking(name).decoding.n for name in self.questions}
        for name, question in self.questions.items():
            if self.followed_by(name) and samples[after := str(question.after)] > 1:
                raise JobError(
                    f"questions.{name} follows '{after}', which has {samples[after]} answers to each row; "
                    f"set questions.{after}.n to 1"
                )

    def _check_without_model(self) -> None:
        what = "a job that scores eval.prediction_column, and so runs no model"
        if self.task != "eval":
            raise JobError("eval.prediction_column needs task: eval")
        if self.eval.is_perplexity:
            raise JobError("perplexity needs a model; remove eval.prediction_column")
        for name in ("model", "prompt", "decoding", "engine", "cluster"):
            refuse_keys(name, getattr(self, name), what, *sections_of(Job)[name].model_fields)
        refuse_keys("eval", self.eval, what, "choices_column")
        refuse_keys("input", self.input, what, "chunk", "shard")
        refuse_keys("output", self.output, what, "openai_jsonl")

    def _check_head(self) -> None:
        what = f"task '{self.task}', which generates nothing"
        refuse_keys("decoding", self.decoding, what, *DecodingSpec.model_fields)
        refuse_keys("engine", self.engine, what, "speculation", "draft_tokens")
        refuse_keys("model", self.model, what, "assistant")
        refuse_keys("model", self.model, f"task '{self.task}'", "adapter")
        read = ("template", "column", "pair_column", "system", "chat", "chat_template", "template_args", "truncate")
        refuse_keys("prompt", self.prompt, what, *(key for key in PromptSpec.model_fields if key not in read))

    def _check_task(self) -> None:
        what, scoring = f"task '{self.task}'", self.eval
        if self.task == "classify":
            keys = ("choices", "method", "multi", "skip_unlikely")
            refuse_keys("label", self.label, f"{what}, whose labels are the checkpoint's own", *keys)
        elif self.task != "label":
            refuse_keys("label", self.label, what, *LabelSpec.model_fields)
        elif self.label.choices is None:
            raise ValueError("task 'label' needs label.choices")
        if self.task != "eval":
            spared = "group_column" if self.label.reference_column else None
            refuse_keys("eval", scoring, what, *(key for key in EvalSpec.model_fields if key != spared))
        elif scoring.is_perplexity:
            refuse_keys(
                "eval", scoring, "perplexity", "reference_column", "choices_column", "choice_delimiter", "extract"
            )
        elif scoring.choices_column:
            refuse_keys("eval", scoring, "multiple choice", "extract", "window_tokens")
        else:
            refuse_keys("eval", scoring, "generated answers", "choice_delimiter", "window_tokens")
        if self.is_by_likelihood:
            allowed = [] if scoring.is_perplexity else [*self.decoding.keys_for_choices]
            if self.task == "label" and not self.label.multi:
                allowed.append("stop")
            others = (key for key in DecodingSpec.model_fields if key not in allowed)
            refuse_keys("decoding", self.decoding, f"{what} by likelihood, which generates nothing", *others)

    def idle_settings(self) -> list[str]:
        """Notes on keys that are valid, but that the rest of the job leaves without effect."""
        notes = [about_question(name, note) for name, job in self.plain_jobs.items() for note in job._idle_decoding()]
        return notes + self._idle_resources()

    def _idle_decoding(self) -> list[str]:
        decoding, notes = self.decoding, []
        if decoding.temperature == 0:
            keys = ("top_p", "top_k", "min_p", "seed")
            if changed := [key for key in keys if getattr(decoding, key) != getattr(DecodingSpec(), key)]:
                notes.append(f"decoding.{', '.join(changed)}: no effect unless decoding.temperature is above 0")
            if decoding.n > decoding.num_beams:
                notes.append("decoding.n: a row's samples are all equal unless decoding.temperature is above 0")
        if decoding.num_beams == 1 and decoding.length_penalty != 1:
            notes.append("decoding.length_penalty: no effect unless decoding.num_beams is above 1")
        if not self.is_by_likelihood and (decoding.max_thinking_tokens or 0) >= decoding.max_new_tokens:
            notes.append(
                "decoding.max_thinking_tokens: no effect unless decoding.max_new_tokens, "
                "which counts the reasoning too, is larger"
            )
        return notes

    def _idle_resources(self) -> list[str]:
        engine, notes = self.engine, []
        if self.input.is_partial and self.output.removed_rows in ("move", "drop"):
            notes.append("output.removed_rows: no row is removed while input.limit or input.sample is set")
        if self.input.sample is None and self.input.sample_seed:
            notes.append("input.sample_seed: no effect without input.sample")
        if self.input.query is None and self.input.query_memory != DEFAULT_QUERY_MEMORY:
            notes.append("input.query_memory: no effect without input.query")
        if engine.speculation != "always" and engine.draft_tokens != EngineSpec().draft_tokens:
            notes.append("engine.draft_tokens: no effect unless engine.speculation is 'always'")
        if engine.speculation == "always" and (self.generates_nothing or self.has_beams):
            notes.append("engine.speculation: no effect on beams, or on a job that generates nothing")
        if engine.speculation == "never" and self.model.assistant:
            notes.append("model.assistant: not loaded, because engine.speculation is 'never'")
        elif self.generates_nothing and self.model.assistant:
            notes.append("model.assistant: not used, because the job generates nothing")
        elif self.has_beams and self.model.assistant:
            notes.append("model.assistant: not used, because beam search runs without drafts")
        return notes


def _swept(settings: dict[str, Any], sweep: Any) -> tuple[dict[str, Any], dict[str, SweepRun]]:
    """The settings with the sweep's first values, and each combination as a checked job."""
    found = combinations(sweep, {name: section.model_fields for name, section in sections_of(Job).items()})
    runs = {}
    for combination in found:
        with naming_job_file(f"sweep run {(name := combination.name)}"):
            runs[name] = SweepRun(Job(**in_own_folder(combination.applied_to(settings), name)), combination.shown)
    exports = [path for run in runs.values() for path in {spec.path for spec in run.job.exports}]
    if len(set(exports)) < len(exports):
        raise JobError(
            f"export.path: the sweep's runs would all write one file; put {RUN_NAME} in the path, for each run's name"
        )
    return found[0].applied_to(settings) | {"sweep": sweep}, runs
