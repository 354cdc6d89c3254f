"""How large and how deep a row may be. docs/input.md states these."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from pipeline.errors import JobError

MAX_LINE_CHARACTERS = 1 << 28
MAX_DEPTH = 32
MAX_FIELDS = 10_000


def bounded_lines(text: IO[str], name: object) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise JobError(
                f"{name}, line {number}: over {MAX_LINE_CHARACTERS:,} characters; save it with a row on each line"
            )
        yield line


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for nested in level for item in (nested.values() if isinstance(nested, dict) else nested))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def check_schema(schema: pa.Schema, name: object) -> None:
    level, count = [(column.name, column.type) for column in schema], 0
    for _ in range(MAX_DEPTH):
        if (count := count + len(level)) > MAX_FIELDS:
            raise JobError(
                f"{name} has over {MAX_FIELDS:,} fields, nested ones included (the last in '{level[-1][0]}'); "
                "store an object whose keys vary from row to row as JSON text"
            )
        level = [(column, kind.field(index).type) for column, kind in level for index in range(kind.num_fields)]
    if level:
        raise JobError(f"{name}: the column '{level[0][0]}' is nested over {MAX_DEPTH} deep; store it as JSON text")
