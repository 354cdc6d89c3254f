"""Refuses the parts of a JSON schema that nothing would enforce."""

from collections.abc import Collection, Iterator
from typing import Any

import jsonschema

from pipeline.errors import JobError, suggestion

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


def check_keywords(schema: dict[str, Any], validated: Collection[str]) -> None:
    known = {*validated, *ANNOTATIONS, *READ_BY_OTHERS}
    formats = GUIDED_FORMATS | set(jsonschema.FormatChecker.checkers)
    for subschema in _schemas_in(schema):
        if unknown := [name for name in subschema if name not in known and (name == "x-guidance" or name[:2] != "x-")]:
            raise JobError(f"the keyword '{unknown[0]}' cannot be enforced{suggestion(unknown[0], known)}; remove it")
        if "format" in subschema and subschema["format"] not in formats:
            listed = ", ".join(sorted(formats))
            raise JobError(f"the format '{subschema['format']}' cannot be enforced; use pattern or one of {listed}")
        if not str(subschema.get("$ref", "#")).startswith("#"):
            raise JobError(f"$ref '{subschema['$ref']}' is outside the schema; copy it into $defs")


def patterns_in(schema: dict[str, Any]) -> list[str]:
    patterns = []
    for subschema in _schemas_in(schema):
        patterns += subschema.get("patternProperties", ())
        if "pattern" in subschema:
            patterns.append(subschema["pattern"])
    return list(dict.fromkeys(patterns))


def _schemas_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _schemas_in(item)
    elif isinstance(value, dict):
        yield value
        for name, inner in value.items():
            if name in HOLD_SCHEMAS or (name in HOLD_NAMED_SCHEMAS and isinstance(inner, dict)):
                yield from _schemas_in(inner if name in HOLD_SCHEMAS else list(inner.values()))
