"""What one rendering of a template may spend, and what the operations that enlarge their input cost."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

MAX_SECONDS = 3
MAX_CHARACTERS = 100_000_000
MAX_BITS = 14_000  # about the longest number that Python prints
ITEM_CHARACTERS = 32  # what a place in a list counts as
UNTIMED_SECONDS = 0.05
PRINTF_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*]*)[^%]|%%")  # the group has its width and precision

Cost = Callable[[Any, Sequence[Any]], int]  # from the value and the other arguments, in characters


class TooLargeError(Exception):
    pass


class TooSlowError(Exception):
    pass


class Budget(threading.local):
    characters = 0
    _started: float | None = None

    def start(self) -> None:
        self.characters, self._started = 0, None

    def check_time(self) -> None:
        """The limit is on CPU time, so a busy machine does not reach it. That clock is slow to read."""
        if self._started is None:
            self._started, self._cpu_started = time.monotonic(), 0.0
        elif time.monotonic() - self._started >= UNTIMED_SECONDS:
            self._cpu_started = self._cpu_started or time.thread_time()
            if time.thread_time() - self._cpu_started >= MAX_SECONDS:
                raise TooSlowError(f"takes longer than the limit of {MAX_SECONDS} s for a row; shorten its loops")

    def spend(self, characters: int) -> None:
        if characters > 0:
            self.characters += characters
            check_length(self.characters)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise TooLargeError(f"it makes more than the limit of {MAX_CHARACTERS:,} characters")


def check_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise TooLargeError(f"it makes a number over the limit of {MAX_BITS:,} bits")


def size_of(value: Any) -> int:
    """About its length in print, where a part that it holds twice appears twice."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += ITEM_CHARACTERS * len(item)
            check_length(size)
            pending += item.values() if isinstance(item, dict) else item
    check_length(size)
    return size


def _width(value: Any, arguments: Sequence[Any]) -> int:
    """The widest argument: a number of characters, or a text to fill in."""
    return max((item if isinstance(item, int) else size_of(item) for item in arguments), default=0)


def _places(value: Any, arguments: Sequence[Any]) -> int:
    return ITEM_CHARACTERS * _width(value, arguments)


def _for_each(character: str) -> Cost:
    return lambda value, arguments: (str(value).count(character) + 1) * _width(value, arguments)


def _indented_json(value: Any, arguments: Sequence[Any]) -> int:
    return _width(value, arguments) * (size_of(value) // ITEM_CHARACTERS + 1)


def _wrapped(value: Any, arguments: Sequence[Any]) -> int:
    return len(str(value)) * _width(value, [item for item in arguments if isinstance(item, str)])


def _replaced(value: Any, arguments: Sequence[Any]) -> int:
    old, new = str(arguments[0]), str(arguments[1])
    return str(value).count(old) * (len(new) - len(old)) if len(new) > len(old) else 0


def _translated(value: Any, arguments: Sequence[Any]) -> int:
    table = arguments[0].values() if isinstance(arguments[0], dict) else arguments[0]
    return len(value) * (max(map(size_of, table), default=0) - 1)


def _rounded(value: Any, arguments: Sequence[Any]) -> int:
    check_bits(4 * max((abs(item) for item in arguments if isinstance(item, int)), default=0))
    return 0


def printf_cost(value: Any, arguments: Sequence[Any]) -> int:
    widths, open_widths = _printf_widths(str(value))
    for index in open_widths:
        if index < len(arguments) and isinstance(arguments[index], int):
            widths += abs(arguments[index])
    if num_named := str(value).count("%("):  # each may print the same argument
        widths += num_named * size_of(arguments)
    return widths


@lru_cache(256)
def _printf_widths(text: str) -> tuple[int, list[int]]:
    """The sum of the written widths, and which arguments give the others."""
    specs = [field[1] for field in PRINTF_FIELD.finditer(text) if field[0] != "%%"]
    open_widths: list[int] = []
    for number, spec in enumerate(specs):
        first = number + len(open_widths)
        open_widths += range(first, first + spec.count("*"))
    return widths_in(" ".join(specs)), open_widths


def widths_in(spec: str) -> int:
    return sum(int(digits[:20]) for digits in re.findall(r"[1-9]\d*", spec))


# Filters and methods by name. A call is charged before it runs.
COSTS: dict[str, Cost] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _width),
    **dict.fromkeys(("batch", "slice"), _places),
    # These lengthen a text a little, but without bound when they are chained.
    **dict.fromkeys(("string", "pprint", "forceescape", "urlencode", "encode", "hex"), lambda value, arguments: 0),
    "format": printf_cost,
    "indent": _for_each("\n"),
    "expandtabs": _for_each("\t"),
    "urlize": _for_each("."),
    "tojson": _indented_json,
    "wordwrap": _wrapped,
    "replace": _replaced,
    "translate": _translated,
    "round": _rounded,
}
