"""Prompts for the lines of an OpenAI batch file: chat messages, or a text to continue."""

import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.prompts.chat.dialect import probe_with
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.openai_responses import Body, as_chat_body
from pipeline.prompts.prompt import ROW_FILES, ROW_TEMPLATE_ARGS, ROW_TOOLS, BuiltPrompt, PromptNeeds
from pipeline.prompts.text import TextPrompts
from pipeline.sources.openai_batch import EMBEDDINGS, endpoint_of
from pipeline.sources.source import Values
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import RowError

log = logging.getLogger("shardgen")

ENDPOINTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt", "/v1/responses": "messages"}
THINKING_SWITCHES = ("enable_thinking", "thinking")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def body_of(row: dict[str, Any]) -> Body:
    """As a request for a completion or a chat completion. Raises `BadRowError`."""
    body: Body = json.loads(row["body"])
    return as_chat_body(body) if endpoint_of(row["url"]) == "/v1/responses" else body


@lru_cache(64)
def template_effort(chat: ChatFormat, effort: str) -> str:
    """The level that the template gets for a line's. If it refuses `none`, that is its lowest."""
    if effort == "none":
        arguments = dict.fromkeys(THINKING_SWITCHES, False) | {"reasoning_effort": effort}
        try:
            chat.template.render(probe_with("user", "Hello"), template_args=arguments)
        except BadRowError:
            effort = "minimal"
    return nearest_effort(chat.template.source, effort)


def nearest_effort(template: str, effort: str) -> str:
    """Of the levels that a chat template's source names. Of two that are as near, the higher."""
    tags = " ".join(tag for tag in re.findall(r"\{[{%].*?[}%]\}", template, re.DOTALL) if "effort" in tag)
    known = [level for level in EFFORTS[1:] if re.search(rf"""["']{level}["']""", tags)]
    is_tested = re.search(r"""effort\s*(?:[=!]=|(?:not\s+)?in\b)\s*[(\["']""", tags)  # else it takes any word
    if effort not in EFFORTS[1:] or not known or not is_tested:
        return effort
    return min(reversed(known), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


class OpenAiPrompts:
    def __init__(self, spec: PromptSpec, models: Models, chat: ChatFormat) -> None:
        refuse_keys(
            "prompt",
            spec,
            "an OpenAI batch file, whose lines are the prompts",
            "template",
            "column",
            "truncate",
            "few_shot",
            "image_column",
        )
        if spec.tools_column:
            raise JobError("prompt.tools_column does not apply to an OpenAI batch file, whose lines have their tools")
        self._spec, self._models, self._format = spec, models, chat
        self.columns = ["body", "url"]
        self._replaced_efforts: set[str] = set()
        self.examples: list[tuple[Any, str]] = []
        self.chat_template = self._chat.chat_template if chat.has_template else None
        self.names_files = chat.has_template and self._chat.names_files

    def media_references(self, row: dict[str, Any]) -> list[str | bytes]:
        question = self._question(row)
        return self._chat.media_references(question) if isinstance(question, dict) and "messages" in question else []

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        questions = list(map(self._question, rows))
        chats = [question for question in questions if isinstance(question, dict) and "messages" in question]
        texts = [question for question in questions if isinstance(question, dict) and "prompt" in question]
        built_chats = self._chat.build(chats) if chats else iter(())
        built_texts = self._plain.build(texts) if texts else iter(())
        for question in questions:
            if isinstance(question, RowError):
                yield question, 0
            else:
                yield next(built_chats if "messages" in question else built_texts)

    @cached_property
    def _chat(self) -> TextPrompts:
        return self._prompts_from("messages", self._spec)

    @cached_property
    def _plain(self) -> TextPrompts:
        # As everywhere, only `chat: false` lets a row's text hold control tokens.
        way = {"column": "prompt"} if self._spec.chat is False else {"template": "{{ prompt }}"}
        chat_keys: dict[str, Any] = {"chat": False, "chat_template": None, "template_args": {}, "tools": None}
        spec = self._spec.model_copy(update=way | chat_keys)
        return self._prompts_from("prompt", spec)

    def _prompts_from(self, column: str, spec: PromptSpec) -> TextPrompts:
        return TextPrompts(spec, pa.schema({column: pa.string()}), self._models, self._format, PromptNeeds())

    def _question(self, row: Values) -> Values | RowError:
        """The line as a row with the column `messages` or `prompt`."""
        try:
            return self._checked_question(row)
        except BadRowError as error:
            return error.row_error()

    def _checked_question(self, row: Values) -> Values:
        if endpoint_of(row["url"]) == EMBEDDINGS:
            raise BadRowError(f"{EMBEDDINGS} needs a job of its own, with task embed")
        if (field := ENDPOINTS.get(endpoint_of(row["url"]))) is None:
            raise BadRowError(f"the url {row['url']!r} is not supported; use {' or '.join(ENDPOINTS)}")
        body = body_of(row)
        value = body.get(field)
        if not isinstance(value, list if field == "messages" else str):
            raise BadRowError(f"body.{field} should be {'a list of messages' if field == 'messages' else 'one text'}")
        if field == "prompt":
            if unused := [name for name in ("tools", "chat_template_kwargs", "reasoning_effort") if body.get(name)]:
                raise BadRowError(f"body.{unused[0]} needs /v1/chat/completions")
            return {field: value}
        arguments = self._template_args(body)
        return {field: value, ROW_TOOLS: body.get("tools"), ROW_TEMPLATE_ARGS: arguments, ROW_FILES: row.get(ROW_FILES)}

    def _template_args(self, body: Body) -> dict[str, Any]:
        given, effort = body.get("chat_template_kwargs") or {}, body.get("reasoning_effort")
        if not isinstance(given, dict):
            raise BadRowError("body.chat_template_kwargs should be an object")
        if effort is None or not (chat := self._chat.chat):
            return given
        if not isinstance(effort, str):
            raise BadRowError("body.reasoning_effort should be a text, such as low")
        # A template that reads none of these has one way to answer, which the effort cannot change.
        implied: dict[str, Any] = {name: effort != "none" for name in THINKING_SWITCHES if chat.reads(name)}
        if (level := template_effort(self._format, effort)) != effort and effort not in self._replaced_efforts:
            self._replaced_efforts.add(effort)
            log.warning("the chat template has no reasoning effort '%s', so such lines get '%s'", effort, level)
        return implied | {"reasoning_effort": level} | given
