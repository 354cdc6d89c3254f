"""OpenAI batch files: each line brings its own decoding, and may be answered in OpenAI's layout."""

import json
import logging
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from jobs.structured.constraint import Notices, constraint_for
from jobs.tasks.generate import TOP_LOGPROBS, GenerateTask, decoding_of
from jobs.tasks.openai_output import TextBodies, output_lines
from jobs.tasks.reasoning import reasoning_format
from jobs.tools.calling import TOOL_CALLS, ToolChoice
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.output.names import OPENAI_OUTPUT
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.chat.reasoning import Place, ReasoningFormat
from pipeline.prompts.openai_batch import THINKING_SWITCHES, body_of, template_effort
from pipeline.prompts.openai_responses import Body
from pipeline.prompts.prompt import Prompt
from pipeline.sources.openai_batch import endpoint_of
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from workers.protocol.requests import Decoding, Request

log = logging.getLogger("shardgen")

# A body's fields, and the keys of `decoding` that they set. From top_k on, they are vLLM's.
SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    **{name: name for name in ("temperature", "top_p", "n", "seed", "stop", "logprobs", "top_logprobs", "logit_bias")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "parallel_tool_calls")},
    **{name: name for name in ("top_k", "min_p", "repetition_penalty")},
    "min_tokens": "min_new_tokens",
    "thinking_token_budget": "max_thinking_tokens",
}
READ_FOR_THE_PROMPT = {"messages", "prompt", "tools", "chat_template_kwargs"}
CANNOT_CHANGE_THE_ANSWER = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("priority", "request_id", "cache_salt"),
}
# Fields that are not supported, and the value with which they change nothing. For any other, that is an empty value.
NEUTRAL_VALUES = {
    "modalities": ["text"],
    "verbosity": "medium",
    "best_of": 1,
    "function_call": "none",
    **dict.fromkeys(("add_generation_prompt", "spaces_between_special_tokens", "include_reasoning"), True),
    **dict.fromkeys(("add_special_tokens", "enable_thinking", "thinking", "do_sample", "web_search_options")),
}
MAX_SAMPLES = 128  # OpenAI's own limit


def settings_in(body: Body) -> Body:
    """The fields that bear on decoding, which many lines have in common."""
    skipped = READ_FOR_THE_PROMPT | CANNOT_CHANGE_THE_ANSWER
    settings = {name: value for name, value in body.items() if name not in skipped and value is not None}
    arguments = body.get("chat_template_kwargs")
    if isinstance(arguments, dict) and (
        switches := [arguments[name] for name in THINKING_SWITCHES if name in arguments]
    ):
        settings["reasoning_effort"] = "medium" if switches[0] else "none"
    return settings


def decoding_keys(settings: Body) -> dict[str, Any]:
    """Raises `BadRowError` for a field that would otherwise be ignored."""
    keys: dict[str, Any] = {}
    for name, value in settings.items():
        if name in SETTINGS:
            keys[SETTINGS[name]] = value
        elif name == "response_format":
            keys |= {"json_schema": _schema(value), "regex": None}
        elif name == "skip_special_tokens" and isinstance(value, bool):
            keys["keep_special_tokens"] = not value
        elif name not in ("tool_choice", "reasoning_effort") and not _is_neutral(name, value):
            raise BadRowError(f"body.{name} is not supported; remove it")
    if type(keys.get("logprobs")) is int:  # in /v1/completions, the number of alternatives
        keys = {"top_logprobs": keys["logprobs"], **keys, "logprobs": True}
    elif keys.get("top_logprobs"):
        keys.setdefault("logprobs", True)
    if keys.get("top_k") in (-1, 0):  # vLLM's ways to say none
        keys["top_k"] = None
    if keys.get("top_p") == 0:  # only the likeliest token is left
        keys |= {"top_p": 1, "top_k": 1}
    return keys


def tool_choice(value: Any, is_parallel: bool) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            return ToolChoice("required", (name,), is_parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = tuple(name for tool in allowed for name in tool_choice(tool, is_parallel).names)
            if names:
                return ToolChoice(mode, names, is_parallel)
    raise BadRowError(
        'body.tool_choice should be auto, none, required or {"type": "function", "function": {"name": ...}}'
    )


def _is_neutral(name: str, value: Any) -> bool:
    return bool(value == NEUTRAL_VALUES[name]) if name in NEUTRAL_VALUES else not value


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise BadRowError("body.response_format should be of type text, json_object, or json_schema with a schema")


def _is_constrained(decoding: Decoding, choice: ToolChoice) -> bool:
    return decoding.grammar is not None or choice.mode == "required"


def _shows_reasoning(form: ReasoningFormat) -> bool:
    """Whether the template shows that the model reasons, apart from any switch."""
    return form.is_opened_by_model or form.template_place is not Place.BEFORE_REASONING


class OpenAiBatchTask(GenerateTask):
    reads_each_row = True

    def __init__(self, job: Job, models: Models, chat: ChatFormat) -> None:
        super().__init__(job, models, chat)
        self._job, self._models, self._has_named_model = job, models, False
        self._settings_for = lru_cache(1024)(self._parse_settings)
        self._notices, self._chat = Notices(), chat
        # Any line may need these, also one that is added later.
        columns = {"logprobs": pa.list_(pa.float32())}
        if job.prompt.tools_column is not False:  # as it is in the earliest folders of format 1
            columns |= {"top_logprobs": TOP_LOGPROBS, "tool_calls": TOOL_CALLS}
        self._reasoning_format = reasoning_format(models, chat)
        if self._reasoning_format:
            columns[self.reasoning.column] = pa.string()
        for name, kind in columns.items():
            if name not in self.answer_schema.names:
                self.answer_schema = self.answer_schema.append(pa.field(name, kind))

    def shape(self, values: Values) -> tuple[int, bool]:
        try:
            decoding = self._line_settings(body_of(values))[0] if values else self.decoding
        except BadRowError:
            return 1, False
        return decoding.n, decoding.temperature > 0

    def is_asked_anew(self, values: Values) -> bool:
        """Part of the output format. Such lines were once error rows, or did not get the effort that they ask for."""
        body = json.loads(values["body"])
        if values["url"] not in ("/v1/chat/completions", "/v1/completions") or body.get("top_p") == 0:
            return True
        effort = body.get("reasoning_effort")
        if isinstance(effort, str) and self._chat.has_template and template_effort(self._chat, effort) != effort:
            return True
        form = self._reasoning_format
        needs_switch = form is not None and form.has_switch and not _shows_reasoning(form)
        if not needs_switch or settings_in(body).get("reasoning_effort") in (None, "none"):
            return False
        try:
            return _is_constrained(*self._line_settings(body_of(values)))
        except BadRowError:
            return False

    def depends_on_own_reasoning(self, values: Values) -> bool:
        if not values or not self.reasoning.is_left_to_model:
            return self.reasoning.is_left_to_model
        try:
            decoding, choice = self._line_settings(body_of(values))
        except BadRowError:
            return False
        is_constrained = _is_constrained(decoding, choice)
        return is_constrained or decoding.max_thinking_tokens is not None or self.reasoning.is_skipped

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        body = body_of(values)
        if not self._has_named_model and body.get("model") not in (None, self._job.model.name):
            log.warning("the lines ask for the model %r; the job's model answers them", body["model"])
            self._has_named_model = True
        decoding, choice = self._line_settings(body)
        if decoding.n > 1 and endpoint_of(values["url"]) == "/v1/responses":
            raise BadRowError("/v1/responses has one answer for a line; remove n, or use /v1/chat/completions")
        decoding = self.calling.decoding(decoding, prompt.tools, choice)
        return self.request_with(decoding, row, prompt, identity, first_sample)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        if self._job.output.openai_jsonl:
            bodies = TextBodies(self._job.model.name, self._models.tokenizer, self.token_text)
            prefix, names = self._job.output.prefix, self.answer_schema.names
            finished.files[OPENAI_OUTPUT] = output_lines(finished, prefix, names, bodies.of)
        return {}

    def _line_settings(self, body: Body) -> tuple[Decoding, ToolChoice]:
        if body.get("tools"):
            self._require_column("tool_calls", "tools")
        return self._settings_for(json.dumps(settings_in(body)))

    def _parse_settings(self, text: str) -> tuple[Decoding, ToolChoice]:
        settings = json.loads(text)
        keys = decoding_keys(settings)
        if settings.get("logprobs") == 1 and "top_logprobs" not in (*self.answer_schema.names, *settings):
            keys.pop("top_logprobs", None)  # the earliest folders of format 1 took it for true
        try:
            spec = self._job.decoding_with(keys)
            decoding = decoding_of(spec, self._job, self._models)
        except JobError as error:
            raise BadRowError(f"the body's settings are wrong: {error}") from None
        if spec.n > max(MAX_SAMPLES, self.decoding.n):
            raise BadRowError(f"body.n is {spec.n}, and may be at most {MAX_SAMPLES}")
        if spec.top_logprobs:
            self._require_column("top_logprobs", "top_logprobs")
        if decoding.grammar and decoding.grammar != self.decoding.grammar:
            self._notices.show(constraint_for(decoding.grammar, "body.response_format").notices)
        given = settings.get("tool_choice")
        choice = ToolChoice.of(spec) if given is None else tool_choice(given, spec.parallel_tool_calls)
        if "thinking_token_budget" not in settings:
            decoding = self._with_effort(decoding, settings.get("reasoning_effort"))
        return decoding, choice

    def _with_effort(self, decoding: Decoding, effort: str | None) -> Decoding:
        """A line that asks for reasoning gets it before a schema or a required call too, if the model can reason."""
        form = self._reasoning_format
        if form is None or effort is None:
            return decoding
        if effort == "none":
            return replace(decoding, max_thinking_tokens=0)
        can_reason = form.has_switch or _shows_reasoning(form)
        if can_reason and not decoding.max_thinking_tokens and decoding.num_beams == 1:
            return replace(decoding, max_thinking_tokens=decoding.max_new_tokens)
        return decoding

    def _require_column(self, column: str, field: str) -> None:
        if column not in self.answer_schema.names:
            raise BadRowError(
                f"body.{field} needs the column '{column}', which an output lacks if it was begun in format 1 "
                "without it, or with prompt.tools_column: false; name another output.path"
            )
