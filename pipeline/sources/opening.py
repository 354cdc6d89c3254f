"""Opens one input file with the reader for its format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from pipeline.errors import JobError, first_line
from pipeline.sources.columnar import open_arrow, open_parquet
from pipeline.sources.delimited import open_delimited
from pipeline.sources.json_files import open_json, open_text
from pipeline.sources.openai_batch import looks_like_openai_batch, open_openai_batch
from pipeline.sources.source import Rows, Source
from pipeline.sources.spreadsheets import open_xlsx
from pipeline.spec.input import InputFormat, InputSpec
from pipeline.spec.section import refuse_keys
from pipeline.storage.files import File

FORMATS: dict[str, InputFormat] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".txt": "text",
}
# The keys of `input` that say how a file is read, and the formats that each applies to.
READING_KEYS = {
    "encoding": ("csv", "tsv", "jsonl", "json", "text", "openai-batch"),
    "delimiter": ("csv", "tsv"),
    "quoting": ("csv", "tsv"),
    "escape": ("csv", "tsv"),
    "header_line": ("csv", "tsv", "xlsx"),
    "footer_rows": ("csv", "tsv", "xlsx"),
    "column_names": ("csv", "tsv", "xlsx"),
    "sheet": ("xlsx",),
}


def open_file(file: File, spec: InputSpec, limit: int | None) -> Source:
    with reading(str(file)):
        source = _open(replace(file, encoding=spec.encoding), spec, limit)

    def read() -> Iterator[Rows]:
        with reading(str(file)):
            yield from source.read()

    return replace(source, read=read)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, json.JSONDecodeError) as error:
        raise JobError(f"cannot read {name}: {first_line(error)}") from None


def format_of(file: File, spec: InputSpec) -> InputFormat | None:
    return FORMATS.get(file.extension) if spec.format == "auto" else spec.format


def _open(file: File, spec: InputSpec, limit: int | None) -> Source:
    kind = format_of(file, spec)
    if kind:
        refuse_keys("input", spec, f"{kind} files", *(key for key, kinds in READING_KEYS.items() if kind not in kinds))
    if spec.format == "auto" and kind == "jsonl" and looks_like_openai_batch(file):
        kind = "openai-batch"
    match kind:
        case "parquet":
            return open_parquet(file)
        case "arrow":
            return open_arrow(file)
        case "jsonl":
            return open_json(file, limit, is_table=False)
        case "json":
            return open_json(file, limit, is_table=True if spec.format == "json" else None)
        case "csv":
            return open_delimited(file, limit, spec)
        case "tsv":
            return open_delimited(file, limit, spec, "\t")
        case "xlsx":
            return open_xlsx(file, limit, spec)
        case "text":
            return open_text(file, limit)
        case "openai-batch":
            return open_openai_batch(file, limit)
    formats = ", ".join(dict.fromkeys(FORMATS.values()))
    raise JobError(f"cannot tell the format of {file}; set input.format to one of: {formats}, openai-batch")
