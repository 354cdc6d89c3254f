"""The Arrow type of what a JSON schema allows. What has no one type is kept as JSON text."""

import json
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from pipeline.errors import JobError

SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
MAX_DEPTH = 24
MAX_PARTS = 100_000


@dataclass(frozen=True)
class Shape:
    kind: str  # a JSON type, or "any"
    parts: tuple[tuple[str, "Shape"], ...] = ()  # an object's fields, or an array's one item

    @property
    def arrow(self) -> pa.DataType:
        if self.kind == "object":
            return pa.struct([(name, shape.arrow) for name, shape in self.parts])
        return pa.list_(self.parts[0][1].arrow) if self.kind == "array" else SCALARS.get(self.kind, pa.string())

    def convert(self, value: Any) -> Any:
        """Raises `OverflowError` for a number that its column cannot hold."""
        if value is None or self.kind in ("string", "boolean"):
            return value
        if self.kind == "object":
            return {name: shape.convert(value.get(name)) for name, shape in self.parts}
        if self.kind == "array":
            return [self.parts[0][1].convert(item) for item in value]
        if self.kind == "integer" and not -(2**63) <= value < 2**63:
            raise OverflowError("an integer does not fit 64 bits")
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
