"""What a tool's schema says of its arguments, for formats that write them one by one."""

from typing import Any

from jobs.structured.shapes import resolve_reference

Schema = dict[str, Any]

TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
MAX_DEPTH = 4


def properties_of(parameters: Schema) -> dict[str, Any]:
    properties = resolved(parameters, parameters).get("properties")
    return properties if isinstance(properties, dict) else {}


def resolved(schema: Any, root: Schema) -> Schema:
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, dict) or "$ref" not in schema:
            break
        schema = resolve_reference(root, str(schema["$ref"]))
    return schema if isinstance(schema, dict) else {}


def alternatives(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Schemas of one type each, or of none if any will do. A value follows one of them."""
    schema = resolved(schema, root)
    if "enum" in schema or "const" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        return [{"type": type_of(value), "const": value} for value in values] if isinstance(values, list) else [{}]
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(options, list) and "type" not in schema and depth < MAX_DEPTH:
        return [inner for option in options for inner in alternatives(option, root, depth + 1)]
    if isinstance(types := schema.get("type"), list):
        return [schema | {"type": name} for name in types]
    return [schema]


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    moved: Schema = _with_references_moved(schema)
    if moved == schema:
        return schema
    without_id = {key: value for key, value in root.items() if key != "$id"}  # "#" would mean `root` inside it
    return moved | {"$defs": {"root": _with_references_moved(without_id)}}


def _with_references_moved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_references_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _with_references_moved(item) for key, item in value.items()}
    if isinstance(pointer := value.get("$ref"), str):
        moved["$ref"] = "#/$defs/root" + pointer.removeprefix("#")
    return moved
