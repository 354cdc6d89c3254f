"""What one row, or one worked example, brings to a prompt: its text or messages, its images and the ask."""

import json
from array import array
from dataclasses import dataclass
from typing import Any

from pipeline.errors import BadRowError
from pipeline.prompts.columns import ColumnKind
from pipeline.prompts.encoder import PromptEncoder
from pipeline.prompts.images import ImageReader, Picture, images_in
from pipeline.prompts.media import references_in
from pipeline.prompts.messages import Message, clean_messages, image_parts, with_ask, with_column_images
from pipeline.prompts.template import RowTemplate
from pipeline.spec.prompt import PromptSpec

Row = dict[str, Any]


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

    def media_references(self, row: Row) -> list[str]:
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

    def turns(self, row: Row) -> tuple[list[Message], list[Picture]]:
        turns = self._messages(self._value(row))
        if self.kind == "text" and not self.spec.image_column:
            pictures = []
        else:
            turns = with_column_images(turns, self._column_images(row))
            pictures = self._pictures([part["image"] for part in image_parts(turns)], row)
        return with_ask(turns, self.ask.render(row)) if self.ask else turns, pictures

    def text(self, row: Row) -> tuple[str, list[Picture]]:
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

    def token_ids(self, row: Row, vocabulary_size: int) -> "array[int]":
        tokens = self._value(row)
        for token in tokens:
            if token is None or not 0 <= token < vocabulary_size:
                raise BadRowError(f"token ids run from 0 to {vocabulary_size - 1}, but one is {json.dumps(token)}")
        return array("i", tokens)

    def _column_images(self, row: Row) -> list[Any]:
        return images_in(row.get(self.spec.image_column)) if self.spec.image_column else []

    def _pictures(self, images: list[Any], row: Row) -> list[Picture]:
        if not images:
            return []
        if not self.images:
            raise BadRowError("the model takes no images")
        return [self.images.read(image, row) for image in images]

    def _value(self, row: Row) -> Any:
        if self.template:
            value = self.template.render(row)
        elif not self.column:
            value = ""
        elif (value := row[self.column]) is None:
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
