"""The `generate` task: continue each prompt."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc

from jobs.structured.constraint import constraint_for, grammar_of
from jobs.tasks.reasoning import Reasoning
from jobs.tools.calling import TOOL_CALLS, ToolCalling, ToolChoice
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.media.speech import has_no_sound
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.prompts.text import opening
from pipeline.sources.source import Values
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.job import Job
from pipeline.task import ANSWER_COLUMNS, Record, Task, with_schema
from workers.engine.detokenizer import Detokenizer
from workers.protocol.requests import Decoding, OutputFormat, Request, Sample
from workers.protocol.wire import Shard, outcomes_in
from workers.sampling.grammar import Guides

log = logging.getLogger("shardgen")

# What a checkpoint may prefer, with the value that means "no preference". The job decides these.
PREFERENCES = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_length": 20,
    "max_new_tokens": None,
}
TOP_LOGPROBS = pa.list_(pa.list_(pa.struct({"token": pa.string(), "logprob": pa.float32()})))
STRUCTURE_COLUMNS = ("generated_text", "parsed", "tool_calls", "finish_reason", "error", "error_kind")
# Output folders store this text, and openai_output.py compares with it, so it must not change.
CUT_OFF_IN_REASONING = "the answer was cut off before the thought was closed; raise decoding.max_new_tokens"


class GenerateTask(Task):
    def __init__(self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema | None = None) -> None:
        """`schema` is the input's."""
        spec = job.decoding
        self.decoding = decoding_of(spec, job, models)
        self.reasoning = Reasoning(job, models, chat, schema)
        self.needs = self.reasoning.added_to(PromptNeeds(spec.max_new_tokens))
        columns = ANSWER_COLUMNS | self.reasoning.columns
        if spec.logprobs:
            columns["logprobs"] = pa.list_(pa.float32())
        if spec.top_logprobs:
            columns["top_logprobs"] = TOP_LOGPROBS
        self._end_tokens, detokenize = frozenset(end_tokens(models)), Detokenizer(models.tokenizer)
        self.calling, self._tool_choice = ToolCalling(job, models, chat, self._end_tokens), ToolChoice.of(spec)
        if self.calling.has_tools(schema, self.decoding):
            columns["tool_calls"] = TOOL_CALLS
        self.answer_schema = pa.schema(columns)
        self.token_text = cache(lambda token: detokenize([token], continues=True, keep_special=True))
        self._silence = _ending_at_once(self.decoding) if models.kind == "speech" else None
        if self.decoding.grammar:
            constraint = constraint_for(self.decoding.grammar)
            for notice in constraint.notices:
                log.warning("%s", notice)
            if constraint.shape:
                self.answer_schema = self.answer_schema.append(pa.field("parsed", constraint.shape.arrow))
            try:
                Guides(models.tokenizer, models.vocabulary_size).for_sequence(self.decoding)
            except ValueError as error:
                raise JobError(f"json_schema and regex do not work with this tokenizer: {first_line(error)}") from None
        preferred = {name: getattr(models.generation, name, None) for name in PREFERENCES}
        if left_out := [
            f"{name}={value}" for name, value in preferred.items() if value not in (None, PREFERENCES[name])
        ]:
            log.info("the job's decoding applies, not the checkpoint's preferences: %s", ", ".join(left_out))

    def shape(self, values: Values) -> tuple[int, bool]:
        return self.decoding.n, self.decoding.temperature > 0

    def depends_on_own_reasoning(self, values: Values) -> bool:
        return self.reasoning.is_left_to_model and self.reasoning.is_skipped

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        decoding = self._silence if self._silence and has_no_sound(prompt) else self.decoding
        decoding = self.calling.decoding(decoding, prompt.tools, self._tool_choice)
        return self.request_with(decoding, row, prompt, identity, first_sample)

    def request_with(self, decoding: Decoding, row: int, prompt: Prompt, identity: bytes, first_sample: int) -> Request:
        """For a row's own decoding, on which its reasoning depends."""
        request = Request(
            row,
            prompt.tokens,
            decoding,
            identity,
            prompt.encoder_inputs,
            prompt.detected_prefix,
            first_sample,
            images=prompt.images,
        )
        request = self.reasoning.applied(request)
        if request.thinking and decoding.format.end_tokens != self._end_tokens:
            # A special token that is a stop string must not end the reasoning, so it is found in the answer's text.
            request.decoding = replace(decoding, format=replace(decoding.format, end_tokens=self._end_tokens))
        return request

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        samples = pa.Table.from_struct_array(pc.list_flatten(results["samples"]))
        columns = {
            "generated_text": pc.if_else(samples["answer_start"].is_null(), None, samples["text"]),
            "generated_tokens": samples["tokens"],
            "finish_reason": samples["finish_reason"],
            "num_generated_tokens": pc.list_value_length(samples["tokens"]),
            "logprobs": samples["logprobs"],
            self.reasoning.column: samples["reasoning"],
        }
        if samples["top_logprobs"].null_count < len(samples):
            tops = map(self._with_token_texts, samples["top_logprobs"].to_pylist())
            columns["top_logprobs"] = pa.array(tops, TOP_LOGPROBS)
        answers = with_schema(pa.table(columns), self.answer_schema)
        if any(request.decoding.grammar or request.decoding.tools for request, _ in requests.by_settings()):
            return self._with_structure(answers, requests, results)
        return answers

    def _with_token_texts(self, tops: list[list[Record]] | None) -> list[list[Record]] | None:
        """`tops` has the likeliest tokens at each position of one sample."""
        if tops is None:
            return None
        return [[each | {"token": self.token_text(each["token"])} for each in top] for top in tops]

    def _with_structure(self, answers: pa.Table, requests: Shard, results: pa.Table) -> pa.Table:
        """Parses each sample, which is the one step that cannot be done by columns."""
        changing = answers.select([name for name in STRUCTURE_COLUMNS if name in answers.column_names])
        pairs = zip(requests.requests(), cast(list[list[Sample]], outcomes_in(results)), strict=True)
        samples = ((sample, request.decoding) for request, answer in pairs for sample in answer)
        records = changing.to_pylist()
        for record, (sample, decoding) in zip(records, samples, strict=True):
            try:
                self._add_structure(record, sample, decoding)
            except BadRowError as error:
                record |= {"finish_reason": "error", "error": str(error), "error_kind": error.kind}
        changed = pa.Table.from_pylist(records, changing.schema)
        for field, column in zip(changed.schema, changed.columns, strict=True):
            answers = answers.set_column(answers.schema.get_field_index(field.name), field, column)
        return answers

    def _add_structure(self, record: Record, sample: Sample, decoding: Decoding) -> None:
        """The answer's calls, or else its parsed value. Raises `BadRowError` if they are not valid."""
        grammar, calls = decoding.grammar, None
        if sample.answer_start is None:
            if grammar:
                raise BadRowError(CUT_OFF_IN_REASONING, "invalid_output")
            return
        if decoding.tools:
            record["generated_text"], calls = self.calling.reader.read(sample, decoding)
            grammar = None if calls else decoding.tools.answer_grammar
        if grammar:
            parsed = constraint_for(grammar).parse(replace(sample, text=record["generated_text"]))
            record["parsed"] = parsed if grammar == self.decoding.grammar else None
        record["tool_calls"] = calls


def decoding_of(spec: DecodingSpec, job: Job, models: Models) -> Decoding:
    """Raises `JobError` for a constraint that cannot be enforced."""
    if grammar := grammar_of(spec):
        constraint_for(grammar)
        if models.kind != "decoder" or not hasattr(models.tokenizer, "backend_tokenizer") or not end_tokens(models):
            raise JobError("json_schema and regex need a decoder-only model with a tokenizer.json and an end token")
    if (highest := max(spec.logit_bias, default=0)) >= models.vocabulary_size:
        raise JobError(f"decoding.logit_bias: token ids run from 0 to {models.vocabulary_size - 1}, not to {highest}")
    keys = spec.model_dump(exclude={"json_schema", "regex", "tool_choice", "parallel_tool_calls"})
    keys["stop"], keys["logit_bias"] = tuple(spec.stop), tuple(spec.logit_bias.items())
    keys["leading_space"] = spec.leading_space is not False
    return Decoding(**keys, format=_output_format(spec.stop, job, models), grammar=grammar)


def end_tokens(models: Models) -> set[int]:
    """The tokenizer's counts too: fine-tunes often leave the base model's in the config."""
    return {*_ids(models.generation.eos_token_id), *_ids(models.tokenizer.eos_token_id)}


def _output_format(stops: list[str], job: Job, models: Models) -> OutputFormat:
    config, tokenizer = models.generation, models.tokenizer
    ends = end_tokens(models)
    # Special tokens are left out of the text, so as stop strings they would never be seen.
    stop_tokens = {
        number for number, token in tokenizer.added_tokens_decoder.items() if token.special and token.content in stops
    }
    return OutputFormat(
        end_tokens=frozenset(ends | stop_tokens),
        suppressed=_ids(config.suppress_tokens),
        suppressed_first=_ids(config.begin_suppress_tokens),
        banned_runs=tuple(tuple(run) for run in config.bad_words_ids or () if not (len(run) == 1 and run[0] in ends)),
        forced_start=opening(job.prompt, models).forced if models.kind == "text" else config.forced_bos_token_id,
        forced_end=_ids(config.forced_eos_token_id),
    )


def _ending_at_once(decoding: Decoding) -> Decoding:
    ends = tuple(sorted(decoding.format.end_tokens))
    ending = replace(decoding.format, forced_end=ends, suppressed=(), suppressed_first=())
    return replace(decoding, max_new_tokens=1, min_new_tokens=0, num_beams=1, format=ending)


def _ids(value: int | Sequence[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())
