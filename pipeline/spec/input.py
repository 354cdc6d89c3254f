"""The keys that say where rows are, and how to read them."""

import io
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from pipeline.spec.section import MAX_COUNT, Auto, Count, Location, Names, Section, Text, as_list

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
    """`auto` goes by the file's extension."""
    encoding: Annotated[Text, AfterValidator(_text_codec)] | None = None
    """Any Python codec, such as `cp1252` or `shift_jis`. UTF-8, UTF-16 and UTF-32 are detected."""
    delimiter: Annotated[Text, AfterValidator(_delimiter)] | None = None
    """The delimiter of a CSV or TSV file: one character, or `tab`. By default it is detected."""
    quoting: Auto | bool = "auto"
    """With `true`, quotes wrap fields, as in RFC 4180. With `false`, they are ordinary text."""
    escape: Annotated[Text, AfterValidator(_escape)] | None = None
    """The [escape character](input.md#when-a-file-can-be-read-two-ways) of a CSV or TSV file: one character, or
    `backslash`."""
    header_line: Annotated[Count | None, BeforeValidator(_header_line)] = None
    """The line of a CSV, TSV or Excel file that has the column names, counted from 1. By default it is detected."""
    footer_rows: Auto | Annotated[int, Field(ge=0)] = "auto"
    """How many rows at the end of a CSV, TSV or Excel file are not data, blank lines aside. `auto` finds [totals and
    notes](input.md#when-a-file-can-be-read-two-ways)."""
    column_names: Names = None
    """Names for the columns of a CSV, TSV or Excel file without a header. With `header_line`, they replace the names on
    that line."""
    sheet: Text | None = None
    """The name of the Excel sheet to read. It is needed if several have values."""
    subset: Text | None = None
    """The subset of a Hub dataset. It is needed if there are several."""
    split: Text | None = None
    """The split of a Hub dataset or a saved `DatasetDict`. It is needed if there are several."""


class ChunkSpec(Section):
    column: Text
    """The text to cut. In each new row this column holds the piece, and the other columns are copied."""
    tokens: Annotated[int, Field(ge=8, le=MAX_COUNT)]  # one character may take several
    """The most tokens in a piece, by the model's tokenizer. Leave room in the context for the rest of the prompt and
    the answer."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """Up to this many of a piece's tokens repeat the end of the piece before, from the start of a sentence or a word.
    It may be at most half of `tokens`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 2 * self.overlap > self.tokens:
            raise ValueError(f"overlap ({self.overlap}) may be at most half of tokens ({self.tokens})")
        return self


class InputSpec(ReadingSpec):
    path: Location | Annotated[list[Location], Field(min_length=1)] | None = None
    """A [file, folder, glob, URL or Hub dataset](input.md#paths), or a list of them. It is required, unless Python
    passes `data`."""
    id_column: Annotated[Text | Annotated[list[Text], Field(min_length=1)], AfterValidator(_id_columns)] | None = None
    """A column, or a list of columns, that is unique for each row. [Reruns](reruns.md#which-row-is-which) and samples
    go by it, and a repeated id is an error."""
    query: Text | None = None
    """A [DuckDB query](input.md#a-query) over the table `input`. Its result becomes the job's input."""
    query_memory: QueryMemory = DEFAULT_QUERY_MEMORY
    """The memory that the query may use before it spills to disk."""
    chunk: ChunkSpec | None = None
    """Cuts a [long text](input.md#long-texts) into pieces, and makes a row of each piece."""
    limit: Annotated[int, Field(ge=0)] | None = None
    """Uses only this many rows from the start, as a [trial](reruns.md#trials)."""
    sample: Count | None = None
    """Uses only a [seeded sample](input.md#a-sample) of this many rows, as a trial."""
    sample_seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """The seed of that sample."""
    shard: Annotated[Text, AfterValidator(lambda text: str(Shard.parse(text)))] | None = None
    """Runs one of several disjoint [shards](clusters.md#shards) of the rows. `0/8` is the first of eight."""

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
