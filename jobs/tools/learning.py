"""Learns how a model writes calls, from what its chat template makes of some."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from jobs.tools.arguments import JsonArguments, ListedArguments, Marks, read_json
from jobs.tools.formats import Call, CallFormat, HarmonyFormat, NamedCall, ObjectCall
from jobs.tools.grammar import PIECE, common_end, common_start
from pipeline.errors import BadRowError

# Messages and tools to text, with no generation prompt. Raises `BadRowError`.
Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]

QUESTION, ANSWER = {"role": "user", "content": "Probe question"}, "Probe answer"
NAME, OTHER_NAME = "probe_first", "probe_second"
TEXTS = {"key_a": "value_a", "key_b": "value_b"}
NUMBERS = {"key_a": 70001, "key_b": 70002}
MIXED = {"key_a": "70 001", "key_b": "7", "key_c": [1.5, {"inner": "x"}], "key_d": False}
TYPES = {"key_a": "string", "key_b": "string", "key_c": "array", "key_d": "boolean"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
SIGNATURES = dict.fromkeys((NAME, OTHER_NAME), PARAMETERS)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Probes", "parameters": PARAMETERS}}
    for name in SIGNATURES
]
# Some templates, such as SmolLM3's, only tell the model how to call.
INSTRUCTION = re.compile(
    r'(?P<opening><(?P<tag>\w+)>\s*)\{"name":[^\n]*?"(?P<key>arguments|parameters)":[^\n]*\}(?P<closing>\s*</(?P=tag)>)'
)


def learn_format(render: Render, end_markers: Collection[str]) -> CallFormat | HarmonyFormat | None:
    """`end_markers` are the texts of the tokens that end an answer."""
    with suppress(BadRowError, ValueError):
        return _from_calls(_Turns(render, end_markers))
    with suppress(BadRowError):
        if told := INSTRUCTION.search(render([QUESTION], TOOLS)):
            opening, closing = told["opening"], told["closing"]
            return CallFormat(opening, ObjectCall("name", told["key"]), f"{closing}\n{opening}", closing)
    return None


class _Turns:
    def __init__(self, render: Render, end_markers: Collection[str]) -> None:
        self._render, self._end_markers = render, end_markers
        self._before, _, self._after = self._turn(content=ANSWER).partition(ANSWER)

    def of(self, *calls: Call) -> str:
        """What a model would generate for them: the turn, less what it has in common with a plain answer's."""
        listed = [
            {"id": f"probeid{number:02}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(calls)
        ]
        text = re.sub(r"\[CALL_ID\]\w+", "", self._turn(content="", tool_calls=listed))
        text = text.removeprefix(common_start(text, self._before))
        end = min((text.index(marker) for marker in self._end_markers if marker in text), default=None)
        return (text.removesuffix(common_end(text, self._after)) if end is None else text[:end]).strip()

    def _turn(self, **fields: Any) -> str:
        text = self._render([QUESTION, {"role": "assistant", **fields}], TOOLS)
        return text.rpartition(QUESTION["content"])[2]


def _from_calls(turns: _Turns) -> CallFormat | HarmonyFormat:
    """Raises `ValueError` unless the format reads back other calls than it was learnt from."""
    single = turns.of(Call(NAME, TEXTS))
    if f"to=functions.{NAME}" in single:
        return HarmonyFormat()
    syntax, start, end = _object_call(single) or _named_call(single, turns.of(Call(NAME, NUMBERS)))
    opening, closing = single[:start], single[end:]
    if isinstance(syntax, NamedCall) and not re.search(r"\w", opening):
        raise ValueError("nothing tells a call from other text")
    try:
        double = turns.of(Call(NAME, TEXTS), Call(OTHER_NAME, TEXTS))
    except BadRowError:
        double = ""
    separator = None
    if OTHER_NAME in double:
        second_start = double.index(OTHER_NAME) - (single.index(NAME) - start)
        separator = double[end:second_start]
    learnt = CallFormat(opening, syntax, separator, closing)
    calls = [Call(OTHER_NAME, MIXED)] if separator is None else [Call(OTHER_NAME, MIXED), Call(NAME, {})]
    reply = learnt.read(turns.of(*calls), SIGNATURES, None)
    if reply.calls != calls or reply.text.strip():
        raise ValueError("the format does not hold")
    return learnt


def _object_call(text: str) -> tuple[ObjectCall, int, int] | None:
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError, StopIteration):
            fields, end = read_json(text, brace.start())
            keys = [next(key for key, value in fields.items() if value == wanted) for wanted in (NAME, TEXTS)]
            return ObjectCall(*keys), brace.start(), end
    return None


def _named_call(with_texts: str, with_numbers: str) -> tuple[NamedCall, int, int]:
    start = with_texts.index(NAME)
    name_end = start + len(NAME)
    with suppress(ValueError):
        brace = with_texts.index("{", name_end)
        arguments, end = read_json(with_texts, brace)
        if arguments == TEXTS:
            return NamedCall(with_texts[name_end:brace], JsonArguments()), start, end
    before_first, around_text, between, closing = _gaps(with_texts[name_end:], TEXTS)
    around_value = _gaps(with_numbers[name_end:], NUMBERS)[1]
    before_key = common_end(before_first, between)
    is_quoted = around_text.closing in ("'", '"')
    if not (is_quoted or around_text.closing.strip()) or not closing.strip():
        raise ValueError("nothing ends a string, or the arguments")
    listed = ListedArguments(
        before_key,
        None if is_quoted else around_text,
        around_value,
        between.removesuffix(before_key),
        PIECE.findall(closing.strip())[0],
    )
    return NamedCall(before_first.removesuffix(before_key), listed), start, len(with_texts) - len(closing)


def _gaps(text: str, arguments: dict[str, Any]) -> tuple[str, Marks, str, str]:
    """What stands before the first key, around a value, between two arguments, and after the last."""
    before, opening, between, _, after = re.split("|".join(map(str, [*arguments, *arguments.values()])), text)
    closing = common_start(between, after)
    return before, Marks(opening, closing), between.removeprefix(closing), after.removeprefix(closing)
