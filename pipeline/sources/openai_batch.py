"""OpenAI batch files. A line's `body` stays JSON text, since its fields have no one type."""

import json
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from pipeline.sources.json_files import json_lines
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.storage.files import File

ID_COLUMN = "custom_id"
SCHEMA = pa.schema(dict.fromkeys((ID_COLUMN, "method", "url", "body"), pa.string()), {"format": "openai-batch"})
EMBEDDINGS = "/v1/embeddings"
LINES_SAMPLED = 5


def endpoint_of(url: object) -> str:
    """Azure writes it without /v1."""
    return f"/v1{url}" if url in ("/chat/completions", "/completions", "/responses", "/embeddings") else str(url)


def is_openai_batch(schema: pa.Schema) -> bool:
    return bool(schema.metadata == SCHEMA.metadata)


def looks_like_openai_batch(file: File) -> bool:
    return any(
        record.values.keys() == set(SCHEMA.names) and endpoint_of(record.values["url"]).startswith("/v1/")
        for record in islice(json_lines(file), LINES_SAMPLED)
    )


def open_openai_batch(file: File, limit: int | None) -> Source:
    def parse() -> Iterator[Record]:
        for record in json_lines(file):
            values = {name: _as_text(record.values.get(name)) for name in SCHEMA.names}
            yield record._replace(values=values, fault=record.fault or _fault(record))

    return open_records(file, parse, limit, SCHEMA)


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fault(record: Record) -> str | None:
    if record.values.get(ID_COLUMN) is None or not isinstance(record.values.get("body"), dict):
        return f"a batch line needs a '{ID_COLUMN}', and a 'body' that is an object"
    unknown = sorted(record.values.keys() - set(SCHEMA.names))
    return f"unknown field '{unknown[0]}'; a batch line has {', '.join(SCHEMA.names)}" if unknown else None
