"""The engine's sequences: an object for what seldom changes, and a row of one table for what every step reads."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from cachelib.arrays import Bools, Ints, grown
from cachelib.tokens import TokenTable
from workers.protocol.requests import Answer, Decoding, EncoderInput, Request, RowError, Sample, Thinking, TopLogprobs

Outcome = Answer | RowError

# A sequence's status. A parked one is in no queue: a beam or a branch that was preempted while it had nothing to run.
PARKED, WAITING, RUNNING, IN_FLIGHT = range(4)
# Which `LogitsConsumer` gets its logits.
SAMPLED, BEAM, SCORED, DETECTED, POOLED = range(5)
# The phase of its response. It is BETWEEN until its text shows whether reasoning or the answer comes next.
ANSWERING, THINKING, BETWEEN = range(3)
LAST_TOKEN = -1
NEVER = 1 << 62  # a position
MIN_TEMPERATURE = float(np.finfo(np.float32).tiny)

SETTINGS = np.dtype(
    [
        ("kind", np.int64),
        ("prompt_length", np.int64),
        ("max_length", np.int64),
        ("width", np.int64),  # of its group
        ("top_k", np.int64),  # 0 for none
        ("end_set", np.int64),  # its end tokens, among `SequenceTable.end_sets`
        ("top_logprobs", np.int64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("has_rules", np.bool_),  # biases, penalties or bans
        ("has_bias", np.bool_),
        ("has_bans", np.bool_),
        ("has_grammar", np.bool_),
        ("has_stop_strings", np.bool_),
        ("has_thinking_budget", np.bool_),
        ("wants_logprobs", np.bool_),  # of its own tokens, or the top ones
    ],
    align=True,
)
# Each sequence's `ReasoningState`, with positions that count the prompt too.
REASONING_STATES = np.dtype([(name, np.int64) for name in ("phase", "start", "end", "forced_end", "answer_start")])


class ReasoningState(NamedTuple):
    """Where the reasoning and the answer lie among a sequence's generated tokens."""

    phase: int
    start: int | None = None  # None until the reasoning opens
    end: int = 0  # in the THINKING phase, the latest place at which the reasoning can end
    forced: tuple[int, ...] = ()  # the tokens from `end` on, which the model does not choose
    answer_start: int = 0  # in the BETWEEN phase, the earliest place at which the answer can start
    num_skipped_characters: int = 0  # that precede the answer in the text at `answer_start`

    @property
    def forced_end(self) -> int:
        return self.end + len(self.forced)


NO_REASONING = ReasoningState(ANSWERING)


def first_reasoning_state(request: Request) -> ReasoningState:
    if request.thinking is None:
        return NO_REASONING
    return opened_reasoning(request.thinking, 0, 0) if request.thinking.is_open else ReasoningState(BETWEEN)


def opened_reasoning(thinking: Thinking, start: int, num_generated: int) -> ReasoningState:
    end = NEVER if thinking.max_tokens is None else max(start + thinking.max_tokens, num_generated)
    return ReasoningState(THINKING, start, end, thinking.forced_closing)


class TokenGuide(Protocol):
    def allowed(self, answer: list[int]) -> bytes:
        """Returns a mask with a bit for each token."""


@dataclass(eq=False, slots=True)
class RequestState:
    request: Request
    window_outcomes: dict[int, Outcome] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences that continue one prompt: that of a request, or of one window of its recording."""

    state: RequestState
    request: Request  # `state.request`, until a detected prefix or the reasoning before choices extends the prompt
    context_length: int
    window: int = 0
    members: dict[int, "Sequence"] = field(default_factory=dict)  # by id
    samples: dict[int, Sample] = field(default_factory=dict)  # the finished ones, by index
    search: object = None  # the state of its beam search, its scoring or its pooling
    outcome: Outcome | None = None
    detected_tokens: tuple[int, ...] = ()
    reasoning_before_choices: Sample | None = None

    @property
    def decoding(self) -> Decoding:
        return self.request.decoding

    @property
    def encoder_input(self) -> EncoderInput | None:
        return self.request.encoder_inputs[self.window] if self.request.encoder_inputs else None

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def max_length(self) -> int:
        """The limit on the prompt and the answer together."""
        return min(self.prompt_length + self.decoding.max_new_tokens, self.context_length)


@dataclass(eq=False, slots=True)
class Sequence:
    """A sample, a beam or a branch of options."""

    id: int
    group: SequenceGroup
    sample_index: int
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    guide: TokenGuide | None = None
    reasoning: ReasoningState = NO_REASONING  # set through the table


class SequenceTable:
    """Arrays are by id. The token table knows how many tokens a sequence has, and a cache how many are computed."""

    def __init__(self) -> None:
        self.tokens = TokenTable()
        self.settings = np.zeros(0, SETTINGS)
        self.reasoning_states = np.zeros(0, REASONING_STATES)
        self.statuses = np.zeros(0, np.int8)
        self.priorities = np.zeros(0, np.int64)  # of running sequences: the oldest has the lowest
        self.noise_keys = np.zeros(0, np.uint64)
        self.num_draft_tokens = np.zeros(0, np.int64)  # they follow the known tokens, for one step
        self.first_logit_positions = np.zeros(0, np.int64)  # LAST_TOKEN, except for options and pooling
        self.ended: list[SequenceGroup] = []  # for the engine to take
        self.end_sets: list[frozenset[int]] = []  # of all requests so far
        self._end_tokens: list[int] = []
        self._by_id: dict[int, Sequence] = {}

    def __getitem__(self, sequence_id: int) -> Sequence:
        return self._by_id[sequence_id]

    def __len__(self) -> int:
        return len(self._by_id)

    def all(self) -> list[Sequence]:
        return list(self._by_id.values())

    def start(self, group: SequenceGroup, sample_index: int) -> Sequence:
        sequence = self._register(Sequence(self.tokens.add(group.request.prompt), group, sample_index))
        self.configure(sequence)
        if (pooling := group.request.pooling) and pooling.modes != ("lasttoken",):
            self.first_logit_positions[sequence.id] = pooling.first_token
        return sequence

    def branch(self, parent: Sequence) -> Sequence:
        child_id = self.tokens.copy(parent.id)
        child = self._register(Sequence(child_id, parent.group, parent.sample_index, list(parent.logprobs)))
        self.settings[child_id] = self.settings[parent.id]
        child.reasoning, self.reasoning_states[child_id] = parent.reasoning, self.reasoning_states[parent.id]
        return child

    def configure(self, sequence: Sequence) -> None:
        """Copies the settings of its group's request."""
        group = sequence.group
        if (end_set := group.decoding.format.end_tokens) not in self.end_sets:
            self.end_sets.append(end_set)
            self._end_tokens = list({*self._end_tokens, *end_set})
        self.settings[sequence.id] = _settings_of(group, self.end_sets.index(end_set))
        self.set_reasoning(sequence, first_reasoning_state(group.request))

    def set_reasoning(self, sequence: Sequence, reasoning: ReasoningState) -> None:
        sequence.reasoning, offset = reasoning, sequence.group.prompt_length
        answer_start = reasoning.answer_start if reasoning.phase == ANSWERING else NEVER
        positions = (reasoning.start or 0, reasoning.end, reasoning.forced_end, answer_start)
        self.reasoning_states[sequence.id] = (reasoning.phase, *(offset + position for position in positions))

    def remove(self, sequence: Sequence) -> None:
        del self._by_id[sequence.id], sequence.group.members[sequence.id]
        self.tokens.remove(sequence.id)

    def end(self, group: SequenceGroup, outcome: Outcome) -> None:
        """A group that has ended already keeps its first outcome."""
        if group.outcome is None:
            group.outcome = outcome
            self.ended.append(group)

    def is_end_token(self, tokens: Ints) -> Bools:
        """Whether each token is an end token of any request so far."""
        return np.isin(tokens, self._end_tokens)

    def generated(self, sequence: Sequence) -> Ints:
        return self.tokens[sequence.id][sequence.group.prompt_length :]

    def first_logit_position(self, ids: Ints) -> Ints:
        """The first position whose logits are needed. The tokens before it may come from the prefix cache."""
        positions = self.first_logit_positions[ids]
        return np.where(positions == LAST_TOKEN, self.tokens.lengths[ids] - 1, positions)

    def _register(self, sequence: Sequence) -> Sequence:
        if (size := len(self.tokens.lengths)) > len(self.settings):
            self.settings = grown(self.settings, size)
            self.reasoning_states = grown(self.reasoning_states, size)
            self.statuses = grown(self.statuses, size)
            self.priorities = grown(self.priorities, size)
            self.noise_keys = grown(self.noise_keys, size)
            self.num_draft_tokens = grown(self.num_draft_tokens, size)
            self.first_logit_positions = grown(self.first_logit_positions, size)
        self.num_draft_tokens[sequence.id] = 0
        self.first_logit_positions[sequence.id] = LAST_TOKEN
        self._by_id[sequence.id] = sequence.group.members[sequence.id] = sequence
        return sequence


def _kind_of(request: Request) -> int:
    if request.pooling:
        return POOLED
    if request.detected_prefix:
        return DETECTED
    if request.choices and not request.thinking:
        return SCORED
    return BEAM if request.decoding.num_beams > 1 else SAMPLED


def _settings_of(group: SequenceGroup, end_set: int) -> tuple[float, ...]:
    """The values are in the order of SETTINGS."""
    decoding, output, thinking = group.decoding, group.decoding.format, group.request.thinking
    has_penalties = decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty
    is_forced = output.forced_end or output.forced_start is not None
    is_suppressed = output.suppressed or output.suppressed_first or output.banned_runs
    has_bans = is_forced or is_suppressed or decoding.min_new_tokens or decoding.no_repeat_ngram_size
    return (
        _kind_of(group.request),
        group.prompt_length,
        group.max_length,
        group.request.width,
        decoding.top_k or 0,
        end_set,
        decoding.top_logprobs,
        decoding.temperature and max(decoding.temperature, MIN_TEMPERATURE),
        decoding.top_p,
        decoding.min_p,
        decoding.repetition_penalty,
        decoding.presence_penalty,
        decoding.frequency_penalty,
        bool(decoding.logit_bias or has_penalties or has_bans),
        bool(decoding.logit_bias),
        bool(has_bans),
        decoding.grammar is not None,
        bool(decoding.stop),
        thinking is not None and thinking.max_tokens is not None,
        decoding.logprobs or decoding.top_logprobs > 0,
    )
