"""JSON and YAML text as values, within a job's limits."""

import json
from typing import Any

import yaml

from pipeline.spec.limits import MAX_DIGITS, check_size, too_deep, too_many_digits


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would keep only the last of two equal keys, silently."""
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value == "choices" and isinstance(value, yaml.SequenceNode):  # [yes, no, 007] are labels
                    for item in (item for item in value.value if isinstance(item, yaml.ScalarNode)):
                        item.tag = "tag:yaml.org,2002:str"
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
