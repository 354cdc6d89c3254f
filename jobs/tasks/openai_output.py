"""An output's rows as the lines of an OpenAI batch's output file."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import llguidance.hf
import xxhash

from jobs.scoring.scorer import row_starts
from jobs.structured.constraint import CUT_OFF, ENDED_EARLY
from jobs.tasks.generate import CUT_OFF_IN_REASONING
from jobs.tools.reading import CALL_CUT_OFF
from pipeline.output.reader import FinishedOutput
from pipeline.sources.openai_batch import endpoint_of

Row = dict[str, Any]

INPUT_COLUMNS = ["custom_id", "url", "body"]
# By `error_kind`: the HTTP status, and the error's type and code.
FAILURES = {
    "input": (400, "invalid_request_error", None),
    "too_long": (400, "invalid_request_error", "context_length_exceeded"),
    "invalid_output": (500, "server_error", "invalid_output"),
    "worker": (500, "server_error", None),
}


def output_lines(
    finished: FinishedOutput, prefix: str, answer_names: list[str], body_of: Callable[[list[Row], str], dict[str, Any]]
) -> Iterator[bytes]:
    """`body_of` gets the samples of a line that did not fail, and the tag that its ids end in."""
    for table in finished.read([*INPUT_COLUMNS, *(prefix + name for name in answer_names)]):
        rows = table.rename_columns([*INPUT_COLUMNS, *answer_names]).to_pylist()
        for start, end in pairwise([*row_starts(table, prefix).tolist(), len(rows)]):
            samples, custom_id = rows[start:end], rows[start]["custom_id"]
            tag = xxhash.xxh3_64_hexdigest(str(custom_id).encode())
            status, body = _failure(samples) or (200, body_of(samples, tag))
            response = {"status_code": status, "request_id": f"req_{tag}", "body": body}
            line = {"id": f"batch_req_{tag}", "custom_id": custom_id, "response": response, "error": None}
            yield json.dumps(line, ensure_ascii=False).encode() + b"\n"


def _failure(samples: list[Row]) -> tuple[int, dict[str, Any]] | None:
    """The status and the body, if any sample failed."""
    if not (failed := next((sample for sample in samples if _finish_reason(sample) == "error"), None)):
        return None
    status, kind, code = FAILURES[failed["error_kind"]]
    return status, {"error": {"message": failed["error"], "type": kind, "param": None, "code": code}}


class TextBodies:
    """The bodies of completions, chat completions and responses."""

    def __init__(self, model_name: str, tokenizer: Any, token_text: Callable[[int], str]) -> None:
        self._model_name, self._tokenizer, self._token_text = model_name, tokenizer, token_text
        self._now = int(time.time())

    def of(self, samples: list[Row], tag: str) -> dict[str, Any]:
        if endpoint_of(samples[0]["url"]) == "/v1/responses":
            return self._response(samples[0], tag)
        return self._completion(samples, tag)

    def _completion(self, samples: list[Row], tag: str) -> dict[str, Any]:
        is_chat = endpoint_of(samples[0]["url"]) != "/v1/completions"
        read, written = samples[0]["num_input_tokens"], sum(sample["num_generated_tokens"] for sample in samples)
        return {
            "id": f"chatcmpl-{tag}" if is_chat else f"cmpl-{tag}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": self._now,
            "model": self._model_name,
            "choices": [self._choice(sample, is_chat, tag) for sample in samples],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def _response(self, sample: Row, tag: str) -> dict[str, Any]:
        request, message, output = json.loads(sample["body"]), _message(sample, tag), []
        is_cut_off = _finish_reason(sample) == "length"
        status = "incomplete" if is_cut_off else "completed"
        if reasoning := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{tag}", "summary": [], "content": content})
        if message["content"] is not None:
            text = {"type": "output_text", "text": message["content"], "annotations": []}
            text["logprobs"] = self._logprobs(sample, is_chat=True)["content"] if sample["logprobs"] else []
            output.append(
                {"type": "message", "id": f"msg_{tag}", "role": "assistant", "status": status, "content": [text]}
            )
        output += (
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls", ())
        )
        read, written = sample["num_input_tokens"], sample["num_generated_tokens"]
        return {
            "id": f"resp_{tag}",
            "object": "response",
            "created_at": self._now,
            "model": self._model_name,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": output,
            "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
            "tool_choice": request.get("tool_choice") or "auto",
            "tools": request.get("tools") or [],
            "usage": {"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
        }

    def _choice(self, sample: Row, is_chat: bool, tag: str) -> dict[str, Any]:
        return {
            "index": sample["sample_index"],
            **({"message": _message(sample, tag)} if is_chat else {"text": sample["generated_text"] or ""}),
            "logprobs": None if sample["logprobs"] is None else self._logprobs(sample, is_chat),
            "finish_reason": _finish_reason(sample),
        }

    def _logprobs(self, sample: Row, is_chat: bool) -> dict[str, Any]:
        tokens = list(map(self._token_text, sample["generated_tokens"]))
        values, alternatives = sample["logprobs"], sample.get("top_logprobs") or [[] for _ in tokens]
        if is_chat:
            content = [
                _token(text, value)
                | ({"bytes": self._partial_bytes(token)} if "\ufffd" in text else {})
                | {"top_logprobs": [_token(other["token"], other["logprob"]) for other in others]}
                for token, text, value, others in zip(
                    sample["generated_tokens"], tokens, values, alternatives, strict=True
                )
            ]
            is_special = not self._tokenizer.decode(sample["generated_tokens"][-1:], skip_special_tokens=True)
            if content and is_special and not (sample["generated_text"] or "").endswith(tokens[-1]):
                content[-1]["bytes"] = []  # the end token is no part of the answer
            return {"content": content, "refusal": None}
        prompt_length = len(json.loads(sample["body"])["prompt"])
        # Tokens may have the same text. The likeliest of them comes first, and stays.
        by_text = [{other["token"]: other["logprob"] for other in reversed(others)} for others in alternatives]
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": [dict(reversed(likeliest.items())) for likeliest in by_text] if any(by_text) else None,
            "text_offset": list(accumulate(map(len, tokens[:-1]), initial=prompt_length)),
        }

    def _partial_bytes(self, token: int) -> list[int] | None:
        """Of a token that holds part of a character."""
        return list(self._decode_bytes(token)) if self._decode_bytes else None

    @cached_property
    def _decode_bytes(self) -> Callable[[int], bytes] | None:
        try:
            vocabulary = llguidance.hf.from_tokenizer(self._tokenizer)
        except ValueError:  # it has no tokenizer.json, or is not by bytes
            return None
        return lambda token: vocabulary.decode_bytes([token])


def _finish_reason(sample: Row) -> str:
    """To OpenAI, JSON that a limit or a stop string has cut short is an answer, and not an error."""
    if sample["error"] in (CUT_OFF, CUT_OFF_IN_REASONING, CALL_CUT_OFF):
        return "length"
    if sample["error"] == ENDED_EARLY and json.loads(sample["body"]).get("stop"):
        return "stop"
    if sample["error"]:
        return "error"
    return "tool_calls" if sample.get("tool_calls") else str(sample["finish_reason"])


def _message(sample: Row, tag: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": sample["generated_text"] or "", "refusal": None}
    if sample.get("reasoning") is not None:
        message["reasoning_content"] = sample["reasoning"]
    if calls := sample.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {"id": f"call_{tag}_{sample['sample_index']}_{number}", "type": "function", "function": call}
            for number, call in enumerate(calls)
        ]
    return message


def _token(text: str, logprob: float) -> dict[str, Any]:
    is_part_of_a_character = "\ufffd" in text
    return {"token": text, "logprob": logprob, "bytes": None if is_part_of_a_character else list(text.encode())}
