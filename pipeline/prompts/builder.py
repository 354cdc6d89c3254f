"""Chooses how a job's rows become prompts, and builds them."""

import logging
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.errors import BadRowError, JobError
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.chat.messages import INSTRUCTING_ROLES, Message, image_parts, texts_if_simple, with_system
from pipeline.prompts.chat.template import GuardedChat
from pipeline.prompts.columns import ColumnKind, choose_column, column_kind, uses_chat
from pipeline.prompts.content import TOOLS_COLUMN, RowContent, RowTools, defines_tools
from pipeline.prompts.few_shot import FewShot, as_recorded, naming_example, refuse_scored_examples
from pipeline.prompts.media.images import ImageReader, Picture
from pipeline.prompts.prompt import ROW_ANSWERS, ROW_TEMPLATE_ARGS, EarlierAnswer, EarlierQuestion, PromptNeeds, Tool
from pipeline.prompts.template import RowTemplate
from pipeline.prompts.tokens import OptionEncoder, PromptEncoder, Trusted
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.sources.values import values_as_written
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import Options

log = logging.getLogger("shardgen")

ASK_KEY = "the question's ask"
TAIL_CHARACTERS = 200  # that `PromptNeeds.answer_opening` sees
SURROGATE = re.compile("[\ud800-\udfff]")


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
        chat: ChatFormat,
        vocabulary_size: int,
        max_characters: float,
        needs: PromptNeeds,
        few_shot: FewShot | None = None,
        images: ImageReader | None = None,
    ) -> None:
        self._vocabulary_size, self._max_characters = vocabulary_size, max_characters
        self._answer_prefix, self._needs, self._images = spec.answer_prefix or "", needs, images
        self._format, tokenizer = chat, chat.tokenizer
        column = choose_column(spec, schema.names, has_ask=needs.ask is not None)
        self.kind = column_kind(schema.field(column)) if column else "text"
        _check_needs(needs, spec, self.kind)
        has_chat = not needs.is_whole_text and uses_chat(spec, self.kind, tokenizer)
        self.chat = chat.template if has_chat else None
        written = self.chat.markup if self.chat else None
        self._encoder = PromptEncoder(tokenizer, written, images.token_id if images else None)
        self._guarded = GuardedChat(self.chat, self._encoder) if self.chat else None
        self._options = OptionEncoder(self._encoder)
        self.tools = RowTools(spec, schema, chat)

        def template(
            key: str, source: str | None, constants: dict[str, Any], variables: Sequence[str] = ()
        ) -> RowTemplate | None:
            if source is None:
                return None
            # Without a chat template, the job's own templates may write control tokens.
            source = source if self.chat else self._encoder.mark(source)
            return RowTemplate(key, source, [*schema.names, *variables], constants)

        # A conversation begins exactly as its first question's prompt does.
        questions = [*needs.earlier, *([EarlierQuestion(needs.ask, needs.constants, ())] if needs.ask else [])]
        constants = questions[0].constants if questions else needs.constants
        asks: list[RowTemplate] = []
        variables: list[str] = []
        ask_columns: list[str] = []
        for question in questions:
            asks += filter(None, [template(ASK_KEY, question.ask, question.constants, variables)])
            ask_columns += (name for name in asks[-1].columns if name not in variables)
            variables += question.variables
        text, ask = template("prompt.template", spec.template, constants), next(iter(asks), None)
        self._later_asks = asks[1:]
        self.content = RowContent(spec, column, self.kind, text, ask, has_chat, self._encoder, images)
        self._system = template("prompt.system", spec.system, constants)
        text_columns = [column] if column else _columns_of(text)
        other_columns = [*_columns_of(self._system), *filter(None, [spec.image_column, self.tools.column])]
        self.row_columns = sorted({*text_columns, *other_columns})  # without those that only the ask reads
        self.columns = sorted({*self.row_columns, *ask_columns})
        self.templated_columns = sorted({*_columns_of(text), *_columns_of(self._system)})
        self.chat_columns = [name for name in (column, self.tools.column) if name]  # messages and tools
        if not self.columns:
            log.warning("prompt.template uses no column, so every row gets the same prompt")
        is_rendered = spec.chat is False or self.kind == "tokens" or needs.is_whole_text
        self._lacks_tools = self.tools.is_left_out and not is_rendered
        self._turns: list[Message] = []
        self._opening = ""
        self._example_pictures: list[Picture] = []
        self.examples: list[tuple[Any, str]] = []  # as the model reads them, for the fingerprint
        self._asked = [*text_columns, *_columns_of(ask)]
        self._given_examples = (
            few_shot.examples(self._asked, needs.known_answer, self.content.media_references) if few_shot else []
        )
        for example in self._given_examples:
            with naming_example(example.place):
                self._add_example(example.row, example.answer)
        if spec.image_column and self.examples and not self._example_pictures:
            log.warning("prompt.few_shot: no example has an image in a column '%s'", spec.image_column)
        self._is_job_plain = not self._encoder.has_control_token(str([self._turns, spec.tools]))

    def check_input(self, data: Input, is_scored: bool) -> None:
        """Refuses what only the rows can show. It reads them only for a job that may have such a fault."""
        if self._lacks_tools and any(defines_tools(row[TOOLS_COLUMN]) for row in _rows(data, [TOOLS_COLUMN])):
            raise JobError(
                f"the column '{TOOLS_COLUMN}' defines tools, but no chat template shows them; use a model that was "
                "trained to call them, give prompt.chat_template, or set prompt.tools_column to false"
            )
        if is_scored and self._asked:
            refuse_scored_examples(self._given_examples, data, self._asked, _rows(data, self._asked))

    def build(self, rows: list[Values]) -> list["array[int] | BadRowError"]:
        """Each row's prompt, or why it has none. A row holds the values of `columns`."""
        return self.encode(list(map(self.draft, rows)))

    def draft(self, row: Values) -> Draft | BadRowError:
        try:
            if self.kind == "tokens":
                return Draft(self.content.token_ids(row, self._vocabulary_size))
            return self._draft(row)
        except BadRowError as error:
            return error
        except RecursionError:
            return BadRowError("the messages or tools are nested too deeply")

    def encode(self, drafts: list[Draft | BadRowError], *, is_bare: bool = False) -> list["array[int] | BadRowError"]:
        """With `is_bare`, a text lacks the tokens that the tokenizer puts around one."""
        contents = [draft.content if isinstance(draft, Draft) else draft for draft in drafts]
        texts = [text for text in contents if isinstance(text, str)]
        encoded = iter(self._encoder.encode(texts, start=not is_bare, end=not is_bare))
        return [next(encoded) if isinstance(item, str) else item for item in contents]

    def continued(self, draft: Draft, tokens: Sequence[int], texts: tuple[str, ...]) -> tuple[Sequence[int], Options]:
        """Given texts to follow a prompt: its tokens that stand, and those of each text."""
        if not isinstance(prompt := draft.content, str):
            return tokens, self._options.alone(tuple(self._gap_after("") + text for text in texts))
        marked = self._encoder.mark(prompt) if isinstance(prompt, Trusted) else prompt
        return self._options.encode(marked, tokens, tuple(self._gap_after(prompt) + text for text in texts))

    @property
    def has_answer_gap(self) -> bool:
        """Whether continuations are scored after white space that the chat template writes before an answer."""
        return bool(self._needs.continuations and self.chat and not self._answer_prefix and self._format.answer_gap)

    def _gap_after(self, prompt: str) -> str:
        if self.chat and not self._answer_prefix:
            return "" if prompt[-1:].isspace() else self._format.answer_gap
        delimiter = self._needs.delimiter
        return delimiter if delimiter is not None else "" if prompt[-1:].isspace() else " "

    def _add_example(self, row: Values, answer: str) -> None:
        if self.chat:
            turns, pictures = self.content.turns(row)
            self._turns += [*turns, self._assistant_turn(answer, is_choice=True)]
            self.chat.check_shows_all(self.chat.values([*self._turns, {"role": "user", "content": "Hello"}]))
            question: Any = as_recorded(turns)
        else:
            text, pictures = self.content.text(row)
            question = self._encoder.unmark(text)
            text += self._encoder.mark(self._answer_prefix)
            self._opening += f"{text}{self._gap_after(text)}{answer}\n\n"
        self._example_pictures += pictures
        self.examples.append(([question, *(picture.key for picture in pictures)] if pictures else question, answer))

    def _assistant_turn(self, answer: str, is_choice: bool) -> Message:
        prefix = self._answer_prefix
        return {
            "role": "assistant",
            "content": prefix + (self._gap_after(prefix) if prefix and is_choice else "") + answer,
        }

    def _follow_ups(self, row: Values) -> Iterator[tuple[EarlierAnswer, str]]:
        """Each earlier answer, and the ask that follows it."""
        for answer, ask in zip(row.get(ROW_ANSWERS, ()), self._later_asks, strict=True):
            row = row | answer.variables
            yield answer, ask.render(row)

    def _draft(self, row: Values) -> Draft:
        system = self._system.render(row) if self._system else None
        if self.chat:
            text, pictures, tools = self._chat_text(row, system)
        else:
            text, row_pictures = self.content.text(row)
            text = (f"{system}\n\n" if system else "") + self._opening + text
            for answer, ask in self._follow_ups(row):
                text += self._encoder.mark(self._answer_prefix)
                text += f"{self._gap_after(text) if answer.is_choice else ''}{answer.text}\n\n{ask}"
            pictures, tools = self._example_pictures + row_pictures, []
        if len(text) > self._max_characters:
            raise BadRowError(
                f"the prompt has over {self._max_characters:,} characters, far more than the model's context holds; "
                "shorten it, or set prompt.truncate",
                "too_long",
            )
        if not text.isascii() and SURROGATE.search(text):  # JSON can spell one, and tokenizers raise on it
            raise BadRowError("the text holds half of a surrogate pair, which is no character; remove it")
        if pictures:
            assert self._images
            text = self._images.expanded(text, pictures, self._encoder)
        ending = self._answer_prefix
        if self._needs.answer_opening:
            tail = text if isinstance(text, Trusted) else self._encoder.unmark(text)
            ending = self._needs.answer_opening(tail[-TAIL_CHARACTERS:]) + ending
        if ending:
            text = Trusted(text + ending) if isinstance(text, Trusted) else text + self._encoder.mark(ending)
        return Draft(text, pictures, tools)

    def _chat_text(self, row: Values, system: str | None) -> tuple[str, list[Picture], list[Tool]]:
        assert self.chat
        assert self._guarded
        turns, pictures = self.content.turns(row)
        for answer, ask in self._follow_ups(row):
            turns = [*turns, self._assistant_turn(answer.text, answer.is_choice), {"role": "user", "content": ask}]
        turns = with_system(turns, system)
        messages = turns
        if self._turns:
            start = int(turns[0]["role"] in INSTRUCTING_ROLES)
            num_earlier = len(list(image_parts(turns[:start])))
            messages = [*turns[:start], *self._turns, *turns[start:]]
            pictures[num_earlier:num_earlier] = self._example_pictures
        tools, arguments = self.tools.of(row), row.get(ROW_TEMPLATE_ARGS)
        has_row_tools = tools is not self.tools.of_job and bool(tools)
        is_plain = self._is_job_plain and not (pictures or arguments or has_row_tools)
        row_texts = texts_if_simple(turns) if is_plain else None
        values = self.chat.values(messages, tools, arguments)
        self.chat.check_shows_all(values)
        return self._guarded.render(values, row_texts), pictures, tools


def _check_needs(needs: PromptNeeds, spec: PromptSpec, kind: ColumnKind) -> None:
    if needs.is_whole_text and kind == "messages":
        raise JobError("perplexity is of plain text, not of chat messages; use prompt.template to make text of them")
    if needs.is_whole_text and (spec.image_column or spec.tools or spec.tools_column):
        raise JobError("perplexity is of plain text; remove prompt.image_column, tools and tools_column")
    if kind == "tokens" and needs.ask is not None:
        raise JobError("token ids are used as they are, so no question can follow them; give the rows as text")


def _rows(data: Input, columns: list[str]) -> Iterator[Values]:
    for source in data.sources:
        for rows in data.read(source):
            yield from (row for row in values_as_written(rows, columns) if not isinstance(row, str))


def _columns_of(template: RowTemplate | None) -> list[str]:
    return template.columns if template else []
