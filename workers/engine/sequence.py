"""The state of one sample of one row."""

from dataclasses import dataclass, field

from cachelib.manager import CachedSequence
from workers.messages import Request, Sample
from workers.sampling.noise import noise_key
from workers.sampling.rules import Draw


@dataclass(eq=False)
class Row:
    request: Request
    max_length: int  # prompt and answer
    samples: dict[int, Sample] = field(default_factory=dict)  # the finished ones, by index


@dataclass(eq=False)
class Sequence:
    """Knows its tokens. How many of them are computed, only the cache knows."""

    row: Row
    sample_index: int
    noise_key: int
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guesses at the next tokens, for one step
    cached: CachedSequence | None = None  # None while waiting

    @classmethod
    def start(cls, row: Row, sample_index: int) -> "Sequence":
        request = row.request
        key = noise_key(request.decoding.seed, request.identity, sample_index)
        return cls(row, sample_index, key, list(request.prompt))

    def draw(self, draft: list[int]) -> Draw:
        return Draw(self.row.request.decoding, self.noise_key, self.prompt_length, self.tokens, draft)

    @property
    def prompt_length(self) -> int:
        return len(self.row.request.prompt)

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
        return len(self.tokens) - (self.cached.length if self.cached else 0)

    @property
    def num_seats(self) -> int:
        """Places in the batch: until its first token, a sequence stands for all its row's samples."""
        return 1 if self.num_generated else self.row.request.decoding.n

    @property
    def is_decoding(self) -> bool:
        return self.num_generated > 0 and self.num_uncomputed == 1
