"""Chat messages, and the chat template that turns them into text."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import (
    _alias_reasoning_fields,
    _compile_jinja_template,
    _plain_template_data,
)

from pipeline.errors import BadRowError, JobError, first_line
from pipeline.prompts.sandbox import Sandbox
from pipeline.prompts.side_files import SideFiles
from pipeline.prompts.template import checked_renderer, renderer
from pipeline.spec.prompt import PromptSpec

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, spec: PromptSpec, tokenizer: PreTrainedTokenizerBase, now: datetime, files: SideFiles) -> None:
        self.source: str = files.chat_template if spec.chat_template else tokenizer.get_chat_template()
        for name in spec.template_args:
            if not re.search(rf"\b{re.escape(name)}\b", self.source):
                raise JobError(f"prompt.template_args.{name} is not used by the chat template; remove it")
        arguments = {
            **tokenizer.special_tokens_map,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "strftime_now": now.strftime,
            **spec.template_args,
        }
        try:
            if spec.chat_template:
                sandbox = Sandbox.like(_compile_jinja_template("").environment)
                self._render = checked_renderer("prompt.chat_template", sandbox, self.source, arguments)
            else:
                self._render = renderer(_compile_jinja_template(self.source), arguments)
            self.sample = self.render(with_system([{"role": "user", "content": "Hello"}], spec.system))
        except (BadRowError, jinja2.TemplateError) as error:
            raise JobError(f"{error}; check prompt.system, prompt.chat_template and prompt.template_args") from None

    def render(self, messages: list[Message]) -> str:
        """As `apply_chat_template` does, which cannot be given a date and takes several times as long."""
        try:
            text = self._render({"messages": messages})
        except JobError:
            raise
        except Exception as error:  # a template can raise anything
            raise BadRowError(f"the chat template failed: {first_line(error)}") from None
        return text


def plain_messages(messages: list[Message]) -> list[Message]:
    """What transformers shows a template of them: JSON types only, and reasoning under all its names."""
    return list(_alias_reasoning_fields(_plain_template_data(messages)))


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Most templates allow one system message, so a row's own is joined to the job's."""
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


def clean_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise BadRowError("expected a list of one or more chat messages")
    return [_clean_message(message, number) for number, message in enumerate(messages, 1)]


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string in nested lists and dicts, and drops the null keys that Arrow pads with."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_text(item, change) for key, item in value.items() if item is not None}
    return value


def _clean_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRowError(f"message {number} has no 'role'")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of(part, number) for part in content)
    if not isinstance(content, str):
        raise BadRowError(f"the 'content' of message {number} is {'null' if content is None else 'not text'}")
    return {**message, "content": content}


def _text_of(part: Any, number: int) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind != "text" or not isinstance(part.get("text"), str):
        raise BadRowError(f"message {number} has {kind or 'untyped'} content; only text is supported")
    return str(part["text"])
