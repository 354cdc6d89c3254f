"""What the body of a line in an OpenAI batch file asks of decoding."""

from typing import Any

from jobs.tools.calling import ToolChoice
from pipeline.errors import BadRowError
from pipeline.prompts.openai_batch import THINKING_SWITCHES

Body = dict[str, Any]

# A body's fields, and the keys of `decoding` that they set. From top_k on, they are vLLM's.
SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    **{name: name for name in ("temperature", "top_p", "n", "seed", "stop", "logprobs", "top_logprobs", "logit_bias")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "parallel_tool_calls")},
    **{name: name for name in ("top_k", "min_p", "repetition_penalty")},
    "min_tokens": "min_new_tokens",
    "thinking_token_budget": "max_thinking_tokens",
}
READ_FOR_THE_PROMPT = {"messages", "prompt", "tools", "chat_template_kwargs"}
CANNOT_CHANGE_THE_ANSWER = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("priority", "request_id", "cache_salt"),
}
# Fields that are not supported, and the value with which they change nothing. For any other, that is an empty value.
NEUTRAL_VALUES = {
    "modalities": ["text"],
    "verbosity": "medium",
    "best_of": 1,
    "function_call": "none",
    **dict.fromkeys(("add_generation_prompt", "spaces_between_special_tokens", "include_reasoning"), True),
    **dict.fromkeys(("add_special_tokens", "enable_thinking", "thinking", "do_sample", "web_search_options")),
}


def settings_in(body: Body) -> Body:
    """The fields that bear on decoding, which many lines have in common."""
    skipped = READ_FOR_THE_PROMPT | CANNOT_CHANGE_THE_ANSWER
    settings = {name: value for name, value in body.items() if name not in skipped and value is not None}
    arguments = body.get("chat_template_kwargs")
    if isinstance(arguments, dict) and (
        switches := [arguments[name] for name in THINKING_SWITCHES if name in arguments]
    ):
        settings["reasoning_effort"] = "medium" if switches[0] else "none"
    return settings


def decoding_keys(settings: Body) -> dict[str, Any]:
    """Raises `BadRowError` for a field that would otherwise be ignored."""
    keys: dict[str, Any] = {}
    for name, value in settings.items():
        if name in SETTINGS:
            keys[SETTINGS[name]] = value
        elif name == "response_format":
            keys |= {"json_schema": _schema(value), "regex": None}
        elif name == "skip_special_tokens" and isinstance(value, bool):
            keys["keep_special_tokens"] = not value
        elif name not in ("tool_choice", "reasoning_effort") and not _is_neutral(name, value):
            raise BadRowError(f"body.{name} is not supported; remove it")
    if type(keys.get("logprobs")) is int:  # in /v1/completions, the number of alternatives
        keys = {"top_logprobs": keys["logprobs"], **keys, "logprobs": True}
    elif keys.get("top_logprobs"):
        keys.setdefault("logprobs", True)
    if keys.get("top_k") in (-1, 0):  # vLLM's ways to say none
        keys["top_k"] = None
    return keys


def tool_choice(value: Any, is_parallel: bool) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            return ToolChoice("required", (name,), is_parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = tuple(name for tool in allowed for name in tool_choice(tool, is_parallel).names)
            if names:
                return ToolChoice(mode, names, is_parallel)
    raise BadRowError(
        'body.tool_choice should be auto, none, required or {"type": "function", "function": {"name": ...}}'
    )


def _is_neutral(name: str, value: Any) -> bool:
    return bool(value == NEUTRAL_VALUES[name]) if name in NEUTRAL_VALUES else not value


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise BadRowError("body.response_format should be of type text, json_object, or json_schema with a schema")
