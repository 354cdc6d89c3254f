"""How large a job may be, wherever it comes from. docs/job-file.md states these limits."""

from typing import Any

import yaml

from pipeline.errors import JobError

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 20_000_000
MAX_DIGITS = 100
TOO_LARGE_A_NUMBER = 10**MAX_DIGITS


def check_size(value: Any, what: str) -> None:
    """Takes plain values, or YAML's nodes. A part counts each time that it is used, as it will be copied so often."""
    level, num_values, num_characters = [value], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            content = item.value if isinstance(item, yaml.Node) else item
            if isinstance(content, str):
                num_characters += len(content)
            elif isinstance(content, int) and abs(content) >= TOO_LARGE_A_NUMBER:
                raise too_many_digits(what)
            elif isinstance(item, yaml.MappingNode):
                below += (node for pair in content for node in pair)
            elif isinstance(content, dict):
                below += (*content, *content.values())
            elif isinstance(content, list | tuple | set):
                below += content
            if num_values + len(below) > MAX_VALUES:
                raise JobError(f"{what} is over the limit of {MAX_VALUES:,} values, counting each use of an alias")
        if num_characters > MAX_CHARACTERS:
            raise JobError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters")
        if not below:
            return
        level, num_values = below, num_values + len(below)
    raise too_deep(what)


def too_deep(what: str) -> JobError:
    return JobError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels; flatten it")


def too_many_digits(what: str) -> JobError:
    return JobError(f"{what} has a number over the limit of {MAX_DIGITS} digits; if it is text, put it in quotes")
