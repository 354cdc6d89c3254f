"""Chooses how a job's rows become prompts, and builds them."""

import json
import logging
from array import array
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError
from pipeline.prompts.chat import ChatTemplate
from pipeline.prompts.columns import choose_column, column_kind, uses_chat
from pipeline.prompts.encoder import PromptEncoder, Trusted
from pipeline.prompts.few_shot import as_recorded, naming_example
from pipeline.prompts.guard import GuardedChat
from pipeline.prompts.images import ImageReader, Picture, images_in
from pipeline.prompts.media import references_in
from pipeline.prompts.messages import (
    INSTRUCTING_ROLES,
    Message,
    clean_messages,
    image_parts,
    with_ask,
    with_images,
    with_system,
)
from pipeline.prompts.options import OptionEncoder
from pipeline.prompts.prompt import ROW_TEMPLATE_ARGS, PromptNeeds, Tool
from pipeline.prompts.side_files import SideFiles
from pipeline.prompts.template import RowTemplate
from pipeline.prompts.tools import DEFAULT_COLUMN, RowTools
from pipeline.spec.prompt import PromptSpec
from workers.messages import Options

log = logging.getLogger("shardgen")

ASK_KEY = "the question's ask"
TAIL_CHARACTERS = 200  # that `PromptNeeds.answer_opening` sees

Row = dict[str, Any]


class Draft(NamedTuple):
    """A prompt before it is tokenised."""

    content: "str | array[int]"  # text that is marked or `Trusted`, or the row's own token ids
    pictures: Sequence[Picture] = ()
    tools: Sequence[Tool] = ()


class PromptBuilder:
    def __init__(
        self,
        spec: PromptSpec,
        schema: pa.Schema,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary_size: int,
        now: datetime,
        max_characters: float,
        needs: PromptNeeds,
        files: SideFiles,
        images: ImageReader | None = None,
    ) -> None:
        self._spec, self._vocabulary_size, self._max_characters = spec, vocabulary_size, max_characters
        self._answer_prefix, self._needs, self._images = spec.answer_prefix or "", needs, images
        self._column = choose_column(spec, schema.names, has_ask=needs.ask is not None)
        self.kind = column_kind(schema.field(self._column)) if self._column else "text"
        self._check_needs()
        has_chat = not needs.is_whole_text and uses_chat(spec, self.kind, tokenizer)
        self.chat = ChatTemplate(spec, tokenizer, now, files, needs.template_args) if has_chat else None
        written = self.chat.markup if self.chat else None
        self.encoder = PromptEncoder(tokenizer, written, images.token_id if images else None)
        self._guarded = GuardedChat(self.chat, self.encoder) if self.chat else None
        self._options = OptionEncoder(self.encoder)
        self.tools = RowTools(spec, schema, tokenizer, files)

        def template(key: str, source: str | None) -> RowTemplate | None:
            if source is None:
                return None
            # Without a chat template, the job's own templates may write control tokens.
            return RowTemplate(key, source if self.chat else self.encoder.mark(source), schema.names, needs.constants)

        self._template = template("prompt.template", spec.template)
        self._ask = template(ASK_KEY, needs.ask)
        self._system = template("prompt.system", spec.system)
        text_columns = [self._column] if self._column else _columns_of(self._template)
        other_columns = [*_columns_of(self._system), *filter(None, [spec.image_column, self.tools.column])]
        self.row_columns = sorted({*text_columns, *other_columns})  # without those that only the ask reads
        self.columns = sorted({*self.row_columns, *_columns_of(self._ask)})
        if not self.columns:
            log.warning("prompt.template uses no column, so every row gets the same prompt")
        if self.tools.is_left_out and DEFAULT_COLUMN not in self.columns:
            log.warning("the column '%s' is not in the prompts, since no chat template shows tools", DEFAULT_COLUMN)
        self._turns: list[Message] = []
        self._opening = ""
        self._example_pictures: list[Picture] = []
        self.examples: list[tuple[Any, str]] = []  # as the model reads them, for the fingerprint
        asked = [*text_columns, *_columns_of(self._ask)]
        for example in files.examples(asked, needs.known_answer, self.media_references):
            with naming_example(example.place):
                self._add_example(example.row, example.answer)
        self._is_job_plain = not self.encoder.has_control_token(str([self._turns, spec.tools]))

    def media_references(self, row: Row) -> list[str]:
        """None for a model that takes no images, so that nothing is read for it."""
        if not self._images or not self._images.takes_images:
            return []
        images = self._column_images(row)
        if self.chat and self.kind != "text":
            try:
                images += [part["image"] for part in image_parts(self._messages(self._value(row)))]
            except BadRowError:
                return []
        return references_in(images)

    def build(self, rows: list[Row]) -> list["array[int] | BadRowError"]:
        """Each row's prompt, or why it has none. A row holds the values of `columns`."""
        return self.encode(list(map(self.draft, rows)))

    def draft(self, row: Row) -> Draft | BadRowError:
        try:
            return Draft(self._token_ids(row)) if self.kind == "tokens" else self._draft(row)
        except BadRowError as error:
            return error

    def encode(self, drafts: list[Draft | BadRowError]) -> list["array[int] | BadRowError"]:
        contents = [draft.content if isinstance(draft, Draft) else draft for draft in drafts]
        encoded = iter(self.encoder.encode([text for text in contents if isinstance(text, str)]))
        return [next(encoded) if isinstance(item, str) else item for item in contents]

    def continued(self, draft: Draft, tokens: Sequence[int], texts: tuple[str, ...]) -> tuple[Sequence[int], Options]:
        """Given texts to follow a prompt: its tokens that stand, and those of each text."""
        if not isinstance(prompt := draft.content, str):
            return tokens, self._options.alone(tuple(self._gap_after("") + text for text in texts))
        marked = self.encoder.mark(prompt) if isinstance(prompt, Trusted) else prompt
        return self._options.encode(marked, tokens, tuple(self._gap_after(prompt) + text for text in texts))

    def _check_needs(self) -> None:
        if self._needs.is_whole_text and self.kind == "messages":
            raise JobError(
                "perplexity is of plain text, not of chat messages; use prompt.template to make text of them"
            )
        if self._needs.is_whole_text and (self._spec.image_column or self._spec.tools or self._spec.tools_column):
            raise JobError("perplexity is of plain text; remove prompt.image_column, tools and tools_column")
        if self.kind == "tokens" and self._needs.ask is not None:
            raise JobError("token ids are used as they are, so no question can follow them; give the rows as text")

    def _gap_after(self, prompt: str) -> str:
        if self.chat and not self._answer_prefix:
            return ""
        delimiter = self._needs.delimiter
        return delimiter if delimiter is not None else "" if prompt[-1:].isspace() else " "

    def _add_example(self, row: Row, answer: str) -> None:
        if self.chat:
            turns, pictures = self._row_turns(row)
            whole = self._answer_prefix + self._gap_after(self._answer_prefix) + answer
            self._turns += [*turns, {"role": "assistant", "content": whole}]
            self.chat.check_shows_all(self.chat.values([*self._turns, {"role": "user", "content": "Hello"}]))
            question: Any = as_recorded(turns)
        else:
            text, pictures = self._row_text(row)
            question = self.encoder.unmark(text)
            text += self.encoder.mark(self._answer_prefix)
            self._opening += f"{text}{self._gap_after(text)}{answer}\n\n"
        self._example_pictures += pictures
        self.examples.append(([question, *(picture.key for picture in pictures)] if pictures else question, answer))

    def _draft(self, row: Row) -> Draft:
        system = self._system.render(row) if self._system else None
        if self.chat:
            text, pictures, tools = self._chat_draft(row, system)
        else:
            text, row_pictures = self._row_text(row)
            text = (f"{system}\n\n" if system else "") + self._opening + text
            pictures, tools = self._example_pictures + row_pictures, []
        assert isinstance(text, str)
        if len(text) > self._max_characters:
            raise BadRowError(
                f"the prompt has over {self._max_characters:,} characters, far more than the model's context holds; "
                "shorten it, or set prompt.truncate",
                "too_long",
            )
        if pictures:
            assert self._images
            text = self._images.expanded(text, pictures, self.encoder)
        ending = self._answer_prefix
        if self._needs.answer_opening:
            tail = text if isinstance(text, Trusted) else self.encoder.unmark(text)
            ending = self._needs.answer_opening(tail[-TAIL_CHARACTERS:]) + ending
        if ending:
            text = Trusted(text + ending) if isinstance(text, Trusted) else text + self.encoder.mark(ending)
        return Draft(text, pictures, tools)

    def _chat_draft(self, row: Row, system: str | None) -> Draft:
        assert self.chat
        assert self._guarded
        turns, pictures = self._row_turns(row)
        turns = with_system(turns, system)
        messages = turns
        if self._turns:
            start = int(turns[0]["role"] in INSTRUCTING_ROLES)
            num_earlier = len(list(image_parts(turns[:start])))
            messages = [*turns[:start], *self._turns, *turns[start:]]
            pictures[num_earlier:num_earlier] = self._example_pictures
        tools, arguments = self.tools.of(row), row.get(ROW_TEMPLATE_ARGS)
        is_plain = self.kind == "text" and self._is_job_plain and not (pictures or arguments or self.tools.column)
        row_texts = [turn["content"] for turn in turns] if is_plain else None
        values = self.chat.values(messages, tools, arguments)
        self.chat.check_shows_all(values)
        return Draft(self._guarded.render(values, row_texts), pictures, tools)

    def _row_turns(self, row: Row) -> tuple[list[Message], list[Picture]]:
        turns = self._messages(self._value(row))
        if self.kind == "text" and not self._spec.image_column:
            pictures = []
        else:
            turns = with_images(turns, self._column_images(row))
            pictures = self._pictures([part["image"] for part in image_parts(turns)], row)
        return with_ask(turns, self._ask.render(row)) if self._ask else turns, pictures

    def _row_text(self, row: Row) -> tuple[str, list[Picture]]:
        """Marked, for a prompt without a chat template."""
        text = self._value(row)
        if self._column and self._spec.chat is False:  # already rendered
            text = self.encoder.mark(text)
        if self._ask:
            text = f"{text}\n\n{self._ask.render(row)}" if text else self._ask.render(row)
        if pictures := self._pictures(self._column_images(row), row):
            assert self._images
            if self.encoder.mark(self._images.placeholder) not in text:
                text = self.encoder.mark(self._images.plain_placeholder) * len(pictures) + text
        return text, pictures

    def _column_images(self, row: Row) -> list[Any]:
        return images_in(row.get(self._spec.image_column)) if self._spec.image_column else []

    def _pictures(self, images: list[Any], row: Row) -> list[Picture]:
        if not images:
            return []
        if not self._images:
            raise BadRowError("the model takes no images")
        return [self._images.read(image, row) for image in images]

    def _value(self, row: Row) -> Any:
        if self._template:
            value = self._template.render(row)
        elif not self._column:
            value = ""
        elif (value := row[self._column]) is None:
            raise BadRowError(f"'{self._column}' is null")
        elif self.kind != "tokens" and not isinstance(value, str | list if self.chat else str):
            raise BadRowError(f"'{self._column}' is not text; use prompt.template to make text of it")
        if len(value) == 0 and (self.kind == "messages" or not self._column_images(row)):
            if self._template:
                raise BadRowError("prompt.template gave no text")
            raise BadRowError(f"'{self._column or self._spec.image_column}' is empty")
        return value

    def _token_ids(self, row: Row) -> "array[int]":
        tokens = self._value(row)
        for token in tokens:
            if token is None or not 0 <= token < self._vocabulary_size:
                raise BadRowError(
                    f"token ids run from 0 to {self._vocabulary_size - 1}, but one is {json.dumps(token)}"
                )
        return array("i", tokens)

    def _messages(self, value: Any) -> list[Message]:
        if self.kind != "messages" and isinstance(value, str):
            return [{"role": "user", "content": value}]
        try:
            return clean_messages(json.loads(value) if isinstance(value, str) else value)
        except (json.JSONDecodeError, RecursionError):
            raise BadRowError(
                f"'{self._column}' is not a JSON list of chat messages; for plain text, use prompt.template"
            ) from None


def _columns_of(template: RowTemplate | None) -> list[str]:
    return template.columns if template else []
