"""The form in which one chat template wants its messages, and whether it shows all of them.

Templates differ, and most print nothing or a Python list for a form that they do not expect. So both
are found by rendering conversations of marks, and looking for the marks in the text.
"""

import json
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import _alias_reasoning_fields, _plain_template_data

from pipeline.errors import BadRowError
from pipeline.prompts.chat.messages import Message, parts_of, text_part
from pipeline.prompts.template import Render

MARK = "7305816492"  # digits survive any change of case or escaping
TOOL_PROBE = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": []},
    },
}
CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters
MAX_SHAPES_KEPT = 4096


class ContentForms(NamedTuple):
    takes_text: bool
    takes_parts: bool


class CallForm(NamedTuple):
    has_text_arguments: bool
    no_content: dict[str, Any]  # how a message of calls alone says that it has no text


class Dialect:
    def __init__(self, render: Render, has_developer: bool, probe_values: dict[str, Any]) -> None:
        self.render, self._has_developer, self._probe_values = render, has_developer, probe_values
        self._content_forms = cache(self._probe_content)
        self._whole_shapes: set[Hashable] = set()

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Clean messages, changed only where the template would misread them."""
        return [self._adapted(message, number) for number, message in enumerate(messages, 1)]

    def check_shows_all(self, values: dict[str, Any]) -> None:
        """That depends on the roles and the kinds of content, so each such shape is tried once."""
        messages, tools = values["messages"], values.get("tools")
        arguments = repr(values | {"messages": None, "tools": bool(tools)}) if len(values) > 1 else ""
        shape = (arguments, *map(_shape, messages))
        if shape in self._whole_shapes:
            return
        marks: dict[str, str] = {}  # with what each stands for

        def marked(what: str) -> str:
            mark = f"{MARK}{len(marks):06}"
            marks[mark] = what
            return mark

        skeleton = values | {"messages": [_marked(message, n, marked) for n, message in enumerate(messages, 1)]}
        if tools:
            skeleton["tools"] = [*tools, _renamed(TOOL_PROBE, marked("the tools"))]
        text = self.render(skeleton)
        for mark, what in marks.items():
            if mark not in text:
                raise BadRowError(f"the chat template leaves out {what}")
        if len(self._whole_shapes) < MAX_SHAPES_KEPT:
            self._whole_shapes.add(shape)

    def _adapted(self, message: Message, number: int) -> Message:
        role, content = message["role"], message["content"]
        if role == "developer" and not self._has_developer:
            role = "system"
        adapted = {**message, "role": role, "content": self._content(role, content)}
        if len(adapted) == 2:
            return adapted
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list):
                raise BadRowError(f"the 'tool_calls' of message {number} are not a list")
            form = self._call_form
            adapted["tool_calls"] = [_with_arguments(call, form.has_text_arguments, number) for call in calls]
            if not content and (content is None or "content" in form.no_content):
                del adapted["content"]
                adapted |= form.no_content
        else:
            adapted.pop("tool_calls", None)  # templates take the key itself for a call
        return dict(_alias_reasoning_fields([_plain_template_data(adapted)])[0])

    def _content(self, role: str, content: Any) -> Any:
        if content is None:
            return None
        forms = self._content_forms(role if role in ("system", "assistant", "tool") else "user")
        if isinstance(content, str):
            return [text_part(content)] if forms.takes_parts and not forms.takes_text else content
        if any(part["type"] == "image" for part in content):
            if not forms.takes_parts:
                raise BadRowError(f"the chat template takes no images in a {role} message")
            return [{"type": "image"} if part["type"] == "image" else part for part in content]
        return content if forms.takes_parts else "".join(part["text"] for part in content)

    def _probe_content(self, role: str) -> ContentForms:
        def shows(content: Any) -> bool:
            messages = probe_with(role, content)
            messages = [m if m["role"] == role else self._adapted(m, 0) for m in messages]
            text = self._tried(messages)
            return MARK in text and f"'text': '{MARK}" not in text and f'"text": "{MARK}' not in text

        return ContentForms(shows(MARK), shows([text_part(MARK)]))

    @cached_property
    def _call_form(self) -> CallForm:
        """The first is transformers' own: arguments as an object, and no key for a null content."""
        no_contents: list[dict[str, Any]] = [{}, {"content": None}, {"content": ""}]
        forms = [CallForm(*form) for form in product((False, True), no_contents)]
        question = self.adapted(probe_with("user", "Hello"))
        for form in forms:
            call = _with_arguments(_call(f"a{MARK}", {"x": f"b{MARK}"}), form.has_text_arguments, 0)
            text = self._tried([*question, {"role": "assistant", "tool_calls": [call], **form.no_content}])
            if f"a{MARK}" in text and f"b{MARK}" in text:
                return form
        return CallForm(False, {"content": ""})  # it shows no calls, which `check_shows_all` then says

    def _tried(self, messages: list[Message]) -> str:
        try:
            return self.render(self._probe_values | {"messages": messages})
        except BadRowError:
            return ""


def probe_with(role: str, content: Any) -> list[Message]:
    """The shortest valid conversation with a message of that role."""
    message, user = {"role": role, "content": content}, {"role": "user", "content": "Hello"}
    if role == "system":
        return [message, user]
    if role == "assistant":
        return [user, message, user]
    if role == "tool":
        calling = {"role": "assistant", "content": None, "tool_calls": [_call("probe", {"x": "y"})]}
        return [user, calling, message | {"tool_call_id": CALL_ID, "name": "probe"}]
    return [message]


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_arguments(call: Any, as_text: bool, number: int) -> dict[str, Any]:
    """OpenAI's layout has them as JSON text, and transformers' as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f"a tool call of message {number} has no 'name'")
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise BadRowError(f"the 'arguments' of a tool call of message {number} are not a JSON object")
    if as_text:
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
    function = function | {"arguments": arguments}
    return dict(call | {"function": function} if "function" in call else function)


def _shape(message: Message) -> Hashable:
    content = message.get("content")
    kinds = tuple((part["type"], bool(part.get("text"))) for part in content) if isinstance(content, list) else None
    return message["role"], kinds or bool(content), len(message.get("tool_calls", ()))


def _marked(message: Message, number: int, marked: Callable[[str], str]) -> Message:
    """Many templates leave out the text that goes with calls, as they do earlier reasoning, on purpose."""
    what = f"message {number} ({message['role']})"
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [_renamed(call, marked(f"a tool call of {what}")) for call in calls]}
    if isinstance(message["content"], str):
        return message | {"content": marked(what)} if message["content"] else message
    return message | {"content": [text_part(marked(what)) if part.get("text") else part for part in parts_of(message)]}


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": name}} if "function" in call else call | {"name": name}
