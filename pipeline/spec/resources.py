"""The keys that name the model, and what it runs on."""

from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from pipeline.spec.section import AsPath, Auto, Count, Location, Section, Text
from workers.protocol.engine import CacheDtypeName, DtypeName, KernelsName, SpeculationMode


class ModelSpec(Section):
    name: Annotated[str, AsPath] = ""
    """A Hub name or a folder, which may be [quantized](quantization.md). It is required, unless the job [scores
    existing predictions](eval.md#scoring-existing-predictions)."""
    revision: Text | None = None
    """A branch, tag or commit; `main` by default. It is resolved to one commit, which every actor loads."""
    tokenizer: Location | None = None
    """A Hub name or a folder, to use in place of the model's own tokenizer."""
    assistant: Location | None = None
    """A draft model for speculative decoding. It needs the same tokenizer, but its vocabulary may be padded
    differently."""
    adapter: Location | None = None
    """A PEFT [LoRA adapter](models.md#adapters), which is merged into the weights at load."""
    dtype: DtypeName = "auto"
    """`auto` is [`int16`](quantization.md#int16) on a CPU, `bfloat16` on a GPU that supports it, and otherwise
    `float32`. `int8` and `fp8` are [W8A8](quantization.md#w8a8)."""
    long_context: bool = False
    """Runs a [LongRoPE](models.md#longrope) model, such as Phi-4-mini, at its full context. This changes the answers of
    short rows too."""
    trust_remote_code: bool = False
    """Allows a checkpoint's own Python code to run."""


class EngineSpec(Section):
    chunk_tokens: Auto | Annotated[int, Field(ge=1, le=2**20)] = "auto"
    """The most tokens in one forward pass. `auto` [depends on the device](job-file.md#batch-and-cache-sizes)."""
    max_sequences: Auto | Annotated[int, Field(ge=1, le=100_000)] = "auto"
    """The most sequences in one forward pass. `auto` [depends on the device](job-file.md#batch-and-cache-sizes)."""
    cache_memory: Auto | Annotated[ByteSize, Field(gt=0, le=2**44)] = "auto"
    """The size of each actor's KV cache, such as `2GiB`. `auto` [depends on the free
    memory](job-file.md#batch-and-cache-sizes)."""
    cache_dtype: CacheDtypeName = "auto"
    """`auto` is the model's dtype. The others give a [quantized KV cache](quantization.md#a-quantized-kv-cache)."""
    prefix_sharing: bool = True
    """Prefix caching: a prefix that several rows share is computed once."""
    speculation: SpeculationMode = "auto"
    """When to use [speculative decoding](job-file.md#speculative-decoding). `auto` uses it while it is faster."""
    draft_tokens: Annotated[int, Field(ge=1, le=256)] = 4
    """The length of each draft under `speculation: always`."""
    kernels: KernelsName = "auto"
    """`auto` takes the fastest [kernels](gpus.md#kernels) that pass the checks at load."""


class ClusterSpec(Section):
    actors: Auto | Count = "auto"
    """How many copies of the model to run. `auto` is one for each free GPU, and [fills the CPUs](clusters.md#actors) if
    there is none."""
    min_actors: Count = 1
    """Work starts when this many actors have loaded the model. The others join as they become ready."""
    accelerator_type: Text | None = None
    """Ray's name for the GPU model to run on, such as `L4`."""
    wait_seconds: Annotated[float, Field(gt=0)] = 900
    """How long to wait for the cluster to have room for `min_actors`. Loading is not counted."""
    load_seconds: Annotated[float, Field(gt=0)] = 3600
    """An actor that has not downloaded and loaded the model in this time is given up."""
    hang_seconds: Annotated[float, Field(gt=0)] = 300
    """An actor that holds rows and finishes no step for this long is replaced."""
    gpus_per_actor: Auto | Annotated[float, Field(ge=0)] = "auto"
    """`auto` is 1 if the cluster has a GPU, and otherwise 0, with a warning. A fraction shares a GPU, and 2 or more
    [split the model](gpus.md#sharing-and-splitting)."""
    cpus_per_actor: Auto | Count = "auto"
    """The CPUs that each actor reserves, and its threads, up to its container's CPU quota. Beside a GPU, `auto` is at
    most 4."""
    prompt_workers: Auto | Annotated[int, Field(ge=0, le=1024)] = "auto"
    """How many processes [build prompts](clusters.md#prompt-workers) beside the actors. With 0, the driver builds them
    all."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.actors != "auto" and self.min_actors > self.actors:
            raise ValueError(f"min_actors ({self.min_actors}) exceeds actors ({self.actors})")
        if self.accelerator_type and self.gpus_per_actor == 0:
            raise ValueError("accelerator_type asks for a GPU, but gpus_per_actor is 0")
        if self.gpus_per_actor != "auto" and self.gpus_per_actor > 1 and self.gpus_per_actor % 1:
            raise ValueError(f"gpus_per_actor above 1 must be a whole number, not {self.gpus_per_actor:g}")
        return self
