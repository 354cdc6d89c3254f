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
    num_logits: int  # after the segment's last tokens; none in mid-prompt


@dataclass
class Schedule:
    work: list[Work] = field(default_factory=list)
    num_tokens: int = 0  # an encoder's included
    num_scored: int = 0  # tokens in branches of options, each of which takes a row of logits
    num_preempted: int = 0
    oversized: Sequence | None = None  # too long for even an empty cache; the caller removes it


class Scheduler:
    def __init__(self, cache: CacheManager, chunk_tokens: int, max_sequences: int, max_scored: int = 1024) -> None:
        self.cache = cache
        self.max_scored = max_scored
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

    def fork_at_once(self, parent: Sequence) -> Sequence:
        """Also past `max_sequences`, since waiting would lose the parent's cache. It takes no page until it runs."""
        assert parent.cached
        child = parent.branch()
        child.cached = self.cache.fork(parent.cached)
        self.running.insert(self.running.index(parent) + 1, child)
        return child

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
            # Only beams or branches are running, and the sibling that they wait for has no room.
            self._preempt(schedule)
            self._admit_waiting(schedule)
        return schedule

    def _has_room(self, schedule: Schedule) -> bool:
        has_tokens = schedule.num_tokens < self.chunk_tokens and schedule.num_scored < self.max_scored
        return has_tokens and len(schedule.work) < self.max_sequences

    def _continue_running(self, schedule: Schedule) -> None:
        index = 0
        while index < len(self.running) and self._has_room(schedule):
            sequence = self.running[index]
            if sequence.num_uncomputed == 0 or self._reserve(sequence, schedule):
                index += 1
            elif schedule.oversized:
                return
            else:
                self._preempt(schedule)

    def _preempt(self, schedule: Schedule) -> None:
        newest = self.running[-1]
        has_work = newest.num_uncomputed > 0  # one without any is resumed by its search
        self.release(newest)
        if has_work:
            self.resume(newest)
        schedule.num_preempted += 1

    def _admit_waiting(self, schedule: Schedule) -> None:
        deferred: list[Sequence] = []
        seats = sum(sequence.num_seats for sequence in self.running)
        while self.waiting and len(deferred) < MAX_DEFERRED and self._has_room(schedule) and not schedule.oversized:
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
            elif self.cache.is_arriving(sequence.tokens[: sequence.num_unwatched], source):
                deferred.append(self.waiting.popleft())
            elif self._admit(sequence, schedule, seats):
                seats += sequence.num_seats
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _admit(self, sequence: Sequence, schedule: Schedule, seats: int) -> bool:
        cache, layout = self.cache, self.cache.layout
        shared = common_prefix_length(sequence.tokens, self.waiting[1].tokens) if len(self.waiting) > 1 else 0
        cached = cache.open(sequence.tokens[: sequence.num_unwatched], sequence.row.source, shared)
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
        unwatched = sequence.num_unwatched - cached.length
        most = gap if sequence.wanted_from is None else min(gap, unwatched + self.max_scored - schedule.num_scored)
        count = cache.longest_run(cached, min(most, budget))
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
        num_logits = max(len(segment.tokens) - unwatched, 0)
        schedule.work.append(Work(sequence, segment, draft, num_logits))
        schedule.num_scored += 0 if sequence.wanted_from is None else num_logits
        schedule.num_tokens += len(segment.tokens) + segment.num_encoded
        return True
