"""Reads calls by the response template that a checkpoint brings, through transformers."""

from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from jobs.tools.formats import Call, Reply, Signatures


class ResponseTemplateReader:
    def __init__(self, template: dict[str, Any]) -> None:
        self._template = load_response_template(template)
        self._calls = self._template.fields["tool_calls"]

    def read(self, text: str, tools: Signatures, max_calls: int | None) -> Reply:
        """`text` includes its end token, which may be what closes a call. Raises `ValueError`."""
        self._check_is_closed(text)
        functions = [{"name": name, "parameters": parameters} for name, parameters in tools.items()]
        try:
            message = parse_response(text, self._template, prefix="", tools=list(functions))
            calls = [Call(call["name"], call.get("arguments", {})) for call in _functions(message.get("tool_calls"))]
        except (KeyError, TypeError) as error:
            raise ValueError(f"it has no name, or no arguments ({error})") from None
        return Reply(str(message.get("content") or ""), calls[:max_calls])

    def _check_is_closed(self, text: str) -> None:
        """transformers closes an open call at the end of the text, with whatever arguments it has so far."""
        opening, closing = self._calls.open_re, self._calls.close_re
        begun = list(opening.finditer(text)) if opening and closing else []
        if begun and not closing.search(text, begun[-1].end()):
            raise ValueError("it is not closed")


def _functions(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [function for item in value for function in _functions(item)]
    if value is not None and not isinstance(value, dict):
        raise ValueError("it is not an object")
    return [] if value is None else [value.get("function", value)]
