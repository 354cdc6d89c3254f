"""Every key of a job. docs/job-file.md describes them."""

import io
import os
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from pipeline.errors import JobError
from pipeline.spec.explain import explain
from pipeline.spec.limits import check_size
from workers.messages import CacheDtypeName, DtypeName, SpeculationMode

# Where a larger value only means "no limit", it must still fit the engine's 64-bit sums.
MAX_COUNT = 10**18
MAX_CHOICES = 100_000
# Logits are multiplied or divided by these in float32.
MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30
WORD_METRICS = ("token_f1", "bleu", "rouge", "rouge1", "rouge2", "rougeL", "wer")

Auto = Literal["auto"]
InputFormat = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "xlsx", "text", "openai-batch"]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Text = Annotated[str, Field(min_length=1)]
# In YAML, the code for Norwegian is `false`.
Language = Annotated[Text, BeforeValidator(lambda value: "no" if value is False else value)]
Location = Annotated[Text, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def refuse_keys(name: str, section: Section, what: str, *keys: str) -> None:
    """A key that is given is never ignored."""
    for key in keys:
        if getattr(section, key) != type(section).model_fields[key].default:
            raise JobError(f"{name}.{key} does not apply to {what}; remove it")


class ModelSpec(Section):
    name: Location
    revision: Text | None = None
    tokenizer: Location | None = None
    assistant: Location | None = None
    adapter: Location | None = None
    dtype: DtypeName = "auto"
    trust_remote_code: bool = False


def _text_codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"Python has no text codec '{name}'; name one such as utf-8, cp1251 or shift_jis") from None
    return name


def _delimiter(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or character in '"\r\n':
        raise ValueError("give one character other than a quote or a line end, or the word tab")
    return character


def _header_line(value: Any) -> Any:
    if value in (0, "0"):
        raise ValueError("lines count from 1; for a file without a header, set input.column_names instead")
    return value


class ReadingSpec(Section):
    """How to find rows in what a path names."""

    format: Auto | InputFormat = "auto"
    encoding: Annotated[Text, AfterValidator(_text_codec)] | None = None
    delimiter: Annotated[Text, AfterValidator(_delimiter)] | None = None
    quoting: Auto | bool = "auto"
    header_line: Annotated[Count | None, BeforeValidator(_header_line)] = None
    column_names: Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(_as_list)] = None
    sheet: Text | None = None
    subset: Text | None = None
    split: Text | None = None


class InputSpec(ReadingSpec):
    path: Location | Annotated[list[Location], Field(min_length=1)] | None = None
    id_column: Text | None = None
    limit: Annotated[int, Field(ge=0)] | None = None


class FewShotSpec(ReadingSpec):
    path: Location
    count: Count | None = None
    answer: Text | None = None


class PromptSpec(Section):
    template: Text | None = None
    column: Text | None = None
    audio_column: Text | None = None
    system: str | None = None
    chat: Auto | bool = "auto"
    chat_template: Location | None = None
    template_args: dict[str, JsonValue] = {}
    answer_prefix: str | None = None
    few_shot: FewShotSpec | None = None
    truncate: Text | None = None
    language: Language | None = None
    source_language: Language | None = None
    task: Literal["transcribe", "translate"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.column:
            raise ValueError("give template or column, not both")
        if self.chat is False and (self.chat_template or self.template_args):
            raise ValueError("chat_template and template_args need the chat template, but chat is false")
        return self


def _schema_of_a_model(value: Any) -> Any:
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


class DecodingSpec(Section):
    max_new_tokens: Count = 256
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=MAX_FACTOR)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.001, le=MAX_FACTOR)] = 1
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1000)] = 0
    seed: int = 0
    n: Annotated[int, Field(ge=1, le=100_000)] = 1
    stop: Annotated[list[Text], Field(max_length=10_000), BeforeValidator(_as_list)] = []
    num_beams: Annotated[int, Field(ge=1, le=1024)] = 1
    length_penalty: Annotated[float, Field(ge=-20, le=20)] = 1
    logprobs: bool = False
    json_schema: Annotated[dict[str, JsonValue] | Location | None, BeforeValidator(_schema_of_a_model)] = None
    regex: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")
        if 0 < self.temperature < MIN_FACTOR:
            raise ValueError(f"temperature should be 0, which is greedy, or at least {MIN_FACTOR}")
        if self.num_beams > 1 and self.temperature > 0:
            raise ValueError("beam search does not sample; remove num_beams or temperature")
        if self.num_beams > 1 and (self.presence_penalty or self.frequency_penalty):
            raise ValueError("beam search takes repetition_penalty, not presence_penalty or frequency_penalty")
        if self.json_schema is not None and self.regex:
            raise ValueError("give json_schema or regex, not both")
        clashes = [key for key in ("stop", "min_new_tokens", "no_repeat_ngram_size") if getattr(self, key)]
        if (self.json_schema is not None or self.regex) and (clashes or self.num_beams > 1):
            raise ValueError(f"{next(iter(clashes), 'num_beams')} does not go with json_schema or regex; remove it")
        if 1 < self.num_beams < self.n:
            raise ValueError(f"n ({self.n}) is the number of best beams to keep, so it cannot exceed num_beams")
        return self


class LabelSpec(Section):
    choices: list[Text] | Location | None = None
    method: Literal["exact", "greedy"] = "exact"
    reference_column: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(choices := self.choices, list):
            if len(choices) < 2:
                raise ValueError("give at least two choices")
            if len(choices) > MAX_CHOICES:
                raise ValueError(f"there are {len(choices):,} choices, over the limit of {MAX_CHOICES:,}")
            if len(set(choices)) < len(choices):
                raise ValueError(f"the choice {Counter(choices).most_common(1)[0][0]!r} is given twice")
        return self


class EvalSpec(Section):
    reference_column: Text | None = None
    choices_column: Text | None = None
    choice_delimiter: str = " "
    group_column: Text | None = None
    extract: Text | None = None
    metrics: Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(_as_list)] = None
    window_tokens: Count | None = None
    tokenizer: Literal["auto", "13a", "none", "intl", "zh", "char", "ja-mecab", "ko-mecab"] = "auto"

    @property
    def is_perplexity(self) -> bool:
        return "perplexity" in (self.metrics or ())

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            re.compile(self.extract or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"extract is not a regular expression: {error}") from None
        if self.tokenizer != "auto" and not any(name in WORD_METRICS for name in self.metrics or ()):
            raise ValueError(f"tokenizer applies only to the metrics {', '.join(WORD_METRICS)}; remove it")
        if self.is_perplexity and self.metrics != ["perplexity"]:
            raise ValueError("perplexity scores the input's own text, so it needs a job of its own")
        return self


class EngineSpec(Section):
    chunk_tokens: Auto | Annotated[int, Field(ge=1, le=2**20)] = "auto"
    max_sequences: Auto | Annotated[int, Field(ge=1, le=100_000)] = "auto"
    cache_memory: Auto | Annotated[ByteSize, Field(gt=0, le=2**44)] = "auto"
    cache_dtype: CacheDtypeName = "auto"
    prefix_sharing: bool = True
    speculation: SpeculationMode = "auto"
    draft_tokens: Annotated[int, Field(ge=1, le=256)] = 4


class ClusterSpec(Section):
    actors: Auto | Count = "auto"
    min_actors: Count = 1
    accelerator_type: Text | None = None
    wait_seconds: Annotated[float, Field(gt=0)] = 900
    load_seconds: Annotated[float, Field(gt=0)] = 3600
    hang_seconds: Annotated[float, Field(gt=0)] = 300
    gpus_per_actor: Auto | Annotated[float, Field(ge=0)] = "auto"
    cpus_per_actor: Auto | Count = "auto"
    prompt_workers: Auto | Annotated[int, Field(ge=0, le=1024)] = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.actors != "auto" and self.min_actors > self.actors:
            raise ValueError(f"min_actors ({self.min_actors}) exceeds actors ({self.actors})")
        if self.accelerator_type and self.gpus_per_actor == 0:
            raise ValueError("accelerator_type asks for a GPU, but gpus_per_actor is 0")
        if self.gpus_per_actor != "auto" and self.gpus_per_actor > 1 and self.gpus_per_actor % 1:
            raise ValueError(f"gpus_per_actor above 1 must be a whole number, not {self.gpus_per_actor:g}")
        return self


class OutputSpec(Section):
    path: Location
    prefix: str = ""
    removed_rows: Literal["auto", "drop", "keep"] = "auto"
    openai_jsonl: bool = False
    max_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    overwrite: bool = False


class Job(Section):
    """A job, with each section as a dict: `Job(model={"name": ...}, input={...}, output={...})`.

    Raises `JobError` if a key is unknown or a value is wrong.
    """

    task: Literal["generate", "label", "eval"] = "generate"
    model: ModelSpec
    input: InputSpec = InputSpec()
    prompt: PromptSpec = PromptSpec()
    decoding: DecodingSpec = DecodingSpec()
    label: LabelSpec = LabelSpec()
    eval: EvalSpec = EvalSpec()
    engine: EngineSpec = EngineSpec()
    cluster: ClusterSpec = ClusterSpec()
    output: OutputSpec

    def __init__(self, /, **sections: Any) -> None:
        for name, keys in sections.items():
            check_size(keys, name)
        # A heading with nothing under it is null in YAML; and a missing one should name its keys.
        given = {name: keys for name, keys in sections.items() if keys is not None or name not in Job.model_fields}
        try:
            super().__init__(**{"model": {}, "output": {}, **given})
        except ValidationError as error:
            raise JobError(explain(error, Job)) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_task()
        return self

    @property
    def is_by_likelihood(self) -> bool:
        return self.task == "label" or bool(self.eval.choices_column) or self.eval.is_perplexity

    def _check_task(self) -> None:
        what, scoring = f"task '{self.task}'", self.eval
        if self.task != "label":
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
            keys = (key for key in DecodingSpec.model_fields if (self.task, key) != ("label", "stop"))
            refuse_keys("decoding", self.decoding, f"{what} by likelihood, which generates nothing", *keys)

    def idle_settings(self) -> list[str]:
        """Notes on keys that are valid, but that the rest of the job leaves without effect."""
        decoding, engine, notes = self.decoding, self.engine, []
        if decoding.temperature == 0:
            keys = ("top_p", "top_k", "min_p", "seed")
            if changed := [key for key in keys if getattr(decoding, key) != getattr(DecodingSpec(), key)]:
                notes.append(f"decoding.{', '.join(changed)}: no effect unless decoding.temperature is above 0")
            if decoding.n > decoding.num_beams:
                notes.append("decoding.n: a row's samples are all equal unless decoding.temperature is above 0")
        if decoding.num_beams == 1 and decoding.length_penalty != 1:
            notes.append("decoding.length_penalty: no effect unless decoding.num_beams is above 1")
        if self.input.limit is not None and self.output.removed_rows == "drop":
            notes.append("output.removed_rows: no row is dropped while input.limit is set")
        if engine.speculation != "always" and engine.draft_tokens != EngineSpec().draft_tokens:
            notes.append("engine.draft_tokens: no effect unless engine.speculation is 'always'")
        if engine.speculation == "always" and (self.is_by_likelihood or decoding.num_beams > 1):
            notes.append("engine.speculation: no effect on beams, or on a job that generates nothing")
        if engine.speculation == "never" and self.model.assistant:
            notes.append("model.assistant: not loaded, because engine.speculation is 'never'")
        elif self.is_by_likelihood and self.model.assistant:
            notes.append("model.assistant: not loaded, because the job generates nothing")
        elif decoding.num_beams > 1 and self.model.assistant:
            notes.append("model.assistant: not loaded, because beam search runs without drafts")
        return notes
