"""OpenAI batch files: each line brings its own decoding, and may be answered in OpenAI's layout."""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import pyarrow as pa
import xxhash

from jobs.tasks.generate import GenerateTask, decoding_of
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.output.names import OPENAI_OUTPUT
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.prompt import Prompt
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from workers.messages import Decoding, Request

log = logging.getLogger("shardgen")

# A body's fields, and the keys of `decoding` that they set. The last few are vLLM's.
SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    **{name: name for name in ("temperature", "top_p", "n", "seed", "stop", "logprobs")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "top_k", "min_p", "repetition_penalty")},
    "min_tokens": "min_new_tokens",
}
NOT_SETTINGS = {"messages", "prompt", "model", "user", "metadata", "store", "service_tier", "prompt_cache_key"}
MAX_SAMPLES = 128  # OpenAI's own limit


class OpenAiBatchTask(GenerateTask):
    def __init__(self, job: Job, models: Models) -> None:
        super().__init__(job, models)
        self._job, self._models, self._has_named_model = job, models, False
        self._decoding_for = lru_cache(1024)(self._parse_settings)
        if "logprobs" not in self.answer_schema.names:
            self.answer_schema = self.answer_schema.append(pa.field("logprobs", pa.list_(pa.float32())))

    def shape(self, values: Values) -> tuple[int, bool]:
        try:
            decoding = self._line_decoding(json.loads(values["body"])) if values else self.decoding
        except BadRowError:
            return 1, False
        return decoding.n, decoding.temperature > 0

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        body = json.loads(values["body"])
        if not self._has_named_model and body.get("model") not in (None, self._job.model.name):
            log.warning("the lines ask for the model %r; the job's model answers them", body["model"])
            self._has_named_model = True
        request = super().request(row, prompt, values, identity, first_sample)
        return replace(request, decoding=self._line_decoding(body))

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        if self._job.output.openai_jsonl:
            finished.files[OPENAI_OUTPUT] = self._lines(finished)
        return {}

    def _line_decoding(self, body: dict[str, Any]) -> Decoding:
        settings = {name: value for name, value in body.items() if name not in NOT_SETTINGS and value is not None}
        return self._decoding_for(json.dumps(settings))

    def _parse_settings(self, text: str) -> Decoding:
        body: dict[str, Any] = json.loads(text)
        constraint = _constraint(body.pop("response_format")) if "response_format" in body else {}
        if unknown := [name for name, value in body.items() if name not in SETTINGS and value]:
            raise BadRowError(f"body.{unknown[0]} is not supported; remove it")
        keys = {SETTINGS[name]: value for name, value in body.items() if name in SETTINGS}
        if keys.get("top_k") in (-1, 0):  # vLLM's ways to say none
            keys["top_k"] = None
        try:
            spec = Job(
                **self._job.model_dump() | {"decoding": self._job.decoding.model_dump() | keys | constraint}
            ).decoding
            decoding = decoding_of(spec, self._job, self._models)
        except JobError as error:
            raise BadRowError(f"the body's settings are wrong: {error}") from None
        if spec.n > max(MAX_SAMPLES, self.decoding.n):
            raise BadRowError(f"body.n is {spec.n}, and may be at most {MAX_SAMPLES}")
        return decoding

    def _lines(self, finished: FinishedOutput) -> Iterator[bytes]:
        added, prefix, now = self.answer_schema.names, self._job.output.prefix, int(time.time())
        for table in finished.read(["custom_id", "url", *(prefix + name for name in added)]):
            rows = table.rename_columns(["custom_id", "url", *added]).to_pylist()
            starts = (table[f"{prefix}sample_index"].to_numpy() == 0).cumsum()
            for _, samples in groupby(zip(starts, rows, strict=True), key=lambda pair: pair[0]):
                yield json.dumps(self._line([row for _, row in samples], now), ensure_ascii=False).encode() + b"\n"

    def _line(self, samples: list[dict[str, Any]], now: int) -> dict[str, Any]:
        first = samples[0]
        tag, is_chat = xxhash.xxh3_64_hexdigest(str(first["custom_id"]).encode()), first["url"] != "/v1/completions"
        line = {"id": f"batch_req_{tag}", "custom_id": first["custom_id"], "response": None, "error": None}
        if failed := next((sample for sample in samples if sample["error"]), None):
            return line | {"error": {"code": failed["error_kind"], "message": failed["error"]}}
        read, written = first["num_input_tokens"], sum(sample["num_generated_tokens"] for sample in samples)
        body = {
            "id": f"chatcmpl-{tag}" if is_chat else f"cmpl-{tag}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": now,
            "model": self._job.model.name,
            "choices": [self._choice(sample, is_chat) for sample in samples],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }
        return line | {"response": {"status_code": 200, "request_id": f"req_{tag}", "body": body}}

    def _choice(self, sample: dict[str, Any], is_chat: bool) -> dict[str, Any]:
        text, values, logprobs = sample["generated_text"], sample["logprobs"], None
        if values is not None:
            tokens = [self._models.tokenizer.decode([token]) for token in sample["generated_tokens"]]
            pairs = zip(tokens, values, strict=True)
            content = [{"token": token, "logprob": value, "bytes": None, "top_logprobs": []} for token, value in pairs]
            logprobs = {"content": content} if is_chat else {"tokens": tokens, "token_logprobs": values}
        answer = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        return {
            "index": sample["sample_index"],
            **answer,
            "logprobs": logprobs,
            "finish_reason": sample["finish_reason"],
        }


def _constraint(response_format: Any) -> dict[str, Any]:
    """The keys of `decoding` for it."""
    match response_format:
        case {"type": "text"}:
            return {"json_schema": None, "regex": None}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}, "regex": None}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema, "regex": None}
    raise BadRowError("body.response_format should be of type text, json_object, or json_schema with a schema")
