"""Checks a value against its JSON schema. jsonschema's own `re` has no time limit, so patterns go to `regex`."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema
import referencing
import regex

from jobs.structured.schema import WHOLE_PATTERN, schemas_in
from pipeline.errors import BadRowError
from pipeline.spec import scoring


def schema_fault(source: str, text: str) -> str | None:
    """How some JSON breaks the schema. Raises `BadRowError` if a pattern takes too long."""
    value = json.loads(text)
    keys = frozenset(_keys_in(value) if '"patternProperties"' in source else ())
    if wrong := jsonschema.exceptions.best_match(_validator(source, keys).iter_errors(value)):
        return f"the answer breaks '{wrong.validator}' at {wrong.json_path}: {wrong.message[:200]}"
    return None


@lru_cache(1024)
def _validator(source: str, keys: frozenset[str]) -> Any:
    schema = json.loads(source)
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    for subschema in list(schemas_in(schema)):
        subschema.pop("$schema", None)  # jsonschema would go back to the draft's own validator there
        if WHOLE_PATTERN in subschema:
            subschema["pattern"] = subschema[WHOLE_PATTERN]
        if "patternProperties" in subschema:
            subschema["patternProperties"] = _MatchedKeys(subschema["patternProperties"], keys)
    # With a registry of its own, the validator fetches nothing.
    return _with_time_limit(draft)(schema, format_checker=jsonschema.FormatChecker(), registry=referencing.Registry())


@lru_cache
def _with_time_limit(draft: Any) -> Any:
    return jsonschema.validators.extend(draft, {"pattern": _check_pattern})


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


class _MatchedKeys(dict[str, Any]):
    """`patternProperties`, with each pattern replaced by the literal keys that it matches in one answer.

    `additionalProperties` and `unevaluatedProperties` read these patterns too.
    """

    def __init__(self, schemas: dict[str, Any], keys: frozenset[str]) -> None:
        self._schemas = schemas
        for number, (pattern, schema) in enumerate(schemas.items()):
            matched = [re.escape(key) for key in sorted(keys) if _matches(pattern, key)] or ["(?!)"]
            self[rf"(?#{number})^(?:{'|'.join(matched)})\Z"] = schema

    def __missing__(self, pattern: str) -> Any:  # for a $ref
        return self._schemas[pattern]


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=scoring.MAX_PATTERN_SECONDS))
    except TimeoutError:
        raise BadRowError(
            f"checking the answer takes longer than the limit of {scoring.MAX_PATTERN_SECONDS} s; "
            f"simplify the pattern '{pattern}'",
            "invalid_output",
        ) from None


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys_in(item)
