"""Prompts for models that read text: all of it goes to the decoder, or to the encoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from pipeline.checkpoints import Models
from pipeline.errors import BadRowError, JobError
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.languages import opening, set_source_language
from pipeline.prompts.prompt import Prompt
from pipeline.spec.job import PromptSpec, refuse_keys
from workers.messages import EncoderInput, RowError


class TextPrompts:
    def __init__(self, spec: PromptSpec, schema: pa.Schema, models: Models) -> None:
        refuse_keys("prompt", spec, "a model that reads text", "audio_column", "task")
        self._context = models.context_length
        self._decoder_start: list[int] | None = None
        self._source_prefix: tuple[int, ...] = ()
        if models.kind == "text":
            set_source_language(spec, models)
            start = opening(spec, models)
            self._source_prefix, self._decoder_start = start.source_prefix, [start.start]
            if spec.answer_prefix:
                prefix = models.tokenizer(text_target=spec.answer_prefix, add_special_tokens=False)["input_ids"]
                self._decoder_start += [*([] if start.forced is None else [start.forced]), *prefix]
                if len(self._decoder_start) >= self._context:
                    raise JobError("prompt.answer_prefix fills the model's context; shorten it")
            spec = spec.model_copy(update={"answer_prefix": None})
        else:
            refuse_keys(
                "prompt", spec, "a decoder-only model (ask for it in the template)", "language", "source_language"
            )
        self._builder = PromptBuilder(spec, schema, models.tokenizer, models.vocabulary_size)
        self.columns = self._builder.columns
        self.chat_template = self._builder.chat.source if self._builder.chat else None

    def build(self, rows: list[dict[str, Any]]) -> Iterator[tuple[Prompt | RowError, int]]:
        for tokens in self._builder.build(rows):
            if isinstance(tokens, BadRowError) or not tokens:
                yield RowError("input", str(tokens or "the prompt has no tokens")), 0
            else:
                yield self._prompt(tokens), len(self._source_prefix) + len(tokens)

    def _prompt(self, tokens: Sequence[int]) -> Prompt | RowError:
        if self._decoder_start is None:
            if len(tokens) < self._context:
                return Prompt(tokens)
            problem = f"{len(tokens)} tokens, which leaves no room for an answer in the model's context of"
        else:
            source = EncoderInput.of_tokens([*self._source_prefix, *tokens])
            if source.length <= self._context:
                return Prompt(self._decoder_start, (source,))
            problem = f"{source.length} tokens, more than the model's context of"
        return RowError("too_long", f"the prompt has {problem} {self._context}; shorten it")
