"""Decides which tokens each step runs. Holds no tensors.

There are no phases: a sequence has tokens known and tokens computed, and a step spends its budget
on closing those gaps, oldest sequence first. When the cache is full the newest sequence gives up
its pages, so the oldest always advances and the loop cannot deadlock.
"""

from collections import deque
from dataclasses import dataclass, field

from cachelib.manager import CacheManager
from cachelib.prefix import common_prefix_length
from cachelib.sequence import Segment
from workers.engine.sequence import Row, Sequence

# Waiting rows passed over in a step because another row is computing their prefix.
MAX_DEFERRED = 64


@dataclass(frozen=True)
class Work:
    sequence: Sequence
    segment: Segment  # known tokens, then `draft`
    draft: list[int]
    num_logits: int  # one for the next token and one after each draft token; none in mid-prompt


@dataclass
class Schedule:
    work: list[Work] = field(default_factory=list)
    num_tokens: int = 0  # an encoder's included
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
        """Starts `child` on its parent's cache. If that is gone, or the batch is full, it goes next."""
        if parent.cached and len(self.running) < self.max_sequences:
            child.cached = self.cache.fork(parent.cached)
            self.running.insert(self.running.index(parent) + 1, child)
        else:
            self.resume(child)

    def resume(self, sequence: Sequence) -> None:
        if sequence.cached is None:
            self.waiting.appendleft(sequence)

    def release(self, sequence: Sequence) -> None:
        """Takes a sequence out of the batch, if it is in it."""
        if sequence.cached:
            self.running.remove(sequence)
            self.cache.free(sequence.cached)
            sequence.cached = None

    def abandon(self, row: Row) -> None:
        for sequence in [sequence for sequence in self.running if sequence.row is row]:
            self.release(sequence)
        self.waiting = deque(sequence for sequence in self.waiting if sequence.row is not row)

    def reset(self) -> None:
        self.waiting, self.running = deque(), []
        self.cache.reset()

    def schedule(self) -> Schedule:
        schedule = Schedule()
        self._continue_running(schedule)
        if not schedule.num_preempted and not schedule.oversized:
            self._admit_waiting(schedule)
        while self.running and not schedule.work and not schedule.oversized:
            # Only beams are running, and the sibling that they wait for has no room.
            self._preempt(schedule)
            self._admit_waiting(schedule)
        return schedule

    def _continue_running(self, schedule: Schedule) -> None:
        index = 0
        while index < len(self.running) and schedule.num_tokens < self.chunk_tokens:
            sequence = self.running[index]
            if sequence.num_uncomputed == 0 or self._reserve(sequence, schedule):
                index += 1
            elif schedule.oversized:
                return
            else:
                self._preempt(schedule)

    def _preempt(self, schedule: Schedule) -> None:
        newest = self.running[-1]
        has_work = newest.num_uncomputed > 0  # a beam without any is resumed by its search
        self.release(newest)
        if has_work:
            self.resume(newest)
        schedule.num_preempted += 1

    def _admit_waiting(self, schedule: Schedule) -> None:
        deferred: list[Sequence] = []
        seats = sum(sequence.num_seats for sequence in self.running)
        while self.waiting and len(deferred) < MAX_DEFERRED and not schedule.oversized:
            sequence = self.waiting[0]
            source = sequence.row.source
            source_length = source.length if source else 0
            # An encoder cannot be run in chunks, so a source may exceed the budget, alone.
            if schedule.work and schedule.num_tokens + source_length >= self.chunk_tokens:
                break
            if seats and seats + sequence.num_seats > self.max_sequences:
                break
            if self.cache.layout.pages_for(len(sequence.tokens), source_length, 1) > self.cache.num_pages:
                schedule.oversized = sequence
            elif self.cache.is_arriving(sequence.tokens[:-1], source):
                deferred.append(self.waiting.popleft())
            elif self._admit(sequence, schedule, seats):
                seats += sequence.num_seats
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _admit(self, sequence: Sequence, schedule: Schedule, seats: int) -> bool:
        cache, layout = self.cache, self.cache.layout
        shared = common_prefix_length(sequence.tokens, self.waiting[1].tokens) if len(self.waiting) > 1 else 0
        # The last token is always run, for its logits.
        cached = cache.open(sequence.tokens[:-1], sequence.row.source, shared)
        whole = layout.pages_for(len(sequence.tokens), cached.source.length if cached.source else 0, self.chunk_tokens)
        needed = min(cache.pages_needed(cached, len(sequence.tokens) - cached.length), whole)
        # Room for each seat to start a block and to have a state, so that admitting does not at once preempt.
        spare = seats * layout.growth_pages + (seats + sequence.num_seats - len(self.running) - 1) * layout.state_pages
        if self.running and needed + spare > cache.num_free_pages:
            cache.free(cached)
            return False
        sequence.cached = cached
        self.running.append(self.waiting.popleft())
        return self._reserve(sequence, schedule)

    def _reserve(self, sequence: Sequence, schedule: Schedule) -> bool:
        cache, cached, gap = self.cache, sequence.cached, sequence.num_uncomputed
        assert cached
        budget = self.chunk_tokens - schedule.num_tokens
        count = cache.longest_run(cached, min(gap, budget))
        draft = sequence.draft[: budget - count]
        if not cache.can_reserve(cached, count + len(draft), len(draft)):
            draft = []  # a guess is not worth a preemption
            is_alone = len(self.running) == 1
            while is_alone and count > 1 and not cache.can_reserve(cached, count):
                count //= 2  # window layers free pages between chunks
            if not cache.can_reserve(cached, count):
                schedule.oversized = sequence if is_alone else None
                return False
        segment = cache.reserve(cached, sequence.tokens[cached.length : cached.length + count] + draft, len(draft))
        schedule.work.append(Work(sequence, segment, draft, 1 + len(draft) if count == gap else 0))
        schedule.num_tokens += len(segment.tokens) + segment.num_encoded
        return True
