"""The plain data that passes between the driver and an actor. Imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "error"]
ErrorKind = Literal["input", "too_long", "worker"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
SpeculationMode = Literal["auto", "always", "never"]


class SetupError(Exception):
    """The model or the settings cannot work. The message is for the user, and names the fix."""


@dataclass(frozen=True)
class Checkpoint:
    name: str  # Hub name or absolute folder
    revision: str | None = None
    trust_remote_code: bool = False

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
    prefix_sharing: bool = True
    speculation: SpeculationMode = "auto"
    draft_tokens: int = 4


@dataclass(frozen=True)
class Placement:
    """What Ray gave an actor."""

    threads: int
    gpus: float = 0.0
    node_share: float = 1.0  # of the node's memory, where actors share a node


@dataclass(frozen=True)
class OutputFormat:
    """The tokens that a checkpoint's generation config gives a fixed role."""

    end_tokens: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    banned_runs: tuple[tuple[int, ...], ...] = ()
    forced_start: int | None = None  # follows a prompt that is the start token alone
    forced_end: tuple[int, ...] = ()  # takes the last place that `max_new_tokens` allows


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    format: OutputFormat = OutputFormat()


@dataclass(frozen=True)
class Request:
    row: int  # echoed in the result
    prompt: Sequence[int]
    decoding: Decoding
    identity: bytes = b""  # with the seed and the sample's index, fixes all sampling noise


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = None


@dataclass(frozen=True)
class RowError:
    kind: ErrorKind
    message: str


@dataclass(frozen=True)
class Result:
    """All of a row's samples, in order, or why it has none."""

    row: int
    outcome: list[Sample] | RowError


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
    cache_tokens: int
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """An actor's answer to one exchange. Counters are totals since it loaded."""

    results: list[Result] = field(default_factory=list)
    counters: Counters = field(default_factory=Counters)
    peak_memory_bytes: int = 0
