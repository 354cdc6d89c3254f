"""How a model writes its calls. A format reads them from an answer, and gives the grammar of such an answer."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from jobs.tools.arguments import JsonArguments, ListedArguments, Schema, read_json
from jobs.tools.grammar import TAG, LarkWriter, loosely, skip, unexpected

Signatures = dict[str, Schema]  # each tool's parameters, by its name

# Mistral's models may put an id of their own after the name.
NAME = re.compile(r"""\s*(?P<name>[^\s<>()\[\]{}"',;]+)(?:\[CALL_ID\]\w+)?""")
ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix these up


class Call(NamedTuple):
    name: Any
    arguments: Any


class Reply(NamedTuple):
    text: str  # what stands outside the calls
    calls: list[Call]


@dataclass(frozen=True)
class ObjectCall:
    """A JSON object that holds the name and the arguments, in any order."""

    name_key: str
    arguments_key: str

    def read(self, text: str, start: int, tools: Signatures) -> tuple[Call, int]:
        call, end = read_json(text, start)
        if not isinstance(call, dict) or self.name_key not in call:
            raise unexpected(f"an object with '{self.name_key}'", text, start)
        key = next((key for key in (self.arguments_key, *ARGUMENTS_KEYS) if key in call), None)
        if key is None and len(call) > 1:
            raise unexpected(f"an object with '{self.arguments_key}'", text, start)
        return Call(call[self.name_key], call.get(key, {})), end

    def rule(self, name: str, parameters: Schema, lark: LarkWriter) -> str:
        head = f'{{"{self.name_key}": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}":'
        # The space is optional here, because the JSON may begin with white space of its own.
        return f'{lark.literal(head)} " "? {lark.json(parameters)} "}}"'

    @property
    def beginning(self) -> str:
        """A pattern that tells it from other JSON."""
        keys = "|".join(map(re.escape, (self.arguments_key, *ARGUMENTS_KEYS)))
        return rf'\{{\s*(?:"type":\s*"function",\s*)?"{re.escape(self.name_key)}":\s*"[^"]*",\s*"(?:{keys})"'


@dataclass(frozen=True)
class NamedCall:
    """The name, and then the arguments."""

    after_name: str
    arguments: JsonArguments | ListedArguments
    beginning = ""

    def read(self, text: str, start: int, tools: Signatures) -> tuple[Call, int]:
        if not (found := NAME.match(text, start)):
            raise unexpected("a tool's name", text, start)
        start = skip(self.after_name, text, found.end())
        arguments, end = self.arguments.read(text, start, tools.get(found["name"], {}))
        return Call(found["name"], arguments), end

    def rule(self, name: str, parameters: Schema, lark: LarkWriter) -> str:
        return f"{lark.literal(name + self.after_name)} {self.arguments.rule(parameters, lark)}"


@dataclass(frozen=True)
class CallFormat:
    opening: str
    call: ObjectCall | NamedCall
    separator: str | None  # None if a turn holds one call at most
    closing: str
    answer_opening = ""  # of an answer without calls

    @property
    def marker(self) -> str:
        """What a model has to write to begin a call."""
        if tag := TAG.match(self.opening):
            return tag[0]
        if isinstance(self.call, ObjectCall):
            return f'{self.opening}{{"{self.call.name_key}'
        return self.opening

    def read(self, text: str, tools: Signatures, max_calls: int | None) -> Reply:
        """Raises `ValueError` for a call that is begun, and is not whole. Reads nothing after `max_calls`."""
        if TAG.match(self.opening):
            beginning = re.compile(re.escape(self.marker))
        else:
            beginning = re.compile(rf"(?<!\s){loosely(self.opening).pattern}\s*{self.call.beginning}")
        calls: list[Call] = []
        outside, position = "", 0
        while begun := beginning.search(text, position):
            outside += text[position : begun.start()]
            position, is_closed = skip(self.opening, text, begun.start()), False
            while not is_closed:
                call, position = self.call.read(text, position, tools)
                calls.append(call)
                position, is_closed = self._after_call(text, position)
                if len(calls) == max_calls:
                    return Reply(outside, calls)
        return Reply(outside + text[position:], calls)

    def _after_call(self, text: str, start: int) -> tuple[int, bool]:
        if closed := loosely(self.closing).match(text, start):
            return closed.end(), True
        if not text[start:].strip():  # the arguments are whole, and a stop string may have taken the rest
            return len(text), True
        return skip(self.closing if self.separator is None else self.separator, text, start), False

    def rule(self, tools: Signatures, max_calls: int | None, lark: LarkWriter) -> str:
        call = lark.rule(" | ".join(self.call.rule(name, parameters, lark) for name, parameters in tools.items()))
        more = "" if self.separator is None or max_calls == 1 else f"({lark.literal(self.separator)} {call})*"
        return f"{lark.literal(self.opening)} {call} {more} {lark.literal(self.closing)}"


class HarmonyFormat:
    """gpt-oss's: a call is a message whose header names a recipient. The model orders headers unlike its template."""

    marker = " to=functions"
    answer_opening = "final<|message|>"  # a grammar begins after <|channel|>
    RECIPIENT = re.compile(r"(?:^|[\s>])to=(?:functions\.)?([^\s<]*)")

    def read(self, text: str, tools: Signatures, max_calls: int | None) -> Reply:
        calls: list[Call] = []
        outside = ""
        for message in re.split(r"<\|end\|>|<\|call\|>", text):
            header, has_body, body = message.partition("<|message|>")
            is_header = has_body or "to=functions" in header
            if is_header and (recipient := self.RECIPIENT.search(header)):
                arguments, end = read_json(body, 0)
                if body[end:].strip():
                    raise unexpected("the end of the call", body, end)
                calls.append(Call(recipient[1], arguments))
                if len(calls) == max_calls:
                    break
            elif not has_body:
                outside += header
            elif "analysis" not in header:
                outside += body
        return Reply(outside, calls)

    def rule(self, tools: Signatures, max_calls: int | None, lark: LarkWriter) -> str:
        call = NamedCall(" <|constrain|>json<|message|>", JsonArguments())
        return CallFormat("commentary to=functions.", call, None, "").rule(tools, max_calls, lark)
