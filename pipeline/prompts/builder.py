"""Chooses how a job's rows become prompts, and builds them."""

import json
import logging
from array import array
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError
from pipeline.prompts.chat import ChatTemplate, Message, clean_messages, map_text, plain_messages, with_system
from pipeline.prompts.columns import choose_column, column_kind, uses_chat
from pipeline.prompts.encoder import PromptEncoder, Trusted
from pipeline.prompts.few_shot import naming_example
from pipeline.prompts.options import OptionEncoder
from pipeline.prompts.prompt import PromptNeeds
from pipeline.prompts.side_files import SideFiles
from pipeline.prompts.template import RowTemplate
from pipeline.spec.prompt import PromptSpec
from workers.messages import Options

log = logging.getLogger("shardgen")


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
    ) -> None:
        self._spec, self._vocabulary_size, self._max_characters = spec, vocabulary_size, max_characters
        self._answer_prefix, self._delimiter = spec.answer_prefix or "", needs.delimiter
        self._column = None if spec.template else choose_column(spec, schema.names)
        self.kind = column_kind(schema.field(self._column)) if self._column else "text"
        if needs.is_whole_text and self.kind == "messages":
            raise JobError(
                "perplexity is of plain text, not of chat messages; use prompt.template to make text of them"
            )
        has_chat = not needs.is_whole_text and uses_chat(spec, self.kind, tokenizer)
        self.chat = ChatTemplate(spec, tokenizer, now, files) if has_chat else None
        self._encoder = PromptEncoder(tokenizer, self.chat.sample if self.chat else None)
        self._options = OptionEncoder(self._encoder)

        def template(key: str, source: str | None) -> RowTemplate | None:
            if source is None:
                return None
            # Without a chat template, the job's own templates may write control tokens.
            return RowTemplate(key, source if self.chat else self._encoder.mark(source), schema.names, needs.constants)

        self._template = template("prompt.template", spec.template)
        self._system = template("prompt.system", spec.system)
        asked = self._template.columns if self._template else [str(self._column)]
        self.columns = sorted({*asked, *(self._system.columns if self._system else ())})
        if not self.columns:
            log.warning("prompt.template uses no column, so every row gets the same prompt")
        self._turns: list[Message] = []
        self._opening = ""
        self.examples: list[tuple[Any, str]] = []  # as the model reads them, for the fingerprint
        for example in files.examples(asked, needs.known_answer):
            with naming_example(example.place):
                question = self._question(example.row)
            self._add_example(question, example.answer)
            self.examples.append((map_text(question, self._encoder.unmark), example.answer))
        self._are_turns_trusted = not any(self._encoder.has_control_token(str(turn)) for turn in self._turns)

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

    def continued(
        self, row: dict[str, Any], tokens: Sequence[int], texts: tuple[str, ...]
    ) -> tuple[Sequence[int], Options]:
        """Given texts to follow a row's prompt: its tokens that stand, and those of each text."""
        if self.kind == "tokens":
            return tokens, self._options.alone(tuple(self._gap_after("") + text for text in texts))
        prompt = self._text(row)
        marked = self._encoder.mark(prompt) if isinstance(prompt, Trusted) else prompt
        return self._options.encode(marked, tokens, tuple(self._gap_after(prompt) + text for text in texts))

    def _gap_after(self, prompt: str) -> str:
        if self.chat and not self._answer_prefix:
            return ""
        return self._delimiter if self._delimiter is not None else "" if prompt[-1:].isspace() else " "

    def _add_example(self, question: Any, answer: str) -> None:
        if self.chat:
            whole = self._answer_prefix + self._gap_after(self._answer_prefix) + answer
            self._turns += [*question, {"role": "assistant", "content": whole}]
        else:
            question += self._encoder.mark(self._answer_prefix)
            self._opening += f"{question}{self._gap_after(question)}{answer}\n\n"

    def _question(self, row: dict[str, Any]) -> Any:
        """Messages for a chat template; otherwise marked text."""
        value = self._value(row)
        if self.chat:
            return self._messages(value)
        is_rendered = self._column and self._spec.chat is False
        return self._encoder.mark(value) if is_rendered else value

    def _value(self, row: dict[str, Any]) -> Any:
        if self._template:
            value = self._template.render(row)
        elif (value := row[str(self._column)]) is None:
            raise BadRowError(f"'{self._column}' is null")
        elif self.kind != "tokens" and not isinstance(value, str | list if self.chat else str):
            raise BadRowError(f"'{self._column}' is not text; use prompt.template to make text of it")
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
        encoder, question = self._encoder, self._question(row)
        system = self._system.render(row) if self._system else None
        if self.chat:
            row_turns = with_system(question, system)
            start = int(row_turns[0]["role"] == "system")
            messages = [*row_turns[:start], *self._turns, *row_turns[start:]] if self._turns else row_turns
            is_plain = self.kind == "text" and self._are_turns_trusted
            if (
                is_plain
                and not encoder.has_control_token(row_turns[-1]["content"])
                and not (system and encoder.has_control_token(system))
            ):
                text: str = Trusted(self.chat.render(messages) + self._answer_prefix)
            else:
                text = self.chat.render(plain_messages(map_text(messages, encoder.hide)))
                text = encoder.reveal(encoder.mark(text)) + encoder.mark(self._answer_prefix)
        else:
            text = (f"{system}\n\n" if system else "") + self._opening + question + encoder.mark(self._answer_prefix)
        if len(text) > self._max_characters:
            raise BadRowError(
                f"the prompt has over {self._max_characters:,} characters, far more than the model's context holds; "
                "shorten it, or set prompt.truncate",
                "too_long",
            )
        return text

    def _messages(self, value: Any) -> list[Message]:
        if self.kind != "messages" and isinstance(value, str):
            return [{"role": "user", "content": value}]
        try:
            return clean_messages(json.loads(value) if isinstance(value, str) else value)
        except json.JSONDecodeError:
            raise BadRowError(
                f"'{self._column}' is not a JSON list of chat messages; for plain text, use prompt.template"
            ) from None
