"""Prompts for the lines of an OpenAI batch file: chat messages, or a text to continue."""

import json
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.models import Models
from pipeline.prompts.prompt import BuiltPrompt, PromptNeeds
from pipeline.prompts.side_files import SideFiles
from pipeline.prompts.text import TextPrompts
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.messages import RowError

ENDPOINTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}


class OpenAiPrompts:
    media_columns = ()

    def __init__(self, spec: PromptSpec, models: Models, now: datetime, files: SideFiles) -> None:
        refuse_keys(
            "prompt",
            spec,
            "an OpenAI batch file, whose lines are the prompts",
            "template",
            "column",
            "truncate",
            "few_shot",
        )
        self._spec, self._models, self._now, self._files = spec, models, now, files
        self.columns = ["body", "url"]
        self.examples: list[tuple[Any, str]] = []
        has_chat = spec.chat is not False and bool(spec.chat_template or models.tokenizer.chat_template)
        self.chat_template = self._chat.chat_template if has_chat else None

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        questions = list(map(_question, rows))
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
        spec = self._spec.model_copy(update={**way, "chat": False, "chat_template": None, "template_args": {}})
        return self._prompts_from("prompt", spec)

    def _prompts_from(self, column: str, spec: PromptSpec) -> TextPrompts:
        return TextPrompts(spec, pa.schema({column: pa.string()}), self._models, self._now, PromptNeeds(), self._files)


def _question(row: dict[str, Any]) -> dict[str, Any] | RowError:
    if (field := ENDPOINTS.get(row["url"])) is None:
        return RowError("input", f"the url {row['url']!r} is not supported; use {' or '.join(ENDPOINTS)}")
    value = json.loads(row["body"]).get(field)
    if not isinstance(value, list if field == "messages" else str):
        return RowError(
            "input", f"body.{field} should be {'a list of messages' if field == 'messages' else 'one text'}"
        )
    return {field: value}
