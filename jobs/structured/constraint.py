"""Checks a constraint before the job, and every answer against it afterwards."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jsonschema
from llguidance import LLMatcher

from jobs.structured.keywords import check_keywords, patterns_in
from jobs.structured.shapes import Shape, shape_of
from jobs.structured.validation import matches, schema_fault
from jobs.timed import MAX_SECONDS, TimeLimitError, map_timed
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.spec.decoding import DecodingSpec
from workers.messages import Grammar, Sample
from workers.sampling.grammar import compile_grammar

CUT_OFF = "the answer was cut off before it was complete; raise decoding.max_new_tokens"
MAX_UNTIMED_REFERENCES = 16  # a check's time can double with every two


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
        self._patterns = [grammar.source]
        key = "decoding.regex" if grammar.kind == "regex" else "decoding.json_schema"
        try:
            if grammar.kind == "json":
                schema = _checked_schema(grammar.source)
                self.shape, self._patterns = shape_of(schema), patterns_in(schema)
            is_wrong, self.unguided = LLMatcher.validate_grammar_with_warnings(compile_grammar(grammar))
        except (ValueError, OverflowError, RecursionError) as error:
            raise JobError(f"{key}: {first_line(error)}") from None
        if is_wrong:
            raise JobError(
                f"{key} cannot be enforced: {' '.join(self.unguided[0].replace('error:', '').split())[:300]}"
            )

    def parse(self, sample: Sample) -> Any:
        """The answer's value in its column's type. Raises `BadRowError` if it is not valid."""
        is_cut_off = sample.finish_reason == "length"
        if self.shape is None:
            if is_cut_off and not self._check(matches, sample.text):
                raise BadRowError(CUT_OFF, "invalid_output")
            return None
        try:
            value = json.loads(sample.text)
            if is_cut_off and not isinstance(value, dict | list | str):  # more digits may have followed
                raise ValueError
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            if fault := self._check(schema_fault, sample.text):
                raise BadRowError(fault, "invalid_output")
            return self.shape.convert(value)
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadRowError(
                CUT_OFF if is_cut_off else f"the answer cannot be stored: {error}", "invalid_output"
            ) from None

    def _check(self, function: Callable[[str, str], Any], text: str) -> Any:
        if not self._patterns and self._grammar.source.count('"$ref"') <= MAX_UNTIMED_REFERENCES:
            return function(self._grammar.source, text)
        try:
            return map_timed(function, self._grammar.source, [text])[0]
        except TimeLimitError:
            patterns = " or ".join(f"the pattern '{pattern}'" for pattern in self._patterns) or "the schema"
            raise BadRowError(
                f"checking the answer takes longer than the limit of {MAX_SECONDS} s; simplify {patterns}",
                "invalid_output",
            ) from None


constraint_for = lru_cache(1024)(Constraint)


def _checked_schema(source: str) -> Any:
    schema = json.loads(source)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise JobError(f"not a valid schema at {error.json_path}: {error.message}") from None
    check_keywords(schema, kind.VALIDATORS)
    return schema
