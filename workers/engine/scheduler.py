"""Decides which tokens each step runs. Holds no tensors.

There are no phases: a sequence has tokens known and tokens computed, and a step spends its budget
on closing those gaps, oldest sequence first. Steps in flight have no sequence in common, so each
sequence sees its last step's outcome before its next is planned. When the KV cache is full the newest
sequence is preempted, so the oldest always advances and the loop cannot deadlock.
"""

from collections import deque
from collections.abc import Callable
from itertools import count

import numpy as np

from cachelib.arrays import Ints
from cachelib.manager import CacheManager
from workers.engine.admission import Admission
from workers.engine.step import ImageSupply, ScheduledSequences, StepLimits
from workers.protocol.requests import NO_ROW
from workers.sequence import IN_FLIGHT, LAST_TOKEN, PARKED, RUNNING, WAITING, Sequence, SequenceTable


class Scheduler:
    def __init__(
        self, cache: CacheManager, sequences: SequenceTable, limits: StepLimits, images: ImageSupply | None = None
    ) -> None:
        self.cache, self.sequences, self.limits = cache, sequences, limits
        self.waiting: deque[Sequence] = deque()
        self.num_running = self.num_in_flight = self.num_preemptions = 0
        self.on_release: Callable[[int], None] = lambda sequence_id: None
        self._admission, self._images = Admission(cache, sequences, limits, images), images
        self._priorities = count()

    def add(self, sequence: Sequence) -> None:
        self.sequences.statuses[sequence.id] = WAITING
        if sequence.group.request.follows == NO_ROW:
            self.waiting.append(sequence)
        else:  # before new rows evict the KV cache of its conversation
            self.waiting.appendleft(sequence)

    def fork(self, parent: Sequence, child: Sequence, *, past_limit: bool = False) -> None:
        """Starts `child` on its parent's KV cache. If that is gone, or the batch is full, it is admitted next."""
        if parent.id in self.cache and (past_limit or self.num_running < self.limits.max_running):
            self.cache.fork(parent.id, child.id)
            self._start(child.id, self.sequences.priorities.item(parent.id))
        else:
            self.resume(child)

    def resume(self, sequence: Sequence) -> None:
        if self.sequences.statuses[sequence.id] == PARKED:
            self.sequences.statuses[sequence.id] = WAITING
            self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.cache:
            self._release(sequence.id)
        elif self.sequences.statuses[sequence.id] == WAITING:
            self.waiting.remove(sequence)
            self.sequences.statuses[sequence.id] = PARKED
        self.sequences.remove(sequence)

    def reset(self) -> None:
        """Drops every sequence, without trusting the cache manager's reference counts."""
        for sequence in self.sequences.all():
            self.sequences.remove(sequence)
        self.sequences.statuses[:] = PARKED
        self.waiting.clear()
        self.num_running = self.num_in_flight = 0
        self.cache.reset()
        if self._images:
            self._images.clear()

    def num_uncomputed(self, ids: Ints) -> Ints:
        """Zero only for a beam or a branch that waits for the others of its group."""
        return self.sequences.tokens.lengths[ids] - self.cache.num_computed[ids]

    def candidates(self) -> Ints | None:
        """The running sequences that the next step may continue, oldest first; None if no step should start yet."""
        limits = self.limits
        if self.num_in_flight == limits.max_in_flight:
            return None
        ids = self._at_rest()
        gaps = self.num_uncomputed(ids)
        if self.num_in_flight >= limits.num_stages and 0 < gaps.sum() < limits.min_overlapped_tokens:
            return None  # they join the sequences that come back next
        num_steps = min(max(self.num_running // limits.min_overlapped_tokens, limits.num_stages), limits.max_in_flight)
        even_share = -(-self.num_running // num_steps)
        return ids[gaps > 0][: min(even_share, limits.max_sequences)]

    def schedule(self, candidates: Ints) -> ScheduledSequences | None:
        """Reserves the next step's tokens. A sequence that can never fit has its group ended."""
        preemptions_before = self.num_preemptions
        ids = self._continue(candidates)
        if self.num_preemptions == preemptions_before:
            ids = self._admit(ids)
        while self.num_running and not (len(ids) or self.num_in_flight or self.sequences.ended):
            # Only beams or branches are running, and the sibling that they wait for has no room.
            self._preempt(self._at_rest().item(-1))
            ids = self._admit(ids)
        if not len(ids):
            return None
        self.sequences.statuses[ids] = IN_FLIGHT
        self.num_in_flight += 1
        starts, ends = self.cache.num_computed[ids], self.cache.ends[ids]
        num_logits = np.maximum(ends - np.maximum(self.sequences.first_logit_position(ids), starts), 0)
        return ScheduledSequences(ids, starts, ends, num_logits, num_logits.cumsum() - num_logits)

    def complete(self, ids: Ints) -> None:
        """Call it once the step of these sequences has run."""
        self.sequences.statuses[ids] = RUNNING
        self.num_in_flight -= 1

    def _at_rest(self) -> Ints:
        """The running sequences that are not in flight, oldest first. Forks are next to their parents."""
        ids = np.flatnonzero(self.sequences.statuses == RUNNING)
        return ids[self.sequences.priorities[ids].argsort(kind="stable")]

    def _continue(self, ids: Ints) -> Ints:
        """Reserves tokens for running sequences, and returns the ids of those that got any."""
        cache = self.cache
        ids, counts, num_draft_tokens = self._share_budget(ids)
        for place in np.flatnonzero(~cache.reserve_in_place(ids, counts, num_draft_tokens)).tolist():
            self._reserve_or_preempt(ids.item(place), counts.item(place), num_draft_tokens.item(place))
        return ids[cache.ends[ids] > cache.num_computed[ids]]

    def _share_budget(self, ids: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the sequences that get tokens, how many each gets, and how many of those are draft tokens."""
        sequences, starts = self.sequences, self.cache.num_computed[ids]
        ends = np.minimum(sequences.tokens.lengths[ids], self.cache.next_snapshots[ids])
        first_logits = sequences.first_logit_positions[ids]
        num_scored = np.where(first_logits == LAST_TOKEN, 0, np.maximum(ends - first_logits, 0))
        ends -= _excess(num_scored, self.limits.max_scored)
        counts = ends - starts + sequences.num_draft_tokens[ids]
        counts -= _excess(counts, self.limits.chunk_tokens)
        if self.cache.layout.has_bidirectional_images:
            for place in np.flatnonzero((counts > 0) & (starts + counts < sequences.tokens.lengths[ids])).tolist():
                if image := self.cache.image_cut_by(ids.item(place), starts.item(place) + counts.item(place)):
                    counts[place] = image.end - starts[place]
                    ends[place] = image.end
        has_tokens = counts > 0
        return ids[has_tokens], counts[has_tokens], np.maximum(starts + counts - ends, 0)[has_tokens]

    def _reserve_or_preempt(self, sequence_id: int, count: int, num_draft_tokens: int) -> None:
        if sequence_id not in self.cache:  # preempted for an older one
            return
        # A draft is not worth a preemption.
        if num_draft_tokens and self.cache.try_reserve(sequence_id, count, num_draft_tokens):
            return
        while not self.cache.try_reserve(sequence_id, count - num_draft_tokens):
            newest = self._at_rest().item(-1)
            if newest != sequence_id:
                self._preempt(newest)
                continue
            if self.num_running == 1:
                self._admission.reserve_alone(self.sequences[sequence_id], count - num_draft_tokens)
            elif not self.num_in_flight:  # or else newer sequences may be about to come back
                self._preempt(sequence_id)
            return

    def _admit(self, ids: Ints) -> Ints:
        if not self.waiting:
            return ids
        admitted = self._admission.admit(self.waiting, ids)
        for sequence_id in admitted:
            self._start(sequence_id, next(self._priorities))
        return np.append(ids, admitted) if admitted else ids

    def _start(self, sequence_id: int, priority: int) -> None:
        self.sequences.statuses[sequence_id] = RUNNING
        self.sequences.priorities[sequence_id] = priority
        self.num_running += 1

    def _preempt(self, sequence_id: int) -> None:
        has_work = self.sequences.tokens.lengths[sequence_id] > self.cache.num_computed[sequence_id]
        self._release(sequence_id)
        if has_work:  # one without any is resumed by its search
            self.resume(self.sequences[sequence_id])
        self.num_preemptions += 1

    def _release(self, sequence_id: int) -> None:
        self.cache.free(sequence_id, self.sequences[sequence_id].group.request.is_followed)
        self.sequences.statuses[sequence_id] = PARKED
        self.sequences.num_draft_tokens[sequence_id] = 0
        self.num_running -= 1
        self.on_release(sequence_id)


def _excess(counts: Ints, limit: int) -> Ints:
    """How much each count must shrink for their sum to fit the limit, when earlier ones have priority."""
    over_limit: Ints = np.maximum(counts.cumsum() - limit, 0)
    return np.minimum(over_limit, counts)
