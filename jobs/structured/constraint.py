"""Checks a constraint before the job, and every answer against it afterwards."""

import json
import re
from functools import lru_cache
from typing import Any

import jsonschema
import referencing
from llguidance import LLMatcher

from jobs.structured.keywords import check_keywords
from jobs.structured.shapes import Shape, shape_of
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.spec.job import DecodingSpec
from workers.messages import Grammar, Sample
from workers.sampling.grammar import compile_grammar

CUT_OFF = "the answer was cut off before it was complete; raise decoding.max_new_tokens"


def grammar_of(spec: DecodingSpec) -> Grammar | None:
    if isinstance(schema := spec.json_schema, dict):
        # To the letter, `properties` alone would allow any value that is not an object.
        typed = {"type": "object", **schema} if "properties" in schema else schema
        return Grammar("json", json.dumps(typed))
    return None if spec.regex is None else Grammar("regex", spec.regex)


class Constraint:
    def __init__(self, grammar: Grammar) -> None:
        """Raises `JobError` if it is not valid, or cannot be enforced."""
        self._grammar = grammar
        self.shape: Shape | None = None
        key = "decoding.regex" if grammar.kind == "regex" else "decoding.json_schema"
        try:
            if grammar.kind == "json":
                self._validator = _validator(schema := json.loads(grammar.source))
                self.shape = shape_of(schema)
            is_wrong, self.unguided = LLMatcher.validate_grammar_with_warnings(compile_grammar(grammar))
        except (ValueError, RecursionError) as error:
            raise JobError(f"{key}: {first_line(error)}") from None
        if is_wrong:
            raise JobError(
                f"{key} cannot be enforced: {' '.join(self.unguided[0].replace('error:', '').split())[:300]}"
            )

    def parse(self, sample: Sample) -> Any:
        """The answer's value in its column's type. Raises `BadRowError` if it is not valid."""
        is_cut_off = sample.finish_reason == "length"
        if self.shape is None:
            if is_cut_off and not _matches(self._grammar.source, sample.text):
                raise BadRowError(CUT_OFF, "invalid_output")
            return None
        try:
            value = json.loads(sample.text)
            if is_cut_off and not isinstance(value, dict | list | str):  # more digits may have followed
                raise ValueError
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            if wrong := jsonschema.exceptions.best_match(self._validator.iter_errors(value)):
                message = f"the answer breaks '{wrong.validator}' at {wrong.json_path}: {wrong.message[:200]}"
                raise BadRowError(message, "invalid_output")
            return self.shape.convert(value)
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadRowError(
                CUT_OFF if is_cut_off else f"the answer cannot be stored: {error}", "invalid_output"
            ) from None


constraint_for = lru_cache(1024)(Constraint)


def _validator(schema: dict[str, Any]) -> Any:
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise JobError(f"not a valid schema at {error.json_path}: {error.message}") from None
    check_keywords(schema, kind.VALIDATORS)
    # With a registry of its own, the validator fetches nothing.
    return kind(schema, format_checker=jsonschema.FormatChecker(), registry=referencing.Registry())


def _matches(pattern: str, text: str) -> bool:
    try:
        return re.fullmatch(pattern, text) is not None
    except re.error:  # llguidance's syntax is Rust's, which has more
        return False
