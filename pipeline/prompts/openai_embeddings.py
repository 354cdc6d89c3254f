"""Prompts from the lines of an OpenAI batch file for /v1/embeddings. A line may have several texts."""

import json
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import Any

import pyarrow as pa

from pipeline.errors import BadRowError
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.pooled import PooledPrompts
from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.sources.openai_batch import EMBEDDINGS, endpoint_of
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import RowError

FIELDS = ("input", "model", "dimensions", "encoding_format", "user")
MAX_TEXTS = 2048  # as OpenAI has it


def texts_of(row: dict[str, Any]) -> list[str]:
    """Raises `BadRowError`."""
    if endpoint_of(row["url"]) != EMBEDDINGS:
        raise BadRowError(f"the url {row['url']!r} is not for task embed; put such lines in a file of their own")
    body = json.loads(row["body"])
    if unknown := [name for name in body if name not in FIELDS]:
        raise BadRowError(f"body.{unknown[0]} is not supported; a line has {', '.join(FIELDS)}")
    texts = given if isinstance(given := body.get("input"), list) else [given]
    if not 0 < len(texts) <= MAX_TEXTS or not all(isinstance(text, str) for text in texts):
        # Token ids would be those of OpenAI's tokenizer.
        raise BadRowError(f"body.input should be a text, or a list of 1 to {MAX_TEXTS:,} texts")
    return texts


class OpenAiEmbeddingPrompts:
    names_files = False
    chat_template = None

    def __init__(self, spec: PromptSpec, models: Models, chat: ChatFormat, instruction: str) -> None:
        refuse_keys("prompt", spec, "an OpenAI batch file, whose lines are the texts", *PromptSpec.model_fields)
        schema = pa.schema({"input": pa.string()})
        self._texts = PooledPrompts(PromptSpec(column="input"), schema, models, chat, instruction)
        self.columns = ["body", "url"]
        self.examples: list[tuple[Any, str]] = []

    def media_references(self, row: dict[str, Any]) -> list[str | bytes]:
        return []

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        lines = list(map(_texts_or_error, rows))
        built = self._texts.build([{"input": text} for texts in lines if isinstance(texts, list) for text in texts])
        for texts in lines:
            yield (texts, 0) if isinstance(texts, RowError) else _joined(list(islice(built, len(texts))))


def _texts_or_error(row: dict[str, Any]) -> list[str] | RowError:
    try:
        return texts_of(row)
    except BadRowError as error:
        return error.row_error()


def _joined(built: list[BuiltPrompt]) -> BuiltPrompt:
    lengths = [num_tokens for _, num_tokens in built]
    if error := next((prompt for prompt, _ in built if isinstance(prompt, RowError)), None):
        return RowError(error.kind, error.message.replace(", or set prompt.truncate", "")), sum(lengths)
    tokens = array("i", chain.from_iterable(prompt.tokens for prompt, _ in built if isinstance(prompt, Prompt)))
    return Prompt(tokens, text_starts=tuple(accumulate(lengths[:-1], initial=0))), len(tokens)
