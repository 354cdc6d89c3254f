"""The two ways in which a call's arguments are written: as a JSON object, or one by one."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from jobs.structured.schema import resolve_reference
from jobs.tools.grammar import LarkWriter, loosely, unexpected

WORDS = {"True": "true", "False": "false", "None": "null"}
DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}
TOKENS = r"""(?P<python>'(?:\\.|[^'\\])*')|"(?:\\.|[^"\\])*"|(?P<key>[\w.$-]+)(?=\s*:)|[\w.+-]+|\S"""
_DECODER = json.JSONDecoder(strict=False)  # a line break inside a string can mean only one thing
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
TEXT_TYPES = ("string", "str")  # datasets of tools often give Python's names
MAX_DEPTH = 4  # of references and unions that are followed

Schema = dict[str, Any]


def read_json(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """JSON, or what templates write in its place: Python's literals, bare keys, and raw strings within `quote`."""
    raw_string = rf"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}" if quote else "(?P<raw>(?!))"
    parts, depth = [], 0
    for token in re.compile(f"{raw_string}|{TOKENS}", re.DOTALL).finditer(text, start):
        parts.append(_as_json(token))
        depth += DEPTHS.get(token[0], 0)
        if depth <= 0:
            return _DECODER.decode(" ".join(parts)), token.end()
    raise ValueError("a value is not complete")


def _as_json(token: re.Match[str]) -> str:
    if token.lastgroup in ("raw", "key"):
        return json.dumps(token[token.lastgroup])
    if token.lastgroup == "python":
        try:
            return json.dumps(ast.literal_eval(token[0].replace("\n", "\\n")))
        except SyntaxError as error:
            raise ValueError(error.msg) from None
    return WORDS.get(token[0], token[0])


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


class JsonArguments:
    def read(self, text: str, start: int, parameters: Schema) -> tuple[Any, int]:
        return read_json(text, start)

    def rule(self, parameters: Schema, lark: LarkWriter) -> str:
        return lark.json(parameters)


class Marks(NamedTuple):
    opening: str  # from the key to the value
    closing: str


@dataclass(frozen=True)
class ListedArguments:
    """Such as `<parameter=town>Oslo</parameter>`, `town="Oslo", days=2` or `town:<|"|>Oslo<|"|>`."""

    before_key: str
    around_text: Marks | None  # None where a string is a quoted literal, like any other value
    around_value: Marks
    separator: str
    end: str  # the first piece of what follows the last one

    def read(self, text: str, start: int, parameters: Schema) -> tuple[Any, int]:
        openings = [loosely(marks.opening).pattern for marks in (self.around_text, self.around_value) if marks]
        key_pattern = re.compile(
            rf"(?:{loosely(self.separator).pattern})?{loosely(self.before_key).pattern}\s*"
            rf"(?P<key>[^\n<>=]+?)(?={'|'.join(openings)})"
        )
        arguments: dict[str, Any] = {}
        while not loosely(self.end).match(text, start):
            if not (found := key_pattern.match(text, start)):
                raise unexpected(f"an argument or {self.end!r}", text, start)
            if (key := found["key"]) in arguments:
                raise ValueError(f"the argument '{key}' is given twice")
            options = alternatives(properties_of(parameters).get(key), parameters)
            arguments[key], start = self._read_value(text, found.end(), options)
        return arguments, start

    def _read_value(self, text: str, start: int, options: list[Schema]) -> tuple[Any, int]:
        if self.around_text and (opened := loosely(self.around_text.opening).match(text, start)):
            opening, closing = self.around_text
            if (end := text.find(closing.strip(), opened.end())) < 0:
                raise unexpected(repr(closing.strip()), text, len(text))
            # Only the format's own line breaks are dropped: code keeps its indentation.
            raw = text[opened.end() : end].removeprefix(opening[len(opening.rstrip()) :])
            raw = raw.removesuffix(closing[: -len(closing.lstrip())])
            return _typed(raw, options) if self._is_untyped else raw, end + len(closing.strip())
        opened = loosely(self.around_value.opening).match(text, start)
        assert opened
        value, end = read_literal(text, opened.end(), self._quote)
        if not (closed := loosely(self.around_value.closing).match(text, end)):
            raise unexpected(repr(self.around_value.closing.strip()), text, end)
        return value, closed.end()

    @property
    def _is_untyped(self) -> bool:
        """Whether 7 and "7" look the same."""
        return self.around_text == self.around_value

    @property
    def _quote(self) -> str:
        """Of strings inside lists and objects, if the format has its own."""
        marks = self.around_text
        return marks.closing if marks and marks.opening.endswith(marks.closing) else ""

    def rule(self, parameters: Schema, lark: LarkWriter) -> str:
        """In the schema's order. It is built from the end: `first` has no separator before it, and `rest` has."""
        required = resolved(parameters, parameters).get("required", ())
        first = rest = lark.literal("")
        for key, schema in reversed((properties_of(parameters) | _undeclared(required, parameters)).items()):
            values = [self._value_rule(option, parameters, lark) for option in alternatives(schema, parameters)]
            argument = lark.rule(f"{lark.literal(self.before_key + key)} ({' | '.join(values)}) {rest}")
            following = f"{lark.literal(self.separator)} {argument}"
            first = lark.rule(argument if key in required else f"{argument} | {first}")
            rest = lark.rule(following if key in required else f"{following} | {rest}")
        return first

    def _value_rule(self, schema: Schema, parameters: Schema, lark: LarkWriter) -> str:
        if self.around_text and (schema.get("type") == "string" or ("type" not in schema and self._is_untyped)):
            opening, closing = self.around_text
            if "const" in schema:
                return lark.literal(opening + schema["const"] + closing)
            text = lark.text_until(closing, schema.get("minLength", 0), schema.get("maxLength"))
            return f"{lark.literal(opening)} {text}"
        opening, closing = self.around_value
        return f"{lark.literal(opening)} {lark.json(standing_alone(schema, parameters))} {lark.literal(closing)}"


def _undeclared(required: list[str], parameters: Schema) -> dict[str, Schema]:
    return {key: {} for key in required if key not in properties_of(parameters)}


def _typed(raw: str, options: list[Schema]) -> Any:
    """The value that the text spells, unless its parameter takes the text and not that value."""
    try:
        value, end = read_literal(raw, 0)
    except ValueError:
        return raw
    if raw[end:].strip() or isinstance(value, str) or any(option.get("const") == raw for option in options):
        return raw
    types = [option.get("type") for option in options]
    takes_text = any(name in TEXT_TYPES for name in types)
    takes_value = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
    return value if takes_value or not takes_text else raw
