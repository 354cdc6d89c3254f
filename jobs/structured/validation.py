"""Whether a value follows its schema. This may run in the helper process of `jobs.timed`."""

import json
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
