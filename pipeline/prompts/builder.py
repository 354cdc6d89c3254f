"""Chooses how a job's rows become prompts, and builds them."""

import json
import logging
from array import array
from datetime import datetime
from typing import Any, Literal

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError, missing_column
from pipeline.prompts.chat import ChatTemplate, Message, clean_messages, map_text, plain_messages, with_system
from pipeline.prompts.encoder import PromptEncoder, Trusted
from pipeline.prompts.template import RowTemplate
from pipeline.spec.job import PromptSpec

log = logging.getLogger("shardgen")

DEFAULT_COLUMNS = ("prompt", "messages")
ColumnKind = Literal["text", "messages", "tokens"]


class PromptBuilder:
    def __init__(
        self,
        spec: PromptSpec,
        schema: pa.Schema,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary_size: int,
        now: datetime,
        most_characters: int,
    ) -> None:
        self._spec, self._vocabulary_size, self._most_characters = spec, vocabulary_size, most_characters
        self._answer_prefix = spec.answer_prefix or ""
        self._column = None if spec.template else _choose_column(spec, schema.names)
        self.kind = _column_kind(schema.field(self._column)) if self._column else "text"
        self.chat = ChatTemplate(spec, tokenizer, now) if _uses_chat(spec, self.kind, tokenizer) else None
        self._encoder = PromptEncoder(tokenizer, self.chat.sample if self.chat else None)

        def template(key: str, source: str | None) -> RowTemplate | None:
            if source is None:
                return None
            # Without a chat template, the job's own templates may write control tokens.
            return RowTemplate(key, source if self.chat else self._encoder.mark(source), schema.names)

        self._template = template("prompt.template", spec.template)
        self._system = template("prompt.system", spec.system)
        read = {name for each in (self._template, self._system) if each for name in each.columns}
        self.columns = sorted(read | {self._column} if self._column else read)
        if not self.columns:
            log.warning("prompt.template uses no column, so every row gets the same prompt")

    def build(self, rows: list[dict[str, Any]]) -> list["array[int] | BadRowError"]:
        """Each row's prompt, or why it has none. A row holds the values of `columns`."""
        built: list[str | array[int] | BadRowError] = []
        for row in rows:
            try:
                built.append(self._token_ids(row) if self.kind == "tokens" else self._text(row))
            except BadRowError as error:
                built.append(error)
        encoded = iter(self._encoder.encode([text for text in built if isinstance(text, str)]))
        return [next(encoded) if isinstance(item, str) else item for item in built]

    def _value(self, row: dict[str, Any]) -> Any:
        if self._template:
            value = self._template.render(row)
        elif (value := row[str(self._column)]) is None:
            raise BadRowError(f"'{self._column}' is null")
        if len(value) == 0:
            raise BadRowError(f"'{self._column}' is empty" if self._column else "prompt.template gave no text")
        return value

    def _token_ids(self, row: dict[str, Any]) -> "array[int]":
        tokens = self._value(row)
        for token in tokens:
            if token is None or not 0 <= token < self._vocabulary_size:
                raise BadRowError(
                    f"token ids run from 0 to {self._vocabulary_size - 1}, but one is {json.dumps(token)}"
                )
        return array("i", tokens)

    def _text(self, row: dict[str, Any]) -> str:
        """Marked, or `Trusted`."""
        encoder, value = self._encoder, self._value(row)
        system = self._system.render(row) if self._system else None
        if self.chat:
            messages = with_system(self._messages(value), system)
            if self.kind == "text" and not any(encoder.has_control_token(each["content"]) for each in messages):
                text: str = Trusted(self.chat.render(messages) + self._answer_prefix)
            else:
                text = self.chat.render(plain_messages(map_text(messages, encoder.hide)))
                text = encoder.reveal(encoder.mark(text)) + encoder.mark(self._answer_prefix)
        else:
            is_rendered = self._column and self._spec.chat is False
            text = (f"{system}\n\n" if system else "") + (encoder.mark(value) if is_rendered else value)
            text += encoder.mark(self._answer_prefix)
        if len(text) > self._most_characters:
            raise BadRowError(
                f"the prompt has over {self._most_characters:,} characters, far more than the model's context holds; "
                "shorten it, or set prompt.truncate",
                "too_long",
            )
        return text

    def _messages(self, value: Any) -> list[Message]:
        if self.kind == "text":
            return [{"role": "user", "content": value}]
        try:
            return clean_messages(json.loads(value) if isinstance(value, str) else value)
        except json.JSONDecodeError:
            raise BadRowError(
                f"'{self._column}' is not a JSON list of chat messages; for plain text, use prompt.template"
            ) from None


def _choose_column(spec: PromptSpec, columns: list[str]) -> str:
    if spec.column:
        if spec.column not in columns:
            raise missing_column("prompt.column", spec.column, columns)
        return spec.column
    found = [name for name in DEFAULT_COLUMNS if name in columns]
    if len(found) != 1:
        raise JobError(
            f"set prompt.template or prompt.column: the input has {'both a' if found else 'neither a'} 'prompt' "
            f"{'and' if found else 'nor'} a 'messages' column. Its columns are: {', '.join(map(repr, columns))}"
        )
    return found[0]


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _column_kind(column: pa.Field) -> ColumnKind:
    if is_text(kind := column.type):
        return "messages" if column.name == "messages" else "text"  # as JSON, from a CSV file
    item = getattr(kind, "value_type", None)
    if item is not None and pa.types.is_integer(item):
        return "tokens"
    if item is not None and pa.types.is_struct(item) and "role" in item.names:
        return "messages"
    raise JobError(
        f"the column '{column.name}' has type {kind}, but a prompt column holds text, token ids, or messages "
        "with 'role' and 'content'; use prompt.template to make text of it"
    )


def _uses_chat(spec: PromptSpec, kind: ColumnKind, tokenizer: PreTrainedTokenizerBase) -> bool:
    asks_for_chat = spec.chat is True or bool(spec.chat_template or spec.template_args)
    if kind == "tokens":
        if asks_for_chat or spec.system is not None or spec.answer_prefix:
            raise JobError("token ids are used as they are; remove prompt.system, answer_prefix and the chat keys")
        return False
    if spec.chat is False:
        if kind == "messages":
            raise JobError("chat messages need the chat template; remove prompt.chat: false")
        return False
    if spec.chat_template or tokenizer.chat_template:
        return True
    if asks_for_chat or kind == "messages":
        raise JobError("the model has no chat template; give prompt.chat_template a file, or use an instruct model")
    return False
