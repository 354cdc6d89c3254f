"""A row's request and its result, as plain data. Imports nothing heavy."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length"]
ErrorKind = Literal["input", "too_long", "invalid_output", "worker"]
Options = tuple[tuple[int, ...], ...]
# As sentence-transformers names them, and in the order in which its older files join several.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
TopLogprobs = list[tuple[int, float]]  # the likeliest tokens at one position, best first

MAX_TOP_LOGPROBS = 20
NO_ROW = -1


@dataclass(frozen=True)
class OutputFormat:
    """The tokens that a checkpoint's generation config gives a fixed role."""

    end_tokens: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    banned_runs: tuple[tuple[int, ...], ...] = ()
    forced_start: int | None = None  # is forced after a prompt that is only the start token
    forced_end: tuple[int, ...] = ()  # takes the last place that `max_new_tokens` allows


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "lark"]
    source: str  # a schema as JSON, a pattern, or rules


@dataclass(frozen=True)
class Tools:
    """What the driver needs to read an answer's calls. The engine does not use it."""

    definitions: str  # JSON
    may_call: bool = True
    max_calls: int | None = None
    must_call: bool = False
    answer_grammar: Grammar | None = None  # of an answer without calls; `Decoding.grammar` then allows either


@dataclass(frozen=True)
class Choices:
    """Continuations to score, in place of generating."""

    options: Options
    tolerance: float = 0.0  # options that together have at most this share of all options' probability may be skipped
    is_greedy: bool = False  # follows the likeliest allowed token, and scores only the option that this ends in
    labels: tuple[int, ...] = ()  # the label that each option stands for, in order; the engine does not use it


@dataclass(frozen=True)
class Pooling:
    """Asks for one vector for the whole prompt, in place of generating."""

    modes: tuple[PoolingMode, ...]  # their results are joined; none for an encoder's classification head
    first_token: int = 0  # those before it are an instruction that is not pooled
    second_text_start: int = 0  # of a pair, if the model gives its tokens another type
    text_starts: tuple[int, ...] = (0,)  # the prompt may be several texts end to end, each of which gets a vector
    dimensions: int | None = None  # that the driver keeps of each, if rows differ in that; the engine does not use it


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    format: OutputFormat = OutputFormat()
    num_beams: int = 1
    length_penalty: float = 1.0
    grammar: Grammar | None = None
    tools: Tools | None = None
    max_thinking_tokens: int | None = None  # as the job gives it; the engine reads `Request.thinking`
    top_logprobs: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    keep_special_tokens: bool = False
    leading_space: bool = True  # False drops it where a tokenizer does so at the start of a text


@dataclass(frozen=True)
class ReasoningDelimiters:
    """The texts that separate a model's reasoning from its answer."""

    opening: str
    closing: str
    # For models that write the reasoning and the answer as separate messages: the text that starts the next
    # message, and the header that marks it as the answer.
    separator: str = ""
    answer_header: str = ""


@dataclass(frozen=True)
class Thinking:
    """Reasoning may come before the answer. Grammars, choices and stop strings apply only after it."""

    delimiters: ReasoningDelimiters
    is_open: bool  # whether the prompt ends inside the reasoning; otherwise the model may open it
    max_tokens: int | None = None  # the thinking budget
    forced_closing: tuple[int, ...] = ()  # tokens to force once the thinking budget is spent
    # Tokens to force between the model's own end-of-reasoning delimiter and the answer. None forces nothing.
    answer_lead: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class EncoderInput:
    key: bytes
    length: int  # of the encoder's output
    data: Any  # token ids, or a float32 waveform

    @classmethod
    def of_tokens(cls, tokens: Sequence[int]) -> "EncoderInput":
        ids = array("i", tokens)
        return cls(ids.tobytes(), len(ids), ids)

    @classmethod
    def of_speech(cls, waveform: Any, length: int) -> "EncoderInput":
        return cls(hashlib.blake2b(waveform.tobytes(), digest_size=16).digest(), length, waveform)


@dataclass(frozen=True, eq=False)
class ImageInput:
    """An image whose features replace the image tokens in `prompt[start:end]`, which begins and ends with one."""

    key: bytes  # a hash of `content`
    content: bytes  # the file, which is far smaller than its pixels
    start: int
    end: int
    grid: tuple[int, int, int] | None = None  # its tokens by time, height and width, where positions have those axes


@dataclass(frozen=True)
class DetectedPrefix:
    """The model ends the prompt itself, with its likeliest choice and then `rest`: Whisper's language."""

    choices: tuple[int, ...]
    rest: tuple[int, ...]


@dataclass
class Request:
    """Never changed, but not frozen: the driver makes one for every row, and that would take three times as long."""

    row: int  # echoed in the result
    prompt: Sequence[int]
    decoding: Decoding
    identity: bytes = b""  # with the seed and the sample's index, fixes all sampling noise
    # For an encoder-decoder, whose `prompt` is the decoder's start. The windows of a long recording
    # are decoded side by side, and their answers joined.
    encoder_inputs: tuple[EncoderInput, ...] = ()
    detected_prefix: DetectedPrefix | None = None
    first_sample: int = 0  # those before it are known already
    choices: Choices | None = None
    images: tuple[ImageInput, ...] = ()
    fork_length: int = 0  # other requests have the same first tokens, up to here: they are computed once
    thinking: Thinking | None = None
    pooling: Pooling | None = None
    follows: int = NO_ROW  # the row whose conversation it continues, and whose KV cache it should find still there
    is_followed: bool = False  # another request may continue its conversation

    @property
    def num_input_tokens(self) -> int:
        return sum(each.length for each in self.encoder_inputs) if self.encoder_inputs else len(self.prompt)

    @property
    def num_windows(self) -> int:
        """The parts of a recording, or the texts to pool, each of which runs by itself."""
        return len(self.pooling.text_starts) if self.pooling else len(self.encoder_inputs) or 1

    def window(self, number: int) -> "Request":
        """With only that one of several texts to pool."""
        if not self.pooling or self.num_windows == 1:
            return self
        start, end = (*self.pooling.text_starts, len(self.prompt))[number : number + 2]
        return replace(self, prompt=self.prompt[start:end], pooling=replace(self.pooling, text_starts=(0,)))

    @property
    def width(self) -> int:
        """Sequences that one window runs at a time."""
        decoding = self.decoding
        return decoding.num_beams if decoding.num_beams > 1 else decoding.n - self.first_sample

    @property
    def num_sequences(self) -> int:
        """The request's weight when work is divided among actors."""
        return self.width * self.num_windows if self.encoder_inputs or self.pooling else self.width

    @property
    def max_new_tokens(self) -> int:
        """The total over all of its sequences."""
        num_generated = self.decoding.max_new_tokens * self.num_sequences
        if not self.choices:
            return num_generated
        return sum(map(len, self.choices.options)) + (num_generated if self.thinking else 0)


@dataclass(frozen=True)
class Sample:
    """`text` is the answer alone. Tokens and log-probabilities cover the reasoning too."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    reasoning: str | None = None
    answer_start: int | None = 0  # in `tokens`; None if they end before the answer begins
    num_skipped_characters: int = 0  # the end of a delimiter and white space, which precede the text at `answer_start`


@dataclass(frozen=True)
class Scores:
    """The lists have an entry for each option. A skipped option's log-probability is minus infinity."""

    logprobs: list[float]
    is_likeliest: list[bool]  # whether each of its tokens is the model's first choice
    reasoning_sample: Sample | None = None  # what was generated between the prompt and the options


@dataclass(frozen=True)
class Vector:
    """An embedding before it is normalized, or a classifier's logits. Those of several texts are end to end."""

    values: bytes  # float32


Answer = list[Sample] | Scores | Vector


@dataclass(frozen=True)
class RowError:
    kind: ErrorKind
    message: str
    is_transient: bool = False  # the cause is the machine or a file, and not the row

    @property
    def is_retryable(self) -> bool:
        return self.is_transient or self.kind == "worker"


@dataclass(frozen=True)
class Result:
    """All of a row's samples, in order, or why it has none."""

    row: int
    outcome: Answer | RowError
    detected_tokens: Sequence[int] = ()  # of the last window to finish
