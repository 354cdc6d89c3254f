"""A request to OpenAI's /v1/responses, as the chat completion request that asks the same."""

from typing import Any

from pipeline.errors import BadRowError

Body = dict[str, Any]


def as_chat_body(body: Body) -> Body:
    """Other fields pass through, to be refused there if they would change the answer. Raises `BadRowError`."""
    chat = {name: value for name, value in body.items() if value is not None}
    if wrong := [name for name in ("text", "reasoning") if not isinstance(chat.get(name, {}), dict)]:
        raise BadRowError(f"body.{wrong[0]} should be an object")
    text, reasoning = dict(chat.pop("text", {})), dict(chat.pop("reasoning", {}))
    chat["messages"] = _messages(chat.pop("input", None), chat.pop("instructions", None))
    chat["max_tokens"] = chat.pop("max_output_tokens", None)
    chat["reasoning_effort"], chat["verbosity"] = reasoning.pop("effort", None), text.pop("verbosity", None)
    chat["response_format"] = _nested(text.pop("format", None), "json_schema")
    chat["tool_choice"] = _nested(chat.get("tool_choice"), "function")
    if isinstance(tools := chat.get("tools"), list):
        if not all(isinstance(tool, dict) and tool.get("type") == "function" for tool in tools):
            raise BadRowError("body.tools may hold only functions")
        chat["tools"] = [_nested(tool, "function") for tool in tools]
    if chat.get("include") == ["message.output_text.logprobs"]:
        chat |= {"include": None, "logprobs": True}
    if chat.get("truncation") == "disabled":
        del chat["truncation"]
    if reasoning.get("summary") == "auto":  # which leaves it to the server
        del reasoning["summary"]
    chat |= {f"text.{name}": value for name, value in text.items()}
    return chat | {f"reasoning.{name}": value for name, value in reasoning.items()}


def _nested(value: Any, kind: str) -> Any:
    """Chat completions put an object's fields under the name of its type."""
    if not isinstance(value, dict) or value.get("type") != kind:
        return value
    return {"type": kind, kind: {name: field for name, field in value.items() if name != "type"}}


def _messages(given: Any, instructions: Any) -> list[Body]:
    if not isinstance(given, str | list):
        raise BadRowError("body.input should be a text or a list of messages")
    messages: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate([{"role": "user", "content": given}] if isinstance(given, str) else given, 1):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise BadRowError(f"item {number} of body.input should be a message, a function call or its output")
    return messages


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    return part
