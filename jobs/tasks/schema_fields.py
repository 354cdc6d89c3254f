"""The fields of a schema's answers, which can be scored one by one."""

from collections.abc import Iterator

from jobs.structured.constraint import constraint_for, grammar_of
from jobs.structured.shapes import ANY, Shape
from pipeline.spec.decoding import DecodingSpec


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
