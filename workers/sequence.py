"""The engine's sequences: an object for what seldom changes, and a row of one table for what every step reads."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from cachelib.arrays import Bools, Ints, grown
from cachelib.tokens import TokenTable
from workers.messages import Answer, Decoding, EncoderInput, Request, RowError, Sample

Outcome = Answer | RowError

# A sequence's status. A parked one is in no queue: a beam or a branch that was preempted while it had nothing to run.
PARKED, WAITING, RUNNING, IN_FLIGHT = range(4)
# What becomes of its logits.
SAMPLED, BEAM, SCORED, DETECTED = range(4)
LAST_TOKEN = -1
MIN_TEMPERATURE = float(np.finfo(np.float32).tiny)

SETTINGS = np.dtype(
    [
        ("kind", np.int64),
        ("prompt_length", np.int64),
        ("max_length", np.int64),
        ("width", np.int64),  # of its group
        ("top_k", np.int64),  # 0 for none
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("has_rules", np.bool_),  # penalties or bans
        ("has_bans", np.bool_),
        ("has_grammar", np.bool_),
        ("has_stop_strings", np.bool_),
        ("wants_logprobs", np.bool_),
    ],
    align=True,
)


class TokenGuide(Protocol):
    def allowed(self, answer: list[int]) -> bytes:
        """A bit for each token."""


@dataclass(eq=False, slots=True)
class RequestState:
    request: Request
    window_outcomes: dict[int, Outcome] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences that continue one prompt: that of a request, or of one window of its recording."""

    state: RequestState
    request: Request  # the state's, until the model has completed its prompt
    context_length: int
    window: int = 0
    members: dict[int, "Sequence"] = field(default_factory=dict)  # by id
    samples: dict[int, Sample] = field(default_factory=dict)  # the finished ones, by index
    search: object = None  # the state of its beam search or its scoring
    outcome: Outcome | None = None
    detected_tokens: tuple[int, ...] = ()

    @property
    def decoding(self) -> Decoding:
        return self.request.decoding

    @property
    def source(self) -> EncoderInput | None:
        return self.request.sources[self.window] if self.request.sources else None

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def max_length(self) -> int:
        """Of prompt and answer together."""
        return min(self.prompt_length + self.decoding.max_new_tokens, self.context_length)


@dataclass(eq=False, slots=True)
class Sequence:
    """A sample, a beam or a branch of options."""

    id: int
    group: SequenceGroup
    sample_index: int
    logprobs: list[float] = field(default_factory=list)
    guide: TokenGuide | None = None


class SequenceTable:
    """Arrays are by id. The token table knows how many tokens a sequence has, and a cache how many are computed."""

    def __init__(self) -> None:
        self.tokens = TokenTable()
        self.settings = np.zeros(0, SETTINGS)
        self.statuses = np.zeros(0, np.int8)
        self.priorities = np.zeros(0, np.int64)  # of running sequences: the oldest has the lowest
        self.noise_keys = np.zeros(0, np.uint64)
        self.num_draft_tokens = np.zeros(0, np.int64)  # guesses that stand behind the known tokens, for one step
        self.first_logit_positions = np.zeros(0, np.int64)  # LAST_TOKEN, except in a branch of options
        self.ended: list[SequenceGroup] = []  # for the engine to take
        self._end_tokens: set[int] = set()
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
        self._end_tokens |= group.decoding.format.end_tokens
        return sequence

    def branch(self, parent: Sequence) -> Sequence:
        child_id = self.tokens.copy(parent.id)
        child = self._register(Sequence(child_id, parent.group, parent.sample_index, list(parent.logprobs)))
        self.settings[child_id] = self.settings[parent.id]
        return child

    def configure(self, sequence: Sequence) -> None:
        """Copies the settings of its group's request."""
        self.settings[sequence.id] = _settings_of(sequence.group)

    def remove(self, sequence: Sequence) -> None:
        del self._by_id[sequence.id], sequence.group.members[sequence.id]
        self.tokens.remove(sequence.id)

    def end(self, group: SequenceGroup, outcome: Outcome) -> None:
        """The first outcome stands."""
        if group.outcome is None:
            group.outcome = outcome
            self.ended.append(group)

    def is_end_token(self, tokens: Ints) -> Bools:
        """Of any request so far."""
        return np.isin(tokens, list(self._end_tokens))

    def generated(self, sequence: Sequence) -> Ints:
        return self.tokens[sequence.id][sequence.group.prompt_length :]

    def first_logit_position(self, ids: Ints) -> Ints:
        """The tokens before it may come from the cache."""
        positions = self.first_logit_positions[ids]
        return np.where(positions == LAST_TOKEN, self.tokens.lengths[ids] - 1, positions)

    def _register(self, sequence: Sequence) -> Sequence:
        if (size := len(self.tokens.lengths)) > len(self.settings):
            self.settings = grown(self.settings, size)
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
    if request.detected_prefix:
        return DETECTED
    if request.choices:
        return SCORED
    return BEAM if request.decoding.num_beams > 1 else SAMPLED


def _settings_of(group: SequenceGroup) -> tuple[float, ...]:
    """In the order of SETTINGS."""
    decoding, output = group.decoding, group.decoding.format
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
        decoding.temperature and max(decoding.temperature, MIN_TEMPERATURE),
        decoding.top_p,
        decoding.min_p,
        decoding.repetition_penalty,
        decoding.presence_penalty,
        decoding.frequency_penalty,
        bool(has_penalties or has_bans),
        bool(has_bans),
        decoding.grammar is not None,
        bool(decoding.stop),
        decoding.logprobs,
    )
