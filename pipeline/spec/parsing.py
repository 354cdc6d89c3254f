"""JSON and YAML text as values, within a job's limits. docs/job-file.md states those."""

import json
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


def _read_as_labels(node: yaml.Node) -> None:
    """[yes, no, 007] are three texts."""
    if isinstance(node, yaml.SequenceNode):
        for item in (item for item in node.value if isinstance(item, yaml.ScalarNode)):
            item.tag = "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would keep only the last of two equal keys, silently."""
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value == "choices":
                    _read_as_labels(value)
                elif key.value.endswith(".choices") and isinstance(value, yaml.CollectionNode):  # in a sweep
                    for item in value.value:
                        _read_as_labels(item[1] if isinstance(value, yaml.MappingNode) else item)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int:
        if len(node.value) > MAX_DIGITS:
            raise too_many_digits(self.name)
        try:
            return self.construct_yaml_int(node)
        except ValueError:
            raise yaml.MarkedYAMLError(problem=f"'{node.value}' is no number", problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
# `path: 2026-01-31` is a folder, not a date.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str, what: str, *, all_text: bool = False) -> Any:
    """Raises `yaml.YAMLError` if it is not YAML. With `all_text`, no value becomes a number, a bool or null."""
    check_size(text, what)
    loader: Any = yaml.BaseLoader(text) if all_text else _Loader(text)
    loader.name = what
    try:
        node = loader.get_single_node()
    except RecursionError:
        raise too_deep(what) from None
    check_size(node, what)  # before merge keys are expanded
    return None if node is None else loader.construct_document(node)


def parse_json(text: str, what: str) -> Any:
    """Raises `json.JSONDecodeError` if it is not JSON."""

    def number(digits: str) -> int:
        if len(digits) > MAX_DIGITS:
            raise too_many_digits(what)
        return int(digits)

    check_size(text, what)
    try:
        value = json.loads(text, parse_int=number)
    except RecursionError:
        raise too_deep(what) from None
    check_size(value, what)
    return value
