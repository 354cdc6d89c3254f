"""Reads a JSON schema: the Arrow type of what it allows, and the parts that nothing would enforce."""

import copy
import difflib
import json
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any
from urllib.parse import unquote

import jsonschema
import pyarrow as pa
import regex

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
WHOLE_PATTERN = "x-whole-pattern"  # beside a `pattern` that has lost its lookarounds
# Escapes and character classes match first, so that a parenthesis in them opens no group.
LOOKAROUND = regex.compile(
    r"(?P<atom>\\.|\[\^?\]?(?:\\.|[^\]\\])*\])(*SKIP)(*FAIL)"
    r"|\(\?<?[=!](?P<inside>(?:(?&atom)|[^()\\\[]|\((?&inside)\))*+)\)"
)
SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
MAX_DEPTH = 24
MAX_PARTS = 100_000


def check_keywords(schema: dict[str, Any], validated: Collection[str]) -> list[str]:
    """Names the unknown annotations, which are ignored. Raises `JobError` for a constraint that would be."""
    known = {*validated, *ANNOTATIONS, *READ_BY_OTHERS}
    formats = GUIDED_FORMATS | set(jsonschema.FormatChecker.checkers)
    ignored = []
    for subschema in schemas_in(schema):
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


def without_lookarounds(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance refuses them. The rest of a pattern allows no less, so it steers, and the whole is checked after."""
    schema = copy.deepcopy(schema)
    for subschema in schemas_in(schema):
        if isinstance(pattern := subschema.get("pattern"), str) and (rest := LOOKAROUND.sub("", pattern)) != pattern:
            subschema |= {"pattern": rest, WHOLE_PATTERN: pattern}
    return schema


def _refuse_constraint(name: str) -> None:
    if name in CONSTRAINTS:
        raise JobError(f"the keyword '{name}' belongs to another draft; name that one in $schema, or remove it")
    nearest = difflib.get_close_matches(name, CONSTRAINTS, n=1, cutoff=MIN_SIMILARITY_OF_A_SLIP)
    if nearest and name[0].isalpha():  # "@type" is no slip
        raise JobError(
            f"the keyword '{name}' cannot be enforced (did you mean '{nearest[0]}'?); "
            f"if it is an annotation, call it 'x-{name}'"
        )


def schemas_in(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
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


@dataclass(frozen=True)
class Shape:
    kind: str  # a JSON type, or "any"
    parts: tuple[tuple[str, "Shape"], ...] = ()  # an object's fields, or an array's one item

    @property
    def arrow(self) -> pa.DataType:
        if self.kind == "object":
            return pa.struct([(name, shape.arrow) for name, shape in self.parts])
        return pa.list_(self.parts[0][1].arrow) if self.kind == "array" else SCALARS.get(self.kind, pa.string())

    def convert(self, value: Any, path: str = "$") -> Any:
        """Raises `OverflowError` for a number that its column cannot hold."""
        if value is None or self.kind in ("string", "boolean"):
            return value
        if self.kind == "object":
            return {name: shape.convert(value.get(name), f"{path}.{name}") for name, shape in self.parts}
        if self.kind == "array":
            return [self.parts[0][1].convert(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if self.kind == "integer" and not -(2**63) <= value < 2**63:
            raise OverflowError(
                f"the integer at {path} does not fit 64 bits; in the schema, make it a string with the pattern ^[0-9]+$"
            )
        if self.kind in ("integer", "number"):
            return int(value) if self.kind == "integer" else float(value)
        return json.dumps(value, ensure_ascii=False)


ANY, NULL = Shape("any"), Shape("null")


def shape_of(root: dict[str, Any]) -> Shape:
    parts_seen = count(1)

    def walk(schema: Any, inside: tuple[int, ...]) -> Shape:
        if next(parts_seen) > MAX_PARTS:
            raise JobError(f"it is over the limit of {MAX_PARTS:,} parts, counting each use of a $ref")
        if not isinstance(schema, dict) or id(schema) in inside or len(inside) > MAX_DEPTH:
            return ANY
        inside = (*inside, id(schema))
        if "enum" in schema or "const" in schema:
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            return reduce(_either, (Shape(KINDS.get(type(value), "any")) for value in values), NULL)
        if "$ref" in schema:
            return walk(resolve_reference(root, schema["$ref"]), inside)
        if (options := schema.get("anyOf") or schema.get("oneOf")) and "properties" not in schema:
            typed = (
                option | {"type": schema["type"]} if "type" in schema and isinstance(option, dict) else option
                for option in options
            )
            return reduce(_either, (walk(option, inside) for option in typed), NULL)
        if len(schema.get("allOf", ())) == 1 and "type" not in schema:
            return walk(schema["allOf"][0], inside)
        kinds = schema.get("type", "any")
        return reduce(
            _either, (of_kind(kind, schema, inside) for kind in (kinds if isinstance(kinds, list) else [kinds])), NULL
        )

    def of_kind(kind: str, schema: dict[str, Any], inside: tuple[int, ...]) -> Shape:
        if kind == "object":
            fields = tuple((name, walk(member, inside)) for name, member in schema.get("properties", {}).items())
            return Shape(kind, fields) if fields and "allOf" not in schema else ANY
        if kind == "array":
            items = [*schema.get("prefixItems", ()), schema.get("items", True)]
            return Shape(
                kind, (("", reduce(_either, (walk(item, inside) for item in items if item is not False), NULL)),)
            )
        return Shape(kind)

    return walk(root, ())


def _either(first: Shape, second: Shape) -> Shape:
    if NULL in (first, second) or first == second:
        return second if first == NULL else first
    if {first.kind, second.kind} == {"integer", "number"}:
        return Shape("number")
    if first.kind != second.kind:
        return ANY
    parts = dict(first.parts)
    for name, shape in second.parts:
        parts[name] = _either(parts.get(name, NULL), shape)
    return Shape(first.kind, tuple(parts.items()))


def resolve_reference(root: Any, pointer: str) -> Any:
    try:
        for step in unquote(pointer).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return True
    return root if pointer == "#" or pointer.startswith("#/") else True
