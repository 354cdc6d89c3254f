"""Decides which tokens each step runs. Holds no tensors.

There are no phases: a sequence has tokens known and tokens computed, and a step spends its budget
on closing those gaps, oldest sequence first. When the cache is full the newest sequence gives up
its blocks, so the oldest always advances and the loop cannot deadlock.
"""

from collections import deque
from dataclasses import dataclass, field

from cachelib.layout import blocks_for
from cachelib.manager import CacheManager, Segment
from workers.engine.sequence import Sequence

# Waiting rows passed over in a step because another row is computing their prefix.
MAX_DEFERRED = 64


@dataclass(frozen=True)
class Work:
    sequence: Sequence
    segment: Segment  # known tokens, then `draft`
    draft: list[int]

    @property
    def num_logits(self) -> int:
        """One for the next token and one after each draft token; none in the middle of a prompt."""
        return max(0, self.segment.end - len(self.sequence.tokens) + 1)


@dataclass
class Schedule:
    work: list[Work] = field(default_factory=list)
    num_tokens: int = 0
    num_preempted: int = 0
    oversized: Sequence | None = None  # too long for even an empty cache; the caller removes it


class Scheduler:
    def __init__(self, cache: CacheManager, chunk_tokens: int, max_sequences: int) -> None:
        self.cache = cache
        self.chunk_tokens = chunk_tokens
        self.max_sequences = max_sequences
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Starts `child` on its parent's cache, or makes it wait if the batch is full."""
        assert parent.cached
        if len(self.running) < self.max_sequences:
            child.cached = self.cache.fork(parent.cached)
            self.running.append(child)
        else:
            self.waiting.appendleft(child)

    def remove(self, sequence: Sequence) -> None:
        if sequence.cached is None:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self.cache.free(sequence.cached)
            sequence.cached = None

    def schedule(self) -> Schedule:
        schedule = Schedule()
        self._continue_running(schedule)
        if not schedule.num_preempted and not schedule.oversized:
            self._admit_waiting(schedule)
        return schedule

    def _continue_running(self, schedule: Schedule) -> None:
        index = 0
        while index < len(self.running) and schedule.num_tokens < self.chunk_tokens:
            sequence = self.running[index]
            if self._reserve(sequence, schedule):
                index += 1
            elif len(self.running) == 1:
                schedule.oversized = sequence
                return
            else:
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                schedule.num_preempted += 1

    def _admit_waiting(self, schedule: Schedule) -> None:
        """Reached with budget left only if every running sequence has its whole gap reserved."""
        deferred: list[Sequence] = []
        seats = sum(sequence.num_seats for sequence in self.running)
        while self.waiting and schedule.num_tokens < self.chunk_tokens and len(deferred) < MAX_DEFERRED:
            sequence = self.waiting[0]
            if seats and seats + sequence.num_seats > self.max_sequences:
                break
            if blocks_for(len(sequence.tokens)) > self.cache.num_blocks:
                schedule.oversized = sequence
                break
            if self.cache.is_arriving(sequence.tokens[:-1]):
                deferred.append(self.waiting.popleft())
            # A spare block for each seat, so that admitting does not at once preempt.
            elif self._admit(sequence, schedule, spare_blocks=seats):
                seats += sequence.num_seats
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _admit(self, sequence: Sequence, schedule: Schedule, spare_blocks: int) -> bool:
        cached = self.cache.open(sequence.tokens[:-1])  # the last token is always run, for its logits
        needed = self.cache.blocks_needed(cached, len(sequence.tokens) - cached.length)
        if needed + spare_blocks > self.cache.num_free_blocks:
            self.cache.free(cached)
            return False
        sequence.cached = cached
        self.running.append(self.waiting.popleft())
        return self._reserve(sequence, schedule)

    def _reserve(self, sequence: Sequence, schedule: Schedule) -> bool:
        cached = sequence.cached
        assert cached
        budget = self.chunk_tokens - schedule.num_tokens
        known = sequence.tokens[cached.length : cached.length + budget]
        draft = sequence.draft[: budget - len(known)]
        if not self.cache.can_reserve(cached, len(known) + len(draft)):
            draft = []  # a guess is not worth a preemption
            if not self.cache.can_reserve(cached, len(known)):
                return False
        schedule.work.append(Work(sequence, self.cache.reserve(cached, known + draft), draft))
        schedule.num_tokens += len(known) + len(draft)
        return True
