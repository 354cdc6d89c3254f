"""The state of a row, and of each sequence that it runs."""

from dataclasses import dataclass, field, replace

from cachelib.sequence import CachedSequence
from workers.messages import Answer, Decoding, EncoderInput, Request, RowError, Sample
from workers.sampling.grammar import Guide, Guides
from workers.sampling.noise import noise_key
from workers.sampling.rules import Draw

Outcome = Answer | RowError


@dataclass(eq=False)
class Row:
    """One prompt to continue: a request, or one window of its recording."""

    request: Request
    context_length: int
    guides: Guides
    window: int = 0
    windows: dict[int, Outcome] = field(default_factory=dict)  # the finished ones; shared by a request's rows
    samples: dict[int, Sample] = field(default_factory=dict)  # the finished ones, by index
    outcome: Outcome | None = None
    filled_blank: tuple[int, ...] = ()

    @property
    def decoding(self) -> Decoding:
        return self.request.decoding

    @property
    def source(self) -> EncoderInput | None:
        return self.request.sources[self.window] if self.request.sources else None

    @property
    def max_length(self) -> int:
        """Of prompt and answer together."""
        return min(len(self.request.prompt) + self.decoding.max_new_tokens, self.context_length)

    def noise_key(self, sample_index: int) -> int:
        window = b":%d" % self.window if self.window else b""
        return noise_key(self.decoding.seed, self.request.identity + window, sample_index)


@dataclass(eq=False)
class Sequence:
    """A sample, a beam or a branch of options. How many of its tokens are computed, only the cache knows."""

    row: Row
    sample_index: int
    noise_key: int
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guesses at the next tokens, for one step
    cached: CachedSequence | None = None  # None unless running
    wanted_from: int | None = None  # in a branch of options: the first token whose logits are wanted
    guide: Guide | None = None

    @classmethod
    def start(cls, row: Row, sample_index: int) -> "Sequence":
        guide = row.guides.for_sequence(row.decoding)
        return cls(row, sample_index, row.noise_key(sample_index), list(row.request.prompt), guide=guide)

    def branch(self) -> "Sequence":
        return replace(self, tokens=list(self.tokens), logprobs=list(self.logprobs), cached=None)

    def append(self, token: int, logprob: float | None) -> None:
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)

    def draw(self, draft: list[int]) -> Draw:
        return Draw(self.row.decoding, self.noise_key, self.prompt_length, self.tokens, draft, self.guide)

    @property
    def prompt_length(self) -> int:
        return len(self.row.request.prompt)

    @property
    def num_unwatched(self) -> int:
        """Leading tokens whose logits are not wanted, so that they may come from the cache."""
        return len(self.tokens) - 1 if self.wanted_from is None else self.wanted_from

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_remaining(self) -> int:
        return self.row.max_length - len(self.tokens)

    @property
    def num_uncomputed(self) -> int:
        """Zero only for a beam or a branch that waits for the others of its row."""
        return len(self.tokens) - (self.cached.length if self.cached else 0)

    @property
    def num_seats(self) -> int:
        """Places in the batch: until its first token, a sequence stands for all its row's."""
        return 1 if self.num_generated else self.row.request.width

    @property
    def is_decoding(self) -> bool:
        return self.num_generated > 0 and self.num_uncomputed == 1
