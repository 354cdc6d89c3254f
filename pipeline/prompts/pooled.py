"""Prompts for a model that reads a text, or a pair of texts, and gives one vector."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError, missing_column
from pipeline.models import Models
from pipeline.prompts.builder import Draft, PromptBuilder
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.columns import choose_column, column_kind, is_text
from pipeline.prompts.prompt import ROW_TEMPLATE_ARGS, BuiltPrompt, Prompt, PromptNeeds
from pipeline.prompts.text import longest_that_fits, max_characters_for
from pipeline.sources.source import Values
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import RowError

Tokens = Sequence[int] | BadRowError


class Wrapping(NamedTuple):
    """The tokens that a tokenizer puts before, between and after its texts."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    # If the second text's tokens have another type: how many of `between` do not.
    num_of_first_type: int | None = None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, *, is_pair: bool) -> "Wrapping":
        encoded = tokenizer("a", "b" if is_pair else None, return_special_tokens_mask=True)
        ids, types = encoded["input_ids"], encoded.get("token_type_ids") or []
        own = [place for place, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
        first_end = own[0] + len(tokenizer.encode("a", add_special_tokens=False))
        between = ids[first_end : next((place for place in own if place >= first_end), first_end)]
        return cls(ids[: own[0]], between, ids[own[-1] + 1 :], types.index(1) - first_end if 1 in types else None)


def max_text_length(models: Models) -> int:
    """A decoder's tokenizer often states a length that has nothing to do with the model."""
    is_trusted = models.is_encoder or models.sentence_files.modes
    stated = models.sentence_files.max_length or (models.tokenizer.model_max_length if is_trusted else None)
    return int(min(stated or models.context_length, models.context_length))


class PooledPrompts:
    names_files = False

    def __init__(self, spec: PromptSpec, schema: pa.Schema, models: Models, chat: ChatFormat, instruction: str) -> None:
        self._spec, self._instruction, self._limit = spec, instruction, max_text_length(models)
        self._lowers_case = models.sentence_files.lowers_case
        self._column = choose_column(spec, schema.names, has_ask=False)
        kind = column_kind(schema.field(self._column)) if self._column else "text"
        # Embedding models inherit chat templates that they were not trained with, so text is plain by default.
        is_chat = kind == "messages" or spec.chat is True or bool(spec.chat_template or spec.template_args)
        if (is_chat or kind == "tokens") and (spec.pair_column or instruction):
            raise JobError("chat messages and token ids take no prompt.pair_column, nor a prompt of the checkpoint's")
        self._max_characters = max_characters_for(self._limit)

        def builder(keys: PromptSpec) -> PromptBuilder:
            needs = PromptNeeds(is_whole_text=not is_chat)
            keys = keys.model_copy(update={"tools_column": False})
            return PromptBuilder(keys, schema, chat, models.vocabulary_size, self._max_characters, needs)

        self._builders = [first := builder(spec)]
        if spec.pair_column:
            _check_text_column("prompt.pair_column", spec.pair_column, schema)
            self._builders.append(builder(PromptSpec(column=spec.pair_column)))
        self.columns = sorted({name for each in self._builders for name in each.columns})
        self.templated_columns, self.chat_columns = first.templated_columns, first.chat_columns
        self.chat_template = first.chat.source if first.chat else None
        self.examples: list[tuple[Any, str]] = []
        is_wrapped = not first.chat and kind != "tokens"
        self._wrapping = Wrapping.of(models.tokenizer, is_pair=bool(spec.pair_column)) if is_wrapped else Wrapping()
        # A decoder's classification head reads the last token that is not padding.
        is_last_token_read = models.target.head == "classify" and not models.is_encoder
        self._padding = getattr(models.config, "pad_token_id", None) if is_last_token_read else None
        if spec.truncate:
            _check_text_column("prompt.truncate", spec.truncate, schema)
            if spec.truncate not in self.columns or kind == "messages":
                raise JobError(
                    f"prompt.truncate names '{spec.truncate}', but it must name a column of text that is read"
                )

    def media_references(self, row: Values) -> list[str | bytes]:
        return []

    def build(self, rows: list[Values]) -> Iterator[BuiltPrompt]:
        whole, rows = rows, list(map(self._within_characters, rows))
        by_text = [self._encode(number, rows) for number in range(len(self._builders))]
        for row, given, texts in zip(rows, whole, zip(*by_text, strict=True), strict=True):
            if error := next((text for text in texts if isinstance(text, BadRowError)), None):
                yield error.row_error(), 0
            else:
                tokens = [text for text in texts if not isinstance(text, BadRowError)]
                yield self._prompt(row, tokens, is_truncated=row is not given)

    def _within_characters(self, row: Values) -> Values:
        """So that a huge text which is to be cut anyway is not tokenised whole."""
        name, length = self._spec.truncate, self._max_characters // 2
        return (
            row | {name: row[name][:length]} if name and isinstance(row[name], str) and len(row[name]) > length else row
        )

    def _encode(self, number: int, rows: list[Values]) -> list[Tokens]:
        """The first or the second text of each row, without the wrapping."""
        builder = self._builders[number]
        drafts = [builder.draft(row | {ROW_TEMPLATE_ARGS: {"add_generation_prompt": False}}) for row in rows]
        if not builder.chat:
            drafts = [self._prepared(draft, self._instruction if number == 0 else "") for draft in drafts]
        return list(builder.encode(drafts, is_bare=True))

    def _prepared(self, draft: Draft | BadRowError, instruction: str) -> Draft | BadRowError:
        """As sentence-transformers prepares a text."""
        if not isinstance(draft, Draft) or not isinstance(draft.content, str):
            return draft
        text = instruction + draft.content
        return Draft(text.lower() if self._lowers_case else text)

    def _prompt(self, row: Values, texts: list[Sequence[int]], *, is_truncated: bool) -> BuiltPrompt:
        before, between, after, num_of_first_type = self._wrapping
        length = len(before) + len(between) + len(after) + sum(map(len, texts))
        if length > self._limit:
            if not (self._spec.truncate and (shortened := self._shortened(row, texts, length - self._limit))):
                name = self._spec.truncate
                advice = f"shortening '{name}' is not enough" if name else "shorten it, or set prompt.truncate"
                problem = f"the text has {length} tokens, more than the model's limit of {self._limit}"
                return RowError("too_long", f"{problem}; {advice}"), length
            texts, is_truncated = shortened, True
        tokens = array("i", [*before, *texts[0], *between, *(texts[1] if len(texts) > 1 else ()), *after])
        while len(tokens) > 1 and tokens[-1] == self._padding:
            tokens.pop()
        if not tokens:
            return RowError("input", "the text has no tokens"), 0
        second_start = 0 if num_of_first_type is None else len(before) + len(texts[0]) + num_of_first_type
        return Prompt(tokens, is_truncated=is_truncated, second_text_start=second_start), len(tokens)

    def _shortened(self, row: Values, texts: list[Sequence[int]], excess: int) -> list[Sequence[int]] | None:
        """A text that ends with the column loses its last tokens, as in transformers. Otherwise the column is cut."""
        name = self._spec.truncate
        assert name
        number = int(name == self._spec.pair_column)
        room = len(texts[number]) - excess
        cut: Tokens = texts[number][: max(room, 0)]
        if number == 0 and (self._spec.template or self._builders[0].chat or name != self._column):
            built: dict[int, Tokens] = {}

            def count_tokens(length: int) -> int:
                tokens = built[length] = self._encode(0, [row | {name: row[name][:length]}])[0]
                return 2 * self._limit if isinstance(tokens, BadRowError) else len(tokens)

            length = longest_that_fits(len(row[name]), count_tokens, room) if row[name] else None
            cut = () if length is None else built[length]
        return [*texts[:number], cut, *texts[number + 1 :]] if cut and not isinstance(cut, BadRowError) else None


def _check_text_column(key: str, name: str, schema: pa.Schema) -> None:
    if name not in schema.names:
        raise missing_column(key, name, schema.names)
    if not is_text(schema.field(name).type):
        raise JobError(f"{key} names '{name}', which is not a column of text; cast it in input.query")
