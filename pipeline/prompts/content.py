"""What one row, or one worked example, brings to a prompt: its text or messages, images, tools and the ask."""

import json
import re
from array import array
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.errors import BadRowError, JobError, missing_column
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.chat.messages import (
    Message,
    Part,
    clean_messages,
    image_parts,
    with_ask,
    with_column_images,
)
from pipeline.prompts.columns import ColumnKind, is_text
from pipeline.prompts.media.files import references_in
from pipeline.prompts.media.images import ImageReader, Picture, images_in
from pipeline.prompts.prompt import ROW_TOOLS, Tool, is_null
from pipeline.prompts.template import RowTemplate
from pipeline.prompts.tokens import PromptEncoder
from pipeline.sources.source import Values
from pipeline.sources.values import is_json, without_nulls
from pipeline.spec.prompt import PromptSpec

TOOLS_COLUMN = "tools"


@dataclass(frozen=True)
class RowContent:
    spec: PromptSpec
    column: str | None
    kind: ColumnKind
    template: RowTemplate | None
    ask: RowTemplate | None
    is_chat: bool
    encoder: PromptEncoder
    images: ImageReader | None

    def media_references(self, row: Values) -> list[str | bytes]:
        """None for a model that takes no images, so that nothing is read for it."""
        if not self.images or not self.images.takes_images:
            return []
        images = self._column_images(row)
        if self.is_chat and self.kind != "text":
            try:
                images += [part["image"] for part in image_parts(self._messages(self._value(row)))]
            except BadRowError:
                return []
        return references_in(images)

    def turns(self, row: Values) -> tuple[list[Message], list[Picture]]:
        turns = self._messages(self._value(row))
        pictures: list[Picture] = []
        if self.kind != "text" or self.spec.image_column:
            turns = with_column_images(turns, self._column_images(row))
            for turn in turns:
                if isinstance(turn["content"], list):
                    turn["content"] = [page for part in turn["content"] for page in self._pages(part, row, pictures)]
        return with_ask(turns, self.ask.render(row)) if self.ask else turns, pictures

    def text(self, row: Values) -> tuple[str, list[Picture]]:
        """Marked, for a prompt without a chat template."""
        text = self._value(row)
        if self.column and self.spec.chat is False:  # already rendered
            text = self.encoder.mark(text)
        if self.ask:
            text = f"{text}\n\n{self.ask.render(row)}" if text else self.ask.render(row)
        if pictures := self._pictures(self._column_images(row), row):
            assert self.images
            if self.encoder.mark(self.images.placeholder) not in text:
                text = self.encoder.mark(self.images.plain_placeholder) * len(pictures) + text
        return text, pictures

    def token_ids(self, row: Values, vocabulary_size: int) -> "array[int]":
        tokens = self._value(row)
        for token in tokens:
            if token is None or not 0 <= token < vocabulary_size:
                raise BadRowError(f"token ids run from 0 to {vocabulary_size - 1}, but one is {json.dumps(token)}")
        return array("i", tokens)

    def _column_images(self, row: Values) -> list[Any]:
        return images_in(row.get(self.spec.image_column)) if self.spec.image_column else []

    def _pages(self, part: Part, row: Values, pictures: list[Picture]) -> list[Part]:
        """An image's part, once for each of its pages, which are added to `pictures`."""
        if part["type"] != "image":
            return [part]
        pictures += (pages := self._pictures([part["image"]], row))
        return [part.copy() for _ in pages]

    def _pictures(self, images: list[Any], row: Values) -> list[Picture]:
        if not images:
            return []
        if not self.images:
            raise BadRowError("the model takes no images")
        return [page for image in images for page in self.images.read(image, row)]

    def _value(self, row: Values) -> Any:
        if self.template:
            value = self.template.render(row)
        elif not self.column:
            value = ""
        elif is_null(value := row[self.column]):
            raise BadRowError(f"'{self.column}' is null")
        elif self.kind != "tokens" and not isinstance(value, str | list if self.is_chat else str):
            raise BadRowError(f"'{self.column}' is not text; use prompt.template to make text of it")
        if len(value) == 0 and (self.kind == "messages" or not self._column_images(row)):
            if self.template:
                raise BadRowError("prompt.template gave no text")
            raise BadRowError(f"'{self.column or self.spec.image_column}' is empty")
        return value

    def _messages(self, value: Any) -> list[Message]:
        if self.kind != "messages" and isinstance(value, str):
            return [{"role": "user", "content": value}]
        try:
            return clean_messages(json.loads(value) if isinstance(value, str) else value)
        except (ValueError, RecursionError):
            raise BadRowError(
                f"'{self.column}' is not a JSON list of chat messages; for plain text, use prompt.template"
            ) from None


class RowTools:
    def __init__(self, spec: PromptSpec, schema: pa.Schema, chat: ChatFormat) -> None:
        assert not isinstance(spec.tools, str), "the file has been inlined"
        try:
            self.of_job = clean_tools(spec.tools)
        except BadRowError as error:
            raise JobError(f"prompt.tools: {error}") from None
        self.column = spec.tools_column or None
        if self.column and self.column not in schema.names:
            raise missing_column("prompt.tools_column", self.column, schema.names)
        self._is_guessed = spec.tools_column is None and _may_hold_tools(schema) and not _shows_tools_itself(spec)
        self.is_left_out = False  # whether the input's tools go unused
        if self.is_given or self._is_guessed:
            if chat.takes_tools:
                self.column = TOOLS_COLUMN if self._is_guessed else self.column
            elif self.is_given:
                raise JobError(
                    f"prompt.{'tools' if self.of_job else 'tools_column'} needs a chat template that shows tools; "
                    "use a model that was trained to call them, or give prompt.chat_template"
                )
            else:
                self.is_left_out = True

    @property
    def is_given(self) -> bool:
        return bool(self.of_job or self.column)

    def of(self, row: Values) -> list[Tool]:
        """Raises `BadRowError`."""
        if (given := row.get(ROW_TOOLS)) is not None:
            return clean_tools(given)
        value = row[self.column] if self.column else None
        if is_null(value) or value == "" or (self._is_guessed and _is_prose(value)):
            return self.of_job
        try:
            return clean_tools(without_nulls(value))
        except BadRowError as error:
            advice = "; to leave the column out, set prompt.tools_column to false" if self._is_guessed else ""
            raise BadRowError(f"'{self.column}': {error}{advice}") from None


def clean_tools(value: Any) -> list[Tool]:
    """From a list of definitions, where the list or each of them may be JSON text."""
    tools = _parsed(value)
    if tools is None:
        return []
    if not isinstance(tools, list):
        raise BadRowError("expected a list of tools")
    tools = list(map(_parsed, tools))
    for number, tool in enumerate(tools, 1):
        function = function_of(tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(f"tool {number} is not a function with a 'name'")
        if isinstance(function.get("parameters"), str):  # the usual way to keep a schema whole in parquet
            function = function | {"parameters": _parsed(function["parameters"])}
            tools[number - 1] = tool | {"function": function} if "function" in tool else function
    return tools


def defines_tools(value: Any) -> bool:
    try:
        return bool(clean_tools(without_nulls(value)))
    except BadRowError:
        return False


def function_of(tool: Tool) -> Any:
    """Its name, description and parameters, which OpenAI's layout wraps."""
    return tool.get("function", tool)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError("the tools are not valid JSON") from None


def _may_hold_tools(schema: pa.Schema) -> bool:
    if TOOLS_COLUMN not in schema.names:
        return False
    kind = schema.field(TOOLS_COLUMN).type
    kind = getattr(kind, "value_type", kind)
    return is_text(kind) or is_json(kind) or pa.types.is_struct(kind)


def _shows_tools_itself(spec: PromptSpec) -> bool:
    is_printed = re.search(rf"\{{[{{%][^}}]*\b{TOOLS_COLUMN}\b", f"{spec.template} {spec.system}")
    return bool(is_printed) or spec.column == TOOLS_COLUMN or TOOLS_COLUMN in spec.template_args


def _is_prose(value: Any) -> bool:
    """A column named `tools` may also hold "hammer, saw"."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_prose, value))
    return isinstance(value, str) and "{" not in value and value.strip() != "[]"
