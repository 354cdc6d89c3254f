"""The tasks `embed` and `classify`, in which a model reads a text and gives one vector."""

from abc import abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jobs.scoring.calibration import calibration_for
from jobs.scoring.labels import LabelScorer
from jobs.scoring.tags import TagScorer
from pipeline.errors import BadRowError, JobError, suggestion
from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.spec.scoring import LabelSpec
from pipeline.spec.section import refuse_keys
from pipeline.task import ANSWER_COLUMNS, Columns, Task, finished_answers
from workers.protocol.requests import Decoding, Pooling, PoolingMode, Request
from workers.protocol.wire import Shard

NO_DECODING = Decoding(max_new_tokens=0)
Floats = npt.NDArray[np.floating[Any]]


class PooledTask(Task):
    needs = PromptNeeds()
    unwritten: tuple[str, ...] = (
        "sample_index",
        "generated_text",
        "generated_tokens",
        "finish_reason",
        "num_generated_tokens",
    )
    _pooling: Pooling

    def shape(self, values: Values) -> tuple[int, bool]:
        return 1, False

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        pooling = self._pooling
        if len(prompt.tokens) <= pooling.first_token:
            raise BadRowError("the text has no tokens after the checkpoint's prompt")
        if prompt.second_text_start:
            pooling = Pooling(pooling.modes, pooling.first_token, prompt.second_text_start)
        return Request(row, prompt.tokens, NO_DECODING, pooling=pooling)

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        vectors = np.frombuffer(b"".join(results["vector"].to_pylist()), np.float32).reshape(len(results), -1)
        return finished_answers(self._columns(vectors), self.answer_schema)

    @abstractmethod
    def _columns(self, vectors: Floats) -> Columns:
        """`vectors` is [rows, outputs]."""


class EmbedTask(PooledTask):
    answer_kind = "embeddings"

    def __init__(self, job: Job, models: Models) -> None:
        spec, files, name = job.embed, models.sentence_files, job.model.name
        modes: tuple[PoolingMode, ...] = files.modes
        if spec.pooling != "auto":
            modes = ("lasttoken" if spec.pooling == "last" else spec.pooling,)
        elif not modes and not models.is_encoder:
            raise JobError(
                f"{name} has no sentence-transformers files, and may be a model for task generate; "
                "to embed with it all the same, set embed.pooling to last or mean"
            )
        modes = modes or ("mean",)  # as sentence-transformers does
        width = models.config.hidden_size * len(modes)
        if files.dense and files.dense[0].in_features != width:
            raise JobError(f"embed.pooling gives {width} numbers, which {name}'s dense layer does not take; remove it")
        width = files.dense[-1].out_features if files.dense else width
        self.dimensions = spec.dimensions or min(files.dimensions or width, width)
        if self.dimensions > width:
            raise JobError(f"embed.dimensions is {self.dimensions}, but {name} gives only {width}; lower it")
        self._normalizes = files.normalizes if spec.normalize == "auto" else spec.normalize
        self.needs = PromptNeeds(instruction=_instruction(job, models))
        self._pooling = Pooling(modes, 0 if files.pools_prompt else _length_of(self.needs.instruction, models))
        self.answer_schema = pa.schema(ANSWER_COLUMNS | {"embedding": pa.list_(pa.float32(), self.dimensions)})

    def _columns(self, vectors: Floats) -> Columns:
        values = self._embeddings(vectors, self.dimensions).ravel()
        return {"embedding": pa.FixedSizeListArray.from_arrays(values, self.dimensions)}

    def _embeddings(self, vectors: Floats, dimensions: int | None) -> Floats:
        vectors = vectors[:, :dimensions]
        if not self._normalizes:
            return vectors
        lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(1, keepdims=True))
        return np.asarray(vectors / np.maximum(lengths, 1e-12).astype(np.float32))


def _instruction(job: Job, models: Models) -> str:
    prompts, name = models.sentence_files.prompts, job.embed.prompt_name or models.sentence_files.default_prompt
    if name is not None and name not in prompts:
        known = f"choose from {', '.join(prompts)}" if prompts else "write its words in prompt.template"
        raise JobError(f"embed.prompt_name: the checkpoint has no prompt '{name}'{suggestion(name, prompts)}; {known}")
    return prompts[name] if name else ""


def _length_of(instruction: str, models: Models) -> int:
    """With the tokens that the tokenizer puts before a text."""
    tokens = models.tokenizer.encode(instruction) if instruction else []
    return len(tokens) - (tokens[-1] in models.tokenizer.all_special_ids) if tokens else 0


class ClassifyTask(PooledTask):
    answer_kind = "a classifier's outputs"

    def __init__(self, job: Job, models: Models, data: Input) -> None:
        names = models.config.id2label or {}
        self._labels = [str(names[number]) for number in range(len(names))]  # type: ignore[index]
        if len(set(self._labels)) < len(self._labels):
            raise JobError(f"{job.model.name} gives two of its outputs one name; mend id2label in its config.json")
        self._kind = "one output" if len(self._labels) == 1 else models.config.problem_type
        self._pooling = Pooling(() if models.is_encoder else ("lasttoken",))
        by_label, self._scorer = pa.struct([(label, pa.float32()) for label in self._labels]), None
        if self._kind == "one output":
            columns = {"score": pa.float32()}
        elif self._kind == "regression":
            columns = {"scores": by_label}
        else:
            kind = TagScorer if self._kind == "multi_label_classification" else LabelScorer
            self._scorer = kind(job, data.schema, self._labels)
            self._scorer.check_references(data)
            columns, self.calibration = self._scorer.answer_columns, calibration_for(job.label, self._scorer)
            self.derived_schema, self.derivation = self._scorer.derived_schema, self._scorer.derivation
        if not self._scorer:
            refuse_keys("label", job.label, "a checkpoint that gives numbers, and not labels", *LabelSpec.model_fields)
        self.answer_schema = pa.schema(ANSWER_COLUMNS | columns)

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return self._scorer.derive(inputs, answers) if self._scorer else []

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        return self._scorer.conclude(finished) if self._scorer else {}

    def _columns(self, vectors: Floats) -> Columns:
        if self._kind == "one output":
            return {"score": vectors[:, 0]}
        if not self._scorer:
            return {"scores": pa.StructArray.from_arrays(list(vectors.T), self._labels)}
        logits = vectors.astype(np.float64)
        if isinstance(self._scorer, TagScorer):
            return self._scorer.answers_from(np.exp(-np.logaddexp(0, -logits)))
        return self._scorer.answers_from(np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)))
