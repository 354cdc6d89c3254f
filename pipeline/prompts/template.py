"""Sandboxed Jinja over a row's columns. A row's text is only ever a value, never a template."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import BadRowError, JobError, first_line, missing_column
from pipeline.prompts.prompt import is_null

WHOLE_ROW = "row"  # row["order date"] reaches a column whose name is not an identifier
FORMAT_FIELD = re.compile(r"(\\[A-Za-z]+)?\{([^{}]+)\}")  # the first group is of LaTeX, as in \boxed{answer}
DICT_ATTRIBUTES = frozenset(dir(dict))

Render = Callable[[dict[str, Any]], str]


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds a dict's item only after an exception, which is most of a loop's time."""
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _Null(jinja2.StrictUndefined):
    """A null value: templates may test it or give it a default, but it never prints as "None"."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __repr__(self) -> str:
        return "null"


class _Object(dict[str, Any]):
    """A key that it lacks is null, as in a parquet file, where every row has the keys of all."""

    __slots__ = ("_path",)

    def __init__(self, values: dict[str, Any], path: str) -> None:
        super().__init__({key: _with_nulls(value, f"{path}{key}") for key, value in values.items()})
        self._path = path

    def __missing__(self, key: str) -> _Null:
        return _Null(hint=f"'{self._path}{key}' is null")


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML."""
    return _json_encoder(indent).encode(value)


@lru_cache(16)
def _json_encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(
        ensure_ascii=False, indent=indent, default=lambda other: None if isinstance(other, _Null) else str(other)
    )


def _environment() -> _Sandbox:
    environment = _Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters["tojson"] = _to_json
    environment.tests["none"] = lambda value: value is None or isinstance(value, _Null)
    return environment


def renderer(key: str, compiled: Callable[[str], jinja2.Template], source: str, constants: dict[str, Any]) -> Render:
    """Like `Template.render`, which spends most of its time gathering the same globals again."""
    try:
        template = compiled(source)
    except (RecursionError, SyntaxError, MemoryError):  # the limits of Jinja's parser, and of Python's
        raise JobError(
            f"{key} is nested too deeply: the limits are 20 loops, and about 50 levels of anything else"
        ) from None
    except ValueError as error:
        raise JobError(f"{key}: {first_line(error).partition(';')[0]}") from None
    known, environment = {**template.globals, **constants}, template.environment
    return lambda values: "".join(
        template.root_render_func(Context(environment, known | values, None, template.blocks))
    )


class RowTemplate:
    def __init__(self, key: str, source: str, columns: list[str], constants: dict[str, Any] | None = None) -> None:
        """A column hides a constant of its name."""
        self._key = key
        environment = _environment()
        environment.globals |= constants or {}
        try:
            self._render = renderer(key, environment.from_string, source, {})
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"{key}, line {error.lineno}: {error.message}. Write a column as {{{{ name }}}}, "
                f"or as {{{{ row['its name'] }}}} if the name has spaces."
            ) from None
        self.columns = _columns_read(key, environment, source, columns)
        self._reads_whole_row = WHOLE_ROW in source
        _refuse_format_fields(key, environment.parse(source), set(columns) - set(self.columns))

    def render(self, row: dict[str, Any]) -> str:
        if self._reads_whole_row:
            whole = _Object({name: row[name] for name in self.columns if name in row}, "")
            values = {WHOLE_ROW: whole} | {name: whole[name] for name in self.columns}
        else:
            values = {name: _with_nulls(row[name], name) for name in self.columns}
        try:
            return self._render(values)
        except Exception as error:  # an expression can fail in any way
            raise BadRowError(f"{self._key} failed: {first_line(error)}") from None


class RowCondition:
    """A Jinja expression. A null is None here, so that it simply differs from any text."""

    def __init__(self, key: str, source: str, columns: list[str]) -> None:
        self._key, environment = key, _environment()
        try:
            self._evaluate = environment.compile_expression(source, undefined_to_none=False)
            self.columns = _columns_read(key, environment, f"{{{{ {source} }}}}", columns)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise JobError(
                f"{key}: {first_line(error)}. Write an expression without braces, such as team == 'bug'"
            ) from None

    def holds(self, row: dict[str, Any]) -> bool:
        values = {name: None if is_null(row[name]) else row[name] for name in self.columns}
        try:
            return bool(self._evaluate({WHOLE_ROW: values} | values))
        except Exception as error:  # an expression can fail in any way
            raise BadRowError(f"{self._key} failed: {first_line(error)}") from None


def _columns_read(key: str, environment: jinja2.Environment, source: str, columns: list[str]) -> list[str]:
    bare = environment.overlay()
    bare.globals = {}  # so that a column named `range` or `dict` is seen
    tree = bare.parse(source)
    names = meta.find_undeclared_variables(tree) - (environment.globals.keys() - set(columns))
    if WHOLE_ROW in names and WHOLE_ROW not in columns:
        whole = nodes.Name(WHOLE_ROW, "load")
        items = [
            n.arg.value for n in tree.find_all(nodes.Getitem) if n.node == whole and isinstance(n.arg, nodes.Const)
        ]
        items += [n.attr for n in tree.find_all(nodes.Getattr) if n.node == whole and not hasattr(dict, n.attr)]
        reads_others = sum(node == whole for node in tree.find_all(nodes.Name)) > len(items)
        names = (names - {WHOLE_ROW}) | set(map(str, items)) | (set(columns) if reads_others else set())
    if unknown := sorted(names - set(columns)):
        raise missing_column(key, unknown[0], columns)
    return sorted(names)


def _refuse_format_fields(key: str, tree: nodes.Template, unread_columns: set[str]) -> None:
    """`{name}` is how Python's `str.format` inserts a value. Jinja would show it to the model as it is."""
    for text in tree.find_all(nodes.TemplateData):
        for command, name in FORMAT_FIELD.findall(text.data):
            if not command and name in unread_columns:
                column = name if name.isidentifier() else f"row[{name!r}]"
                raise JobError(
                    f"{key} is Jinja: write {{{{ {column} }}}}, with two braces, to insert that column, "
                    f"or {{{{ '{{{name}}}' }}}} to keep the text as it is"
                )


def _with_nulls(value: Any, name: str) -> Any:
    if isinstance(value, str):
        return value
    if is_null(value):
        return _Null(hint=f"'{name}' is null")
    if isinstance(value, dict):
        return _Object(value, f"{name}.")
    if isinstance(value, list):
        return [_with_nulls(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return value
