"""What the driver tells an actor about its engine, and what the actor reports. Imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal

from workers.protocol.requests import Result

DtypeName = Literal["auto", "float32", "bfloat16", "float16", "int16", "int8", "fp8"]
CacheDtypeName = Literal["auto", "int8", "int4"]
SpeculationMode = Literal["auto", "always", "never"]
KernelsName = Literal["auto", "no-graphs", "torch"]  # each is one step down from the one before
HeadName = Literal["embed", "classify"]

CPU_SEQUENCES, GPU_SEQUENCES = 128, 512  # in a step, unless the job says otherwise


class SetupError(Exception):
    """The model or the settings cannot work. The message is for the user, and names the fix."""


class UnavailableError(SetupError):
    """The job may be sound: this node's device, disk or network fails, or the Hub does."""


class FatalCudaError(UnavailableError):
    """Loading broke the CUDA context, so only a new process can try slower kernels."""


@dataclass(frozen=True)
class Checkpoint:
    name: str  # Hub name or absolute folder
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: "Checkpoint | None" = None  # a LoRA to merge
    head: HeadName | None = None  # what it is loaded to give, if not the next token
    long_context: bool = False  # LongRoPE's long factors apply at every position
    max_pixels: int | None = None  # that its processor gives the vision tower for one image

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class EngineSettings:
    """None means: chosen for the device."""

    model: Checkpoint
    tokenizer: Checkpoint
    assistant: Checkpoint | None = None
    dtype: DtypeName = "auto"
    chunk_tokens: int | None = None
    max_sequences: int | None = None
    cache_bytes: int | None = None
    cache_dtype: CacheDtypeName = "auto"
    prefix_sharing: bool = True
    speculation: SpeculationMode = "auto"
    draft_tokens: int = 4
    kernels: KernelsName = "auto"
    with_images: bool = False  # whether rows may have images, so that the model needs its vision tower

    @property
    def cache_bits(self) -> int | None:
        return {"auto": None, "int8": 8, "int4": 4}[self.cache_dtype]


@dataclass(frozen=True)
class Placement:
    """What Ray gave an actor."""

    threads: int
    gpus: float = 0.0
    node_share: float = 1.0  # of the node's memory, where actors share a node


@dataclass
class Counters:
    prompt_tokens_computed: int = 0
    generated_tokens: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class EngineInfo:
    device: str
    dtype: str
    threads: int
    attention: str
    model_path: str
    chunk_tokens: int
    max_sequences: int
    cache_tokens: int | None  # None for a model without attention
    cache_loss: float | None = None  # expected rise in perplexity from a quantized cache
    warnings: tuple[str, ...] = ()
    weights: str = "float32"  # their stored format
    batch_invariant: bool = False  # the kernels promise it, and the probe found it so
    steps_in_flight: int = 1
    auto_dtype: str = "float32"  # what `auto` means on this device
    kernels: KernelsName = "auto"  # the job's, or lower after a fatal CUDA error


@dataclass(frozen=True)
class Report:
    """An actor's answer to one exchange. Counters are totals since the job began."""

    results: list[Result] = field(default_factory=list)
    counters: Counters = field(default_factory=Counters)
    peak_memory_bytes: int = 0
    steps: int = 0
    chunk_tokens: int = 0  # lower than at load for a while after memory has run out
    warnings: tuple[str, ...] = ()  # all so far


@dataclass(frozen=True)
class QuantizationLoss:
    """Rises are shares: 0.02 is 2%."""

    perplexity_rise: float  # on the given tokens
    expected_rise: float  # on text drawn from the model itself; steadier on a short sample
    same_best_token: float


@dataclass(frozen=True)
class Difference:
    sample_index: int
    position: int
    kind: Literal["token", "beam", "log-probability", "vector"]
    gap: float
    is_near_tie: bool


@dataclass(frozen=True)
class Comparison:
    row: int
    num_tokens: int
    logprob_error: float  # the largest; of an embedding or a classifier's logits, their relative error
    differences: list[Difference]


@dataclass(frozen=True)
class Verification:
    engine: EngineInfo
    comparisons: list[Comparison]
    errors: list[str]  # of rows that the engine could not answer
    loss: QuantizationLoss | None
