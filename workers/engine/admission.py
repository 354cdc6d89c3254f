"""Admits waiting sequences while the step has room for their tokens and the KV cache has room for their pages."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

import numpy as np

from cachelib.arrays import Ints
from cachelib.manager import CacheManager
from workers.engine.step import ImageSupply, StepLimits
from workers.protocol.requests import RowError
from workers.sequence import LAST_TOKEN, RUNNING, Sequence, SequenceTable

# Waiting rows passed over in a step because another row is computing their prefix.
MAX_DEFERRED = 64
REWRITTEN_TOKENS = 8  # a chat template may render the end of a prompt otherwise once an answer follows it
NUM_PREFETCHED = 8  # waiting rows whose images are prepared ahead


@dataclass(slots=True)
class _Load:
    """The first three fields count the step so far, and the last two count all running sequences."""

    num_sequences: int
    num_tokens: int  # including the encoder's
    num_scored: int
    num_running: int
    num_batch_slots: int  # until its first token, a sequence counts for its whole group


class Admission:
    def __init__(
        self, cache: CacheManager, sequences: SequenceTable, limits: StepLimits, images: ImageSupply | None
    ) -> None:
        self._cache, self._sequences, self._limits, self._images = cache, sequences, limits, images

    def admit(self, waiting: deque[Sequence], scheduled: Ints) -> list[int]:
        """Takes sequences off the queue, opens them and reserves their first tokens."""
        cache, limits, load = self._cache, self._limits, self._load(scheduled)
        admitted: list[int] = []
        deferred: list[Sequence] = []
        while waiting and len(deferred) < MAX_DEFERRED and self._has_room(load):
            sequence = waiting[0]
            images, fork_length = sequence.group.request.images, sequence.group.request.fork_length
            encoder_input, length = sequence.group.encoder_input, self._sequences.tokens.lengths.item(sequence.id)
            encoder_length = encoder_input.length if encoder_input else 0
            num_batch_slots = 1 if length > sequence.group.prompt_length else sequence.group.request.width
            # An encoder cannot be run in chunks, so an encoder input that runs alone may exceed the budget.
            if load.num_sequences and load.num_tokens + encoder_length >= limits.chunk_tokens:
                break
            if load.num_batch_slots and load.num_batch_slots + num_batch_slots > limits.max_running:
                break
            if cache.layout.pages_for(length, encoder_length, 1) > cache.num_pages:
                self._end_as_too_long(sequence)
                break
            first_logit = self._sequences.first_logit_positions.item(sequence.id)
            max_reused = length - 1 if first_logit == LAST_TOKEN else first_logit
            if cache.is_arriving(sequence.id, max_reused, encoder_input, images, fork_length):
                deferred.append(waiting.popleft())
                continue
            cache.open(sequence.id, max_reused, encoder_input, self._shared_with_next(waiting), images, fork_length)
            is_ready = not images or self._images_are_ready(waiting)
            if not (is_ready and self._reserve(sequence, length, num_batch_slots, load)):
                cache.free(sequence.id)
                break
            admitted.append(waiting.popleft().id)
        waiting.extendleft(reversed(deferred))
        return admitted

    def reserve_alone(self, sequence: Sequence, count: int) -> bool:
        """Reserves for the only running sequence. Window layers free pages between chunks, so fewer tokens may fit."""
        while count and not self._cache.try_reserve(sequence.id, count):
            count //= 2
            start = self._cache.ends.item(sequence.id)
            if image := self._cache.image_cut_by(sequence.id, start + count):
                count = max(image.start - start, 0)
        if not count:
            self._end_as_too_long(sequence)
        return count > 0

    def _load(self, scheduled: Ints) -> _Load:
        sequences, ends = self._sequences, self._cache.ends[scheduled]
        first_logits = sequences.first_logit_positions[scheduled]
        running = np.flatnonzero(sequences.statuses >= RUNNING)
        has_started = sequences.tokens.lengths[running] > sequences.settings["prompt_length"][running]
        return _Load(
            num_sequences=len(scheduled),
            num_tokens=int((ends - self._cache.num_computed[scheduled]).sum()),
            num_scored=int(np.maximum(ends - first_logits, 0)[first_logits != LAST_TOKEN].sum()),
            num_running=len(running),
            num_batch_slots=int(np.where(has_started, 1, sequences.settings["width"][running]).sum()),
        )

    def _has_room(self, load: _Load) -> bool:
        limits = self._limits
        has_tokens = load.num_tokens < limits.chunk_tokens and load.num_scored < limits.max_scored
        return has_tokens and load.num_sequences < limits.max_sequences

    def _shared_with_next(self, waiting: deque[Sequence]) -> int:
        """What the first waiting sequence shares with its follow-up, or else with the next, for recurrent state."""
        if not self._cache.layout.state_units:
            return 0
        if waiting[0].group.request.is_followed:
            return max(waiting[0].group.prompt_length - REWRITTEN_TOKENS, 0)
        if len(waiting) < 2:
            return 0
        request, next_request = waiting[0].group.request, waiting[1].group.request
        shared = self._cache.num_shared(waiting[0].id, request.images, waiting[1].id, next_request.images)
        return 0 if 0 < request.fork_length <= shared else shared  # the fork has a snapshot anyway

    def _images_are_ready(self, waiting: deque[Sequence]) -> bool:
        """Checks the images of the first waiting sequence, which is open, and ends its group if one is unusable."""
        group = waiting[0].group
        if not self._images:
            self._sequences.end(group, RowError("worker", "the row has an image, but no vision tower is loaded"))
            return False
        self._images.prefetch(image for row in islice(waiting, NUM_PREFETCHED) for image in row.group.request.images)
        num_computed = self._cache.num_computed.item(waiting[0].id)
        for number, image in enumerate(group.request.images, 1):
            if image.end > num_computed and (problem := self._images.problem(image, group.request.prompt)):
                self._sequences.end(group, RowError("input", f"image {number} cannot be used: {problem}"))
                return False
        return True

    def _reserve(self, sequence: Sequence, length: int, num_batch_slots: int, load: _Load) -> bool:
        cache, limits = self._cache, self._limits
        start = cache.ends.item(sequence.id)
        if load.num_running and self._pages_to_admit(sequence, length, num_batch_slots, load) > cache.num_free_pages:
            return False
        end = min(length, cache.next_snapshots.item(sequence.id), start + limits.chunk_tokens - load.num_tokens)
        if image := cache.image_cut_by(sequence.id, end):  # like an encoder input, it may exceed the budget
            end = image.end
        first_logit = self._sequences.first_logit_positions.item(sequence.id)
        if first_logit != LAST_TOKEN:
            end = min(end, first_logit + limits.max_scored - load.num_scored)
            load.num_scored += max(end - first_logit, 0)
        if not cache.try_reserve(sequence.id, end - start):
            if load.num_running or not self.reserve_alone(sequence, end - start):
                return False
            end = cache.ends.item(sequence.id)
        load.num_tokens += end - start + cache.num_to_encode(sequence.id)
        load.num_sequences += 1
        load.num_running += 1
        load.num_batch_slots += num_batch_slots
        return True

    def _pages_to_admit(self, sequence: Sequence, length: int, num_batch_slots: int, load: _Load) -> int:
        cache, layout, encoder_input = self._cache, self._cache.layout, sequence.group.encoder_input
        in_one_run = cache.pages_needed(sequence.id, length - cache.ends.item(sequence.id))
        in_chunks = layout.pages_for(length, encoder_input.length if encoder_input else 0, self._limits.chunk_tokens)
        # Watermark: every running sequence can start one more block, and every sample
        # that is not forked yet can get its recurrent state. Less would preempt at once.
        num_unforked = load.num_batch_slots + num_batch_slots - (load.num_running + 1)
        watermark = load.num_batch_slots * layout.growth_pages + num_unforked * layout.state_pages
        return min(in_one_run, in_chunks) + watermark

    def _end_as_too_long(self, sequence: Sequence) -> None:
        cache, encoder_input = self._cache, sequence.group.encoder_input
        length = self._sequences.tokens.lengths.item(sequence.id)
        needed = cache.layout.pages_for(length, encoder_input.length if encoder_input else 0, 1)
        message = (
            f"at {length} tokens the row needs {needed * cache.layout.page_bytes:,} bytes of KV cache, "
            f"but there are {cache.num_pages * cache.layout.page_bytes:,}; raise engine.cache_memory"
        )
        self._sequences.end(sequence.group, RowError("too_long", message, is_transient=True))
