"""How large and how deep a row may be. docs/input.md states these."""

from collections.abc import Iterator
from typing import IO, Any

from pipeline.errors import JobError

MAX_LINE_CHARACTERS = 1 << 28
MAX_DEPTH = 32
MAX_FIELDS = 10_000
MAX_SPARSE_FIELDS = 1_000  # where most rows lack most of them
MAX_EMPTY_COLUMNS = 100  # between the filled ones of a sheet


def bounded_lines(text: IO[str], name: object, first_number: int = 1) -> Iterator[str]:
    number = first_number - 1
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise JobError(
                f"{name}, line {number}: over {MAX_LINE_CHARACTERS:,} characters; save it with a row on each line"
            )
        yield line.removeprefix("\ufeff") if number == 1 else line  # which the codec `utf-8` leaves in


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for nested in level for item in (nested.values() if isinstance(nested, dict) else nested))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def too_many_columns(name: object) -> JobError:
    return JobError(
        f"{name} has over {MAX_FIELDS:,} columns, or over {MAX_SPARSE_FIELDS:,} that few rows share; "
        "put keys that vary from row to row in an object under one key"
    )
