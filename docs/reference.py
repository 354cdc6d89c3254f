"""Writes the reference of job keys, and a JSON Schema for editors, from the models in pipeline/spec."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from pipeline.spec.job import Job
from pipeline.spec.section import MAX_COUNT, Section, as_list

Schema = dict[str, Any]

INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings in pipeline/spec. Edit those. -->
# Job keys

This page lists every key of a job. [The job file](job-file.md) explains how to write one.
A key that takes a list of texts also takes a single text.
"""
TYPE_NAMES = {"string": "text", "object": "mapping", "array": "list"}


class AsWritten(GenerateJsonSchema):
    """The schema of what a job file may say, which is more than the models hold once they have converted it."""

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # as in `choices: [1, 2, 3]`

    def function_before_schema(self, schema: Any) -> Schema:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return {"anyOf": [*inner.get("anyOf", [inner]), {"type": "string"}]}
        return inner

    def model_schema(self, schema: Any) -> Schema:
        section = super().model_schema(schema)
        for name, key in section["properties"].items():
            key["description"] = re.sub(r"\[(.+?)\]\((.+?)\)", r"\1 (docs/\2)", _description(schema["cls"], name))
        return section

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    schema = Job.model_json_schema(schema_generator=AsWritten)
    for section in (schema, *schema["$defs"].values()):
        for note in ("title", "description"):  # a class's name and docstring are for programmers
            section.pop(note, None)
        for name, key in section.get("properties", {}).items():
            if section is schema and name != "task":  # a heading with nothing under it is null
                key.pop("default")
                forms = {form: key.pop(form) for form in list(key) if form != "description"}
                key["anyOf"] = [forms, {"type": "null"}]
            if name == "choices":  # `[true, false]` are labels
                key["anyOf"][0]["items"]["type"].append("boolean")
    return json.dumps({"$schema": AsWritten.schema_dialect, "title": "shardgen job"} | schema, indent=1) + "\n"


def keys_page() -> str:
    return "\n".join([INTRODUCTION, *_section(Job, "", {}), ""])


def _section(model: type[BaseModel], path: str, homes: dict[tuple[str, str], str]) -> Iterator[str]:
    """Its table, and then the sections inside it. `homes` has where each key was first described."""
    properties = model.model_json_schema()["properties"]
    shared: dict[str, list[str]] = {}
    yield "| Key | Type | Default | Description |\n| --- | --- | --- | --- |"
    for name, field in _own_keys_first(model):
        description = _description(model, name)
        if (home := homes.setdefault((name, description), path)) != path:
            shared.setdefault(home, []).append(f"`{name}`")
        elif _inner(field.annotation):
            yield f"| `{name}` | [section](#{(path + name).replace('.', '')}) | | {_first_sentence(description)} |"
        else:
            kind = "size" if _is_size(field.annotation) else _type(properties[name])
            yield f"| `{name}` | {kind} | {_default(field)} | {description} |"
    for home, names in shared.items():
        yield f"\nIt also takes these keys of [`{home[:-1]}`](#{home[:-1]}): {', '.join(names)}."
    for name, field in _own_keys_first(model):
        if inner := _inner(field.annotation):
            yield f"\n{'###' if path else '##'} {path}{name}\n\n{_description(model, name)}\n"
            yield from _section(inner, f"{path}{name}.", homes)


def _own_keys_first(model: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    declared = [name for kind in model.__mro__ for name in vars(kind).get("__annotations__", ())]
    return sorted(model.model_fields.items(), key=lambda key: (not key[1].is_required(), declared.index(key[0])))


def _inner(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_inner, get_args(annotation))), None)


def _is_size(annotation: Any) -> bool:
    return annotation is ByteSize or any(map(_is_size, get_args(annotation)))


def _type(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(_type(form) for form in schema["anyOf"] if form.get("type") != "null"))
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_literal, schema.get("enum") or [schema["const"]]))
    kind = TYPE_NAMES.get(schema["type"], schema["type"])
    if "minimum" in schema and schema.get("maximum", MAX_COUNT) < MAX_COUNT:
        return f"{kind} from {schema['minimum']:,} to {schema['maximum']:,}"
    bounds = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    # Larger bounds only keep the arithmetic from overflowing.
    shown = [f"{sign} {schema[name]:,}" for name, sign in bounds.items() if schema.get(name, MAX_COUNT) < MAX_COUNT]
    return f"{kind} {' and '.join(shown)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, ByteSize):
        return f"`{field.default.human_readable().replace('.0', '')}`"
    return "" if field.default in (None, "", [], {}) else _literal(field.default)


def _literal(value: Any) -> str:
    return f"`{value if isinstance(value, str) and value.strip() else json.dumps(value)}`"


def _first_sentence(description: str) -> str:
    return re.split(r"(?<=\.) ", description)[0]


def _description(model: type[BaseModel], key: str) -> str:
    """The docstring under a key, on one line. pydantic could read them too, but would at every import."""
    declaring = next(kind for kind in model.__mro__ if key in inspect.get_annotations(kind))
    if key not in (docstrings := _docstrings(declaring)):
        raise ValueError(f"the key '{key}' of {declaring.__name__} needs a docstring")
    return " ".join(docstrings[key].split())


@cache
def _docstrings(model: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[key] = text
    return docstrings


GENERATED = {
    Path(__file__).with_name("job-keys.md"): keys_page,
    Path(__file__).with_name("job.schema.json"): json_schema,
}

if __name__ == "__main__":
    for file, write in GENERATED.items():
        file.write_text(write(), encoding="utf-8")
