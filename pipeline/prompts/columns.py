"""Which column holds the prompts, what kind it is, and whether they go through the chat template."""

from typing import Literal

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import JobError, missing_column
from pipeline.sources.values import is_json
from pipeline.spec.prompt import PromptSpec

DEFAULT_COLUMNS = ("prompt", "messages")
ColumnKind = Literal["text", "messages", "tokens", "mixed"]  # in a mixed column, each row is text or messages


def choose_column(spec: PromptSpec, columns: list[str], has_ask: bool) -> str | None:
    """None if the template makes the text, or if the images and an instruction are all of the prompt."""
    if spec.template:
        return None
    if spec.column:
        if spec.column not in columns:
            raise missing_column("prompt.column", spec.column, columns)
        return spec.column
    found = [name for name in DEFAULT_COLUMNS if name in columns]
    if not found and spec.image_column and (has_ask or spec.system):
        return None
    if len(found) != 1:
        raise JobError(
            f"set prompt.template or prompt.column: the input has {'both a' if found else 'neither a'} 'prompt' "
            f"{'and' if found else 'nor'} a 'messages' column. Its columns are: {', '.join(map(repr, columns))}"
        )
    return found[0]


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def column_kind(column: pa.Field) -> ColumnKind:
    if is_text(kind := column.type):
        return "messages" if column.name == "messages" else "text"  # as JSON, from a CSV file
    if is_json(kind):
        return "messages" if column.name == "messages" else "mixed"
    item = getattr(kind, "value_type", None)
    if item is not None and pa.types.is_integer(item):
        return "tokens"
    if item is not None and (is_json(item) or (pa.types.is_struct(item) and "role" in item.names)):
        return "messages"
    raise JobError(
        f"the column '{column.name}' has type {kind}, but a prompt column holds text, token ids, or messages "
        "with 'role' and 'content'; use prompt.template to make text of it"
    )


def uses_chat(spec: PromptSpec, kind: ColumnKind, tokenizer: PreTrainedTokenizerBase) -> bool:
    asks_for_chat = spec.chat is True or bool(spec.chat_template or spec.template_args)
    if kind == "tokens":
        additions = (spec.answer_prefix, spec.few_shot, spec.image_column, spec.tools, spec.tools_column)
        if asks_for_chat or spec.system is not None or any(additions):
            raise JobError(
                "token ids are used as they are; remove prompt.system, answer_prefix, few_shot, image_column, "
                "the tools and the chat keys"
            )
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
