"""Jinja's sandbox keeps a template from the machine's secrets. This one also keeps it from its time and memory."""

from collections.abc import Callable, Iterable
from functools import wraps
from types import BuiltinMethodType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import sync_do_join
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter, safe_range
from jinja2.utils import generate_lorem_ipsum

from pipeline.prompts.budget import (
    COSTS,
    ITEM_CHARACTERS,
    Budget,
    Cost,
    check_bits,
    check_length,
    printf_cost,
    size_of,
    widths_in,
)

REPEATING = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
BUILDING = (nodes.Add, nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict, nodes.Call)
METHODS = (BuiltinMethodType, MethodType)
DICT_ATTRIBUTES = frozenset(dir(dict))

budget = Budget()


class Sandbox(ImmutableSandboxedEnvironment):
    """Only what repeats or enlarges is checked, so plain text and columns cost nothing more."""

    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, filters: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.binop_table |= {"*": _multiply, "**": _power, "%": _modulo}
        self.globals |= {"range": _range, "lipsum": _lipsum}
        self.filters |= filters
        self.filters |= {name: _charged_filter(self.filters[name], COSTS[name]) for name in COSTS.keys() & self.filters}
        self.filters |= {"join": _join_filter, "_in_time": _in_time, "_in_size": _in_size}

    @classmethod
    def like(cls, other: jinja2.Environment) -> "Sandbox":
        """For a chat template, whose dialect transformers defines."""
        extensions = [type(extension) for extension in other.extensions.values()]
        sandbox = cls(
            other.filters, trim_blocks=other.trim_blocks, lstrip_blocks=other.lstrip_blocks, extensions=extensions
        )
        sandbox.globals = other.globals | {name: sandbox.globals[name] for name in ("range", "lipsum")}
        return sandbox

    def compile_checked(self, source: str) -> tuple[jinja2.Template, bool]:
        """Also whether any of it can run more than once."""
        budget.start()  # constants are computed while compiling
        tree = self.parse(source)
        repeating = list(tree.find_all(REPEATING))
        for block in repeating:
            _check_time_in(block)
        for node in list(tree.find_all((nodes.Assign, nodes.With, nodes.For, nodes.Call))):
            _check_sizes_in(node)
        tree.set_environment(self)
        return self.from_string(tree), bool(repeating)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, length = [], 0
        for piece in pieces:
            kept.append(piece)
            if len(piece) > ITEM_CHARACTERS:  # the time limit bounds the short ones
                length += len(piece)
                check_length(length)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds a dict's item only after an exception, which is most of a loop's time."""
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., Any] | None:
        """Jinja offers every attribute that a template reads here, to be replaced."""
        if not isinstance(value, METHODS) or not isinstance(owner := value.__self__, str | bytes | int):
            return None
        if value.__name__ == "join":
            return lambda items: value(_joinable(items, owner))
        if value.__name__ in ("format", "format_map") and isinstance(owner, str):
            return self._format_method(owner, value)
        if (cost := COSTS.get(value.__name__)) is None:
            return None

        def charged(*args: Any, **kwargs: Any) -> Any:
            budget.spend(cost(owner, (*args, *kwargs.values())))
            return _checked(value(*args, **kwargs))

        return charged

    def _format_method(self, text: str, method: Any) -> Callable[..., str]:
        def charged(*args: Any, **kwargs: Any) -> str:
            if method.__name__ == "format_map":
                result = _Formatter(self).vformat(text, (), *args)
            else:
                result = _Formatter(self).vformat(text, args, kwargs)
            if type(text) is str:
                return result
            escaping: Any = ImmutableSandboxedEnvironment.wrap_str_format(self, method)  # of text marked as safe HTML
            return escaping(*args, **kwargs)  # type: ignore[no-any-return]

        return charged


class _Formatter(SandboxedFormatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        budget.spend(size_of(value) + widths_in(format_spec))
        return format(value, format_spec)


def _check_time_in(node: Any) -> None:
    node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_in_time"), lineno=node.lineno))
    if isinstance(node, nodes.For) and node.test:
        node.test = _filtered(node.test, "_in_time")


def _check_sizes_in(node: Any) -> None:
    """A value can double again and again only by way of a name, so it is measured where it gets one."""

    def measured(value: Any) -> Any:
        return _filtered(value, "_in_size") if isinstance(value, BUILDING) or value.find(BUILDING) else value

    if isinstance(node, nodes.Assign):
        node.node = measured(node.node)
    elif isinstance(node, nodes.With):
        node.values = list(map(measured, node.values))
    elif isinstance(node, nodes.For):
        node.iter = measured(node.iter)
    else:
        node.args = list(map(measured, node.args))
        node.dyn_args = node.dyn_args and measured(node.dyn_args)
        node.dyn_kwargs = node.dyn_kwargs and measured(node.dyn_kwargs)
        for keyword in node.kwargs:
            keyword.value = measured(keyword.value)


def _filtered(value: Any, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context  # so that it is never taken for a constant
def _in_time(context: Context, value: Any) -> Any:
    budget.check_time()
    return value


def _in_size(value: Any) -> Any:
    size_of(value)
    return value


def _checked(result: Any) -> Any:
    if isinstance(result, str | bytes):
        check_length(len(result))
    return result


def _charged_filter(function: Callable[..., Any], cost: Cost) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # such a filter gets its context before the value

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        arguments = (*args[first + 1 :], *kwargs.values()) if kwargs else args[first + 1 :]
        if arguments:
            budget.spend(cost(args[first], arguments))
        return _checked(function(*args, **kwargs))

    return charged


@jinja2.pass_eval_context
def _join_filter(context: Any, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    return sync_do_join(context, _joinable(value, str(d)), d, attribute)


def _joinable(items: Iterable[Any], separator: Any) -> list[Any]:
    items = list(items)
    check_length(len(items) * len(separator))
    return items


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        check_bits(left.bit_length() + right.bit_length())
    elif isinstance(right, int):
        budget.spend(size_of(left) * right)
    elif isinstance(left, int):
        budget.spend(size_of(right) * left)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        check_bits((base.bit_length() - 1) * exponent)
    return base**exponent


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str | bytes):
        budget.spend(printf_cost(left, right if isinstance(right, tuple) else (right,)))
    return left % right


def _range(*bounds: int) -> range:
    budget.check_time()
    return safe_range(*bounds)


def _lipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> str:
    budget.spend(n * (abs(max) + 1) * ITEM_CHARACTERS * 4)  # a word is slow to make
    return generate_lorem_ipsum(n, html, min, max)
