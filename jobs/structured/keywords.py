"""Finds the parts of a JSON schema that nothing would enforce."""

import difflib
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import jsonschema

from jobs.structured.shapes import resolve_reference
from pipeline.errors import JobError

HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames", "not"),
    *("additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "if", "then", "else"),
}
HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$defs", "definitions", "title"),
    *("description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
}
READ_BY_OTHERS = {"then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"}
# llguidance enforces these; the validator checks the ones that it knows, too.
GUIDED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Under any draft. One of these, or a slip of the pen for one, was meant to constrain the answer.
CONSTRAINTS = {*jsonschema.Draft4Validator.VALIDATORS, *jsonschema.Draft202012Validator.VALIDATORS}
MIN_SIMILARITY_OF_A_SLIP = 0.85


def check_keywords(schema: dict[str, Any], validated: Collection[str]) -> list[str]:
    """Names the unknown annotations, which are ignored. Raises `JobError` for a constraint that would be."""
    known = {*validated, *ANNOTATIONS, *READ_BY_OTHERS}
    formats = GUIDED_FORMATS | set(jsonschema.FormatChecker.checkers)
    ignored = []
    for subschema in _schemas_in(schema):
        for name in subschema:
            if name == "x-guidance":
                raise JobError("the keyword 'x-guidance' cannot be enforced; remove it")
            if name not in known and not name.startswith("x-"):
                _refuse_constraint(name)
                ignored.append(f"the unknown keyword '{name}'")
        if "format" in subschema and str(subschema["format"]) not in formats:
            ignored.append(f"the unknown format '{subschema['format']}'")
        if not str(subschema.get("$ref", "#")).startswith("#"):
            raise JobError(f"$ref '{subschema['$ref']}' is outside the schema; copy it into $defs")
    return list(dict.fromkeys(ignored))


def _refuse_constraint(name: str) -> None:
    if name in CONSTRAINTS:
        raise JobError(f"the keyword '{name}' belongs to another draft; name that one in $schema, or remove it")
    nearest = difflib.get_close_matches(name, CONSTRAINTS, n=1, cutoff=MIN_SIMILARITY_OF_A_SLIP)
    if nearest and name[0].isalpha():  # "@type" is no slip
        raise JobError(
            f"the keyword '{name}' cannot be enforced (did you mean '{nearest[0]}'?); "
            f"if it is an annotation, call it 'x-{name}'"
        )


def patterns_in(schema: dict[str, Any]) -> list[str]:
    patterns = []
    for subschema in _schemas_in(schema):
        patterns += subschema.get("patternProperties", ())
        if "pattern" in subschema:
            patterns.append(subschema["pattern"])
    return list(dict.fromkeys(patterns))


def _schemas_in(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each once. A $ref may point into an annotation, such as OpenAPI's `components`."""
    seen = set()
    waiting: deque[Any] = deque([root])
    while waiting:
        value = waiting.popleft()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            yield value
            for name, inner in value.items():
                if name in HOLD_SCHEMAS:
                    waiting.append(inner)
                elif name in HOLD_NAMED_SCHEMAS and isinstance(inner, dict):
                    waiting += inner.values()
                elif name == "$ref":
                    waiting.append(resolve_reference(root, str(inner)))
