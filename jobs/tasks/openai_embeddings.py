"""The task `embed` on an OpenAI batch file. Each text of a line is an output row, as a sample is."""

import base64
import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from jobs.tasks.openai_output import Row, output_lines
from jobs.tasks.pooled import NO_DECODING, EmbedTask, Floats
from pipeline.errors import BadRowError
from pipeline.models import Models
from pipeline.output.names import OPENAI_OUTPUT
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.openai_embeddings import texts_of
from pipeline.prompts.prompt import Prompt
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.task import ANSWER_COLUMNS, finished_answers
from workers.protocol.requests import Request
from workers.protocol.wire import Shard


class OpenAiEmbedTask(EmbedTask):
    reads_each_row = True
    unwritten = tuple(name for name in EmbedTask.unwritten if name != "sample_index")

    def __init__(self, job: Job, models: Models) -> None:
        super().__init__(job, models)
        self._job = job
        self.answer_schema = pa.schema(ANSWER_COLUMNS | {"embedding": pa.list_(pa.float32())})  # lines choose its size

    def shape(self, values: Values) -> tuple[int, bool]:
        try:
            return len(texts_of(values)) if values else 1, False
        except BadRowError:
            return 1, False

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        body = json.loads(values["body"])
        dimensions = self.dimensions if body.get("dimensions") is None else body["dimensions"]
        if type(dimensions) is not int or not 0 < dimensions <= self.dimensions:
            raise BadRowError(f"body.dimensions should be a whole number from 1 to {self.dimensions}")
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise BadRowError("body.encoding_format should be float or base64")
        skipped = prompt.text_starts[first_sample]
        starts = tuple(start - skipped for start in prompt.text_starts[first_sample:])
        pooling = replace(self._pooling, text_starts=starts, dimensions=dimensions)
        return Request(row, prompt.tokens[skipped:], NO_DECODING, pooling=pooling)

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        embeddings: list[Floats] = []
        for request, values in zip(requests.requests(), results["vector"].to_pylist(), strict=True):
            assert request.pooling
            vectors = np.frombuffer(values, np.float32).reshape(request.num_windows, -1)
            embeddings += list(self._embeddings(vectors, request.pooling.dimensions))
        return finished_answers({"embedding": embeddings}, self.answer_schema)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        if self._job.output.openai_jsonl:
            prefix, names = self._job.output.prefix, self.answer_schema.names
            finished.files[OPENAI_OUTPUT] = output_lines(finished, prefix, names, self._body)
        return {}

    def _body(self, samples: list[Row], tag: str) -> dict[str, Any]:
        vectors, read = [sample["embedding"] for sample in samples], samples[0]["num_input_tokens"]
        if json.loads(samples[0]["body"]).get("encoding_format") == "base64":
            vectors = [base64.b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors]
        return {
            "object": "list",
            "model": self._job.model.name,
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
            "usage": {"prompt_tokens": read, "total_tokens": read},
        }
