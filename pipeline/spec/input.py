"""The keys that say where rows are, and how to read them."""

import io
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    model_validator,
)

from pipeline.spec.section import MAX_COUNT, Auto, Count, Location, Section, Text, as_list

InputFormat = Literal[
    "parquet", "arrow", "jsonl", "json", "csv", "tsv", "xlsx", "text", "openai-batch", "delta", "iceberg"
]
CHUNK_INDEX = "chunk_index"
CHUNK_COLUMNS = (CHUNK_INDEX, "chunk_start", "chunk_end")
QueryMemory = Annotated[ByteSize, Field(ge=2**24, le=2**44)]
DEFAULT_QUERY_MEMORY = ByteSize(256 << 20)
MAX_SHARDS = 10_000


class Shard(NamedTuple):
    number: int  # from 0
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @classmethod
    def parse(cls, text: str) -> "Shard":
        if not (match := re.fullmatch(r" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)):
            raise ValueError("give the shard's number and the number of shards, such as 0/8")
        number, total = map(int, match.groups())
        if not 1 <= total <= MAX_SHARDS:
            raise ValueError(f"a job can have from 1 to {MAX_SHARDS:,} shards")
        if number >= total:
            raise ValueError(f"shards count from 0, so the last of {total} is {total - 1}/{total}")
        return cls(number, total)


def _text_codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"Python has no text codec '{name}'; name one such as utf-8, cp1251 or shift_jis") from None
    return name


def _delimiter(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or character in '"\r\n':
        raise ValueError("give one character other than a quote or a line end, or the word tab")
    return character


def _escape(text: str) -> str:
    character = "\\" if text == "backslash" else text
    if len(character) != 1 or character in '" \r\n':
        raise ValueError("give one character other than a quote, a space or a line end, or the word backslash")
    return character


def _header_line(value: Any) -> Any:
    if value in (0, "0"):
        raise ValueError("lines count from 1; for a file without a header, set input.column_names instead")
    return value


def _id_columns(names: str | list[str]) -> str | list[str]:
    """`[id]` is the same job as `id`."""
    if isinstance(names, str):
        return names
    if len(set(names)) < len(names):
        raise ValueError(f"it names '{max(names, key=names.count)}' twice")
    return names[0] if len(names) == 1 else names


class ReadingSpec(Section):
    """How to find rows in what a path names."""

    format: Auto | InputFormat = "auto"
    encoding: Annotated[Text, AfterValidator(_text_codec)] | None = None
    delimiter: Annotated[Text, AfterValidator(_delimiter)] | None = None
    quoting: Auto | bool = "auto"
    escape: Annotated[Text, AfterValidator(_escape)] | None = None
    header_line: Annotated[Count | None, BeforeValidator(_header_line)] = None
    footer_rows: Auto | Annotated[int, Field(ge=0)] = "auto"
    column_names: Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(as_list)] = None
    sheet: Text | None = None
    subset: Text | None = None
    split: Text | None = None


class ChunkSpec(Section):
    column: Text
    tokens: Annotated[int, Field(ge=8, le=MAX_COUNT)]  # one character may take several
    overlap: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 2 * self.overlap > self.tokens:
            raise ValueError(f"overlap ({self.overlap}) may be at most half of tokens ({self.tokens})")
        return self


class InputSpec(ReadingSpec):
    path: Location | Annotated[list[Location], Field(min_length=1)] | None = None
    id_column: Annotated[Text | Annotated[list[Text], Field(min_length=1)], AfterValidator(_id_columns)] | None = None
    query: Text | None = None
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY
    chunk: ChunkSpec | None = None
    limit: Annotated[int, Field(ge=0)] | None = None
    sample: Count | None = None
    sample_seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    shard: Annotated[Text, AfterValidator(lambda text: str(Shard.parse(text)))] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shard and self.is_partial:
            raise ValueError(
                "a trial (limit or sample) runs without shards; set input.shard=null for it. "
                "To shard a part of the input, choose that part with input.query"
            )
        return self

    @property
    def own_shard(self) -> Shard | None:
        return Shard.parse(self.shard) if self.shard else None

    @property
    def id_columns(self) -> list[str]:
        """A piece is known by its text's id and its index."""
        names = list(as_list(self.id_column or []))
        return list(dict.fromkeys([*names, CHUNK_INDEX])) if names and self.chunk else names

    @property
    def is_partial(self) -> bool:
        """Whether a run leaves out rows that still belong to the input."""
        return self.limit is not None or self.sample is not None
