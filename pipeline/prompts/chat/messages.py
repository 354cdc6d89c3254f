"""Chat messages as rows hold them, brought into one form, and what a job adds to them.

A clean message has no null key but `content`, which is null, a text, or a list of text and image parts.
An image part keeps the value that the row gave for it under `image`, or null if the image column has it.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pipeline.errors import BadRowError
from pipeline.sources.values import without_nulls

Message = dict[str, Any]
Part = dict[str, Any]

INSTRUCTING_ROLES = ("system", "developer")
IMAGE_KEYS = ("image", "image_url", "url", "path")


def clean_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise BadRowError("expected a list of one or more chat messages")
    return [_clean_message(message, number) for number, message in enumerate(messages, 1)]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return content if isinstance(content, list) else [text_part(content)] if content else []


def image_parts(messages: list[Message]) -> Iterator[Part]:
    for message in messages:
        if isinstance(message["content"], list):
            yield from (part for part in message["content"] if part["type"] == "image")


def texts_if_simple(messages: list[Message]) -> list[str] | None:
    """Every role and content, if the messages hold nothing else."""
    texts: list[str] = []
    for message in messages:
        if len(message) > 2 or not isinstance(message["content"], str):
            return None
        texts += message.values()
    return texts


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Most templates allow one system message, so a row's own is joined to the job's."""
    if system is None:
        return messages
    first = messages[0]
    if first["role"] not in INSTRUCTING_ROLES:
        return [{"role": "system", "content": system}, *messages]
    parts = parts_of(first)
    if any(part["type"] == "image" for part in parts):
        return [first | {"content": [text_part(f"{system}\n\n"), *parts]}, *messages[1:]]
    return [first | {"content": f"{system}\n\n{''.join(part['text'] for part in parts)}"}, *messages[1:]]


def with_ask(messages: list[Message], ask: str) -> list[Message]:
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": ask}]
    content = last["content"]
    if isinstance(content, str):
        content = f"{content}\n\n{ask}" if content else ask
    elif content and content[-1]["type"] == "text":
        content = [*content[:-1], text_part(f"{content[-1]['text']}\n\n{ask}")]
    else:
        has_text = any(part["type"] == "text" for part in content)
        content = [*content, text_part(f"\n\n{ask}" if has_text else ask)]
    return [*earlier, last | {"content": content}]


def with_column_images(messages: list[Message], images: list[Any]) -> list[Message]:
    """A column's images fill the parts that name none. Without such parts, they begin the first user turn."""
    open_parts = [part for part in image_parts(messages) if part["image"] is None]
    if open_parts:
        if len(open_parts) != len(images):
            raise BadRowError(
                f"the messages have {len(open_parts)} image parts that name no image, "
                f"but prompt.image_column gives {len(images)} images"
            )
        for part, image in zip(open_parts, images, strict=True):
            part["image"] = image
    elif images:
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise BadRowError("the messages have no user turn to hold the images")
        first["content"] = [*({"type": "image", "image": image} for image in images), *parts_of(first)]
    return messages


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string in nested lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    return value


def _clean_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRowError(f"message {number} has no 'role'")
    content = message.get("content")
    if len(message) == 2 and isinstance(content, str):
        return dict(message)
    if isinstance(content, list):
        content = [_clean_part(part, number) for part in content]
    elif not isinstance(content, str) and (content is not None or not message.get("tool_calls")):
        raise BadRowError(f"the 'content' of message {number} is {'null' if content is None else 'not text'}")
    return {
        key: content if key == "content" else without_nulls(value)
        for key, value in (message | {"content": content}).items()
        if value is not None or key == "content"
    }


def _clean_part(part: Any, number: int) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return text_part(part["text"])
    if kind not in ("image", "image_url"):
        raise BadRowError(f"message {number} has {kind or 'untyped'} content; only text and images are supported")
    image = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(image, dict) and image.get("url") is not None:
        image = image["url"]
    if image is None and part.get("base64"):
        image = f"data:;base64,{part['base64']}"
    return {"type": "image", "image": image}
