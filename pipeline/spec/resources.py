"""The keys that name the model, and what it runs on."""

from typing import Annotated, Self

from pydantic import (
    ByteSize,
    Field,
    model_validator,
)

from pipeline.spec.section import AsPath, Auto, Count, Location, Section, Text
from workers.protocol.engine import CacheDtypeName, DtypeName, KernelsName, SpeculationMode


class ModelSpec(Section):
    name: Annotated[str, AsPath] = ""  # only a job that scores a column of predictions has none
    revision: Text | None = None
    tokenizer: Location | None = None
    assistant: Location | None = None
    adapter: Location | None = None
    dtype: DtypeName = "auto"
    long_context: bool = False
    trust_remote_code: bool = False


class EngineSpec(Section):
    chunk_tokens: Auto | Annotated[int, Field(ge=1, le=2**20)] = "auto"
    max_sequences: Auto | Annotated[int, Field(ge=1, le=100_000)] = "auto"
    cache_memory: Auto | Annotated[ByteSize, Field(gt=0, le=2**44)] = "auto"
    cache_dtype: CacheDtypeName = "auto"
    prefix_sharing: bool = True
    speculation: SpeculationMode = "auto"
    draft_tokens: Annotated[int, Field(ge=1, le=256)] = 4
    kernels: KernelsName = "auto"


class ClusterSpec(Section):
    actors: Auto | Count = "auto"
    min_actors: Count = 1
    accelerator_type: Text | None = None
    wait_seconds: Annotated[float, Field(gt=0)] = 900
    load_seconds: Annotated[float, Field(gt=0)] = 3600
    hang_seconds: Annotated[float, Field(gt=0)] = 300
    gpus_per_actor: Auto | Annotated[float, Field(ge=0)] = "auto"
    cpus_per_actor: Auto | Count = "auto"
    prompt_workers: Auto | Annotated[int, Field(ge=0, le=1024)] = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.actors != "auto" and self.min_actors > self.actors:
            raise ValueError(f"min_actors ({self.min_actors}) exceeds actors ({self.actors})")
        if self.accelerator_type and self.gpus_per_actor == 0:
            raise ValueError("accelerator_type asks for a GPU, but gpus_per_actor is 0")
        if self.gpus_per_actor != "auto" and self.gpus_per_actor > 1 and self.gpus_per_actor % 1:
            raise ValueError(f"gpus_per_actor above 1 must be a whole number, not {self.gpus_per_actor:g}")
        return self
