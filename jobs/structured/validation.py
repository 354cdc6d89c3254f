"""Whether an answer follows its constraint. These may run in the helper process of `jobs.timed`."""

import json
import re
from functools import lru_cache
from typing import Any

import jsonschema
import referencing


@lru_cache(1024)
def _validator(source: str) -> Any:
    schema = json.loads(source)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # With a registry of its own, the validator fetches nothing.
    return kind(schema, format_checker=jsonschema.FormatChecker(), registry=referencing.Registry())


def schema_fault(source: str, text: str) -> str | None:
    if wrong := jsonschema.exceptions.best_match(_validator(source).iter_errors(json.loads(text))):
        return f"the answer breaks '{wrong.validator}' at {wrong.json_path}: {wrong.message[:200]}"
    return None


def matches(pattern: str, text: str) -> bool:
    try:
        return re.fullmatch(pattern, text) is not None
    except (re.error, OverflowError):  # llguidance's syntax is Rust's, which has more
        return False
