"""Checks a constraint before the job, and every answer against it afterwards."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import jsonschema
from llguidance import LLMatcher, LLTokenizer

from jobs.structured.schema import ANY, Shape, check_keywords, shape_of, without_lookarounds
from jobs.structured.validation import schema_fault
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.spec.decoding import DecodingSpec
from workers.protocol.requests import Grammar, Sample
from workers.sampling.grammar import compile_grammar

log = logging.getLogger("shardgen")

MAX_NOTICES = 10  # every row may have a schema of its own
CUT_OFF = "the answer was cut off before it was complete; raise decoding.max_new_tokens"
ENDED_EARLY = "the answer ended before it was complete: at a stop string, or where its grammar had no way to go on"


class Notices:
    """Logs each notice once."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._shown and len(self._shown) < MAX_NOTICES:
                self._shown.add(notice)
                log.warning("%s", notice)


def grammar_of(spec: DecodingSpec) -> Grammar | None:
    if isinstance(schema := spec.json_schema, dict):
        # To the letter, `properties` alone would allow any value that is not an object.
        typed = {"type": "object", **schema} if "properties" in schema else schema
        return Grammar("json", json.dumps(without_lookarounds(typed)))
    return None if spec.regex is None else Grammar("regex", spec.regex)


class Constraint:
    def __init__(self, grammar: Grammar, key: str | None = None) -> None:
        """Raises `JobError` if it is not valid, or cannot be enforced. Messages call it `key`."""
        self._grammar = grammar
        self.shape: Shape | None = None
        key = key or ("decoding.regex" if grammar.kind == "regex" else "decoding.json_schema")
        ignored = []
        try:
            if grammar.kind == "json":
                schema = json.loads(grammar.source)
                ignored = _check_schema(schema)
                self.shape = shape_of(schema)
            is_wrong, messages = LLMatcher.validate_grammar_with_warnings(compile_grammar(grammar))
        except (ValueError, OverflowError, RecursionError) as error:
            raise JobError(f"{key}: {first_line(error)}") from None
        if is_wrong:
            raise JobError(f"{key} cannot be enforced: {on_one_line(messages[0])}")
        self.unguided = [message for message in messages if not _is_of_ignored_format(message, ignored)]
        self.notices = [f"{key}: {part} is ignored" for part in ignored]
        self.notices += (
            f"{key}: {message}. Answers are checked afterwards, and may become error rows" for message in self.unguided
        )

    def parse(self, sample: Sample) -> Any:
        """The answer's value in its column's type. Raises `BadRowError` if it is not valid."""
        is_cut_off = sample.finish_reason == "length"
        incomplete = BadRowError(CUT_OFF if is_cut_off else ENDED_EARLY, "invalid_output")
        if self.shape is None:
            if not self._matches(sample.text):
                raise incomplete
            return None
        try:
            value = json.loads(sample.text)
            if is_cut_off and not isinstance(value, dict | list | str):  # more digits may have followed
                raise incomplete
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            if fault := self.schema_fault(sample.text):
                raise BadRowError(fault, "invalid_output")
            return self.shape.convert(value)
        except json.JSONDecodeError:
            raise incomplete from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadRowError(
                CUT_OFF if is_cut_off else f"the answer cannot be stored: {error}", "invalid_output"
            ) from None

    def schema_fault(self, text: str) -> str | None:
        """How some JSON breaks the schema. Raises `BadRowError` if that takes too long to tell."""
        return schema_fault(self._grammar.source, text)

    def _matches(self, text: str) -> bool:
        """By llguidance, as in the engine: Python reads some patterns differently, and may take for ever."""
        matcher = self._byte_matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    @cached_property
    def _byte_matcher(self) -> LLMatcher:
        return LLMatcher(LLTokenizer("byte"), compile_grammar(self._grammar), log_level=0)


constraint_for = lru_cache(1024)(Constraint)


def on_one_line(grammar_error: str) -> str:
    return " ".join(grammar_error.replace("error:", "").split())[:300]


def _check_schema(schema: Any) -> list[str]:
    """Returns what is ignored of it."""
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise JobError(f"not a valid schema at {error.json_path}: {error.message}") from None
    return check_keywords(schema, kind.VALIDATORS)


def _is_of_ignored_format(warning: str, ignored: list[str]) -> bool:
    found = re.match(r"Unknown format: (\S+)", warning)
    return found is not None and f"the unknown format '{found[1]}'" in ignored


def field_kinds(spec: DecodingSpec) -> dict[tuple[str, ...], str]:
    """The JSON type of all that is not an object, by its path through those."""
    grammar = grammar_of(spec)
    assert grammar
    return dict(_fields(constraint_for(grammar).shape or ANY, ()))


def _fields(shape: Shape, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if shape.kind != "object":
        yield path, shape.kind
        return
    for name, member in shape.parts:
        yield from _fields(member, (*path, name))
