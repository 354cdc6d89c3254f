"""Drafts with a smaller model, for the whole batch at once."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch

from cachelib.arrays import Bools, Floats, Ints, num_equal_leading, offsets_of
from cachelib.manager import CacheManager
from cachelib.transfer import Download, upload
from workers.kernels.sampler import NO_TOKEN
from workers.models.runners.base import ModelRunner
from workers.sampling.picker import Picker
from workers.sampling.rules import Draws
from workers.sequence import SequenceGroup, SequenceTable

MAX_BEHIND = 1  # the last token of an accepted draft was never fed; it runs with the next draft's first pass


@dataclass
class _Round:
    """The drafts that are being made. Arrays have an entry for each sequence."""

    ids: Ints
    min_confidence: float
    is_open: Bools
    confidences: Floats
    arriving: deque[tuple[Ints, Download]] = field(default_factory=deque)  # the places that each pass picked for


class Assistant:
    """Feeds only the tokens beyond what its own KV cache holds, so none is computed twice.

    Known tokens are committed as they are launched. Draft tokens stay reserved until `settle`.
    """

    def __init__(
        self, runner: ModelRunner, cache: CacheManager, sequences: SequenceTable, picker: Picker, target_vocabulary: int
    ) -> None:
        self.runner, self.cache = runner, cache
        self._sequences, self._picker, self._target_vocabulary = sequences, picker, target_vocabulary

    def num_behind(self, ids: Ints) -> Ints:
        """Known tokens to run, besides the newest, before drafting for each sequence can begin."""
        return self._sequences.tokens.lengths[ids] - 1 - self.cache.num_computed[ids]

    def cost_to_catch_up(self, ids: Ints) -> int:
        """The cost is in tokens, including the encoder's."""
        cost = int(self.num_behind(ids).sum())
        for sequence_id in ids[self.cache.num_computed[ids] == 0].tolist() if self.runner.encoder else ():
            encoder_input = self._sequences[sequence_id].group.encoder_input
            cost += encoder_input.length if encoder_input else 0
        return cost

    def draft(self, ids: Ints, lengths: Ints, min_confidence: float, chunk_tokens: int) -> None:
        """Drafts up to `lengths` tokens for each sequence, if the assistant can and is sure enough.

        A pass takes its tokens from the last one on the device, so the host waits only once, at the end.
        """
        known = self._sequences.tokens.lengths[ids]
        lengths = np.minimum(lengths, self.runner.context_length + 1 - known)
        # After a draft that no step had room for, the newest token is computed already, and gives no logits.
        is_ready = (lengths > 0) & (self.num_behind(ids) >= 0)
        is_ready[is_ready] = self._knows_tokens(ids[is_ready])
        self.settle(ids, np.zeros_like(ids))
        self._catch_up(ids[is_ready], chunk_tokens)
        is_ready &= (self.cache.num_computed[ids] > 0) & (self.num_behind(ids) <= MAX_BEHIND)
        drafts = _Round(ids, min_confidence, is_ready, np.ones(len(ids)))
        places, picks = np.arange(len(ids)), None
        for depth in range(lengths.max(initial=0)):
            going_on = np.flatnonzero(drafts.is_open[places] & (lengths[places] > depth))
            going_on = going_on[self._reserve(ids[places[going_on]], known[places[going_on]] + depth, depth)]
            if not len(going_on):
                break
            places = places[going_on]
            tokens = None if picks is None else picks[0, upload(going_on, picks.device)].long().clamp(min=0)
            picks = self._pick(ids[places], depth, tokens, with_logprobs=min_confidence > 0)
            drafts.arriving.append((places, Download(picks)))
            while drafts.arriving and drafts.arriving[0][1].has_arrived:
                self._take_picks(drafts)
        while drafts.arriving:
            self._take_picks(drafts)

    def settle(self, ids: Ints, num_accepted: Ints) -> None:
        """Commits the accepted draft tokens, and rolls back the rest."""
        cache = self.cache
        num_reserved = cache.num_reserved(ids)
        has_draft = num_reserved > 0
        cache.commit(ids[has_draft], np.minimum(num_accepted, num_reserved)[has_draft])

    def release(self, sequence_id: int) -> None:
        if sequence_id in self.cache:
            self.cache.free(sequence_id)

    def _knows_tokens(self, ids: Ints) -> Bools:
        """Models with one tokenizer may pad its vocabulary to different sizes."""
        if self.runner.vocabulary_size >= self._target_vocabulary:
            return np.ones(len(ids), np.bool_)
        counts = self.num_behind(ids) + 1
        unseen = self._sequences.tokens.read(ids, self.cache.num_computed[ids], counts)
        return np.maximum.reduceat(unseen, offsets_of(counts)[:-1]) < self.runner.vocabulary_size

    def _reserve(self, ids: Ints, ends: Ints, depth: int) -> Bools:
        counts = ends - self.cache.ends[ids]
        num_guesses = counts if depth else np.zeros_like(counts)
        has_room = self.cache.reserve_in_place(ids, counts, num_guesses)
        for place in np.flatnonzero(~has_room).tolist():
            has_room[place] = self.cache.try_reserve(ids.item(place), counts.item(place), num_guesses.item(place))
        return has_room

    def _pick(self, ids: Ints, depth: int, tokens: torch.Tensor | None, *, with_logprobs: bool) -> torch.Tensor:
        sequences, batch = self._sequences, self.cache.take_batch(ids)
        logits = self.runner.run(self.cache.storage, batch, np.ones(len(ids), np.int64), tokens)
        if not depth:
            self.cache.commit(ids, batch.counts)
        # With the target's own noise, the assistant often samples the token the target will.
        known = sequences.tokens.lengths[ids]
        draws = Draws(ids, np.arange(len(ids)), known + depth, known + sequences.num_draft_tokens[ids])
        return self._picker.pick(logits[:, : self._target_vocabulary], draws, with_logprobs=with_logprobs)

    def _take_picks(self, drafts: _Round) -> None:
        """Adds the oldest pass's picks to the drafts that are still open."""
        sequences, (places, download) = self._sequences, drafts.arriving.popleft()
        values = download.wait()
        drafts.is_open[places] &= values[0] != NO_TOKEN
        values, places = values[:, drafts.is_open[places]], places[drafts.is_open[places]]
        ids, tokens = drafts.ids[places], values[0].astype(np.int64)
        sequences.tokens.write(ids, sequences.tokens.lengths[ids] + sequences.num_draft_tokens[ids], tokens)
        sequences.num_draft_tokens[ids] += 1
        if len(values) > 1:
            is_greedy = sequences.settings["temperature"][ids] == 0  # an unlikely sample may well be the target's too
            drafts.confidences[places] *= np.where(is_greedy, np.exp(values[1]), 1)
        is_sure = drafts.confidences[places] >= drafts.min_confidence
        drafts.is_open[places] = is_sure & ~sequences.is_end_token(tokens)

    def _catch_up(self, ids: Ints, chunk_tokens: int) -> None:
        """Fills the KV cache up to each sequence's newest tokens. A group's prompt is run once for all its samples."""
        cache = self.cache
        behind = ids[(cache.num_computed[ids] == 0) | (self.num_behind(ids) > MAX_BEHIND)].tolist()
        behind = [sequence_id for sequence_id in behind if self._can_encode(self._sequences[sequence_id].group)]
        new: dict[SequenceGroup, list[int]] = {}
        for sequence_id in behind:
            if sequence_id not in cache:
                new.setdefault(self._sequences[sequence_id].group, []).append(sequence_id)
        siblings = {group: members for group, members in new.items() if len(members) > 1}
        self._feed({members[0]: group.prompt_length for group, members in siblings.items()}, chunk_tokens)
        for first, *others in siblings.values():
            for other in others if first in cache else ():
                cache.fork(first, other)
        lengths = self._sequences.tokens.lengths
        self._feed({sequence_id: lengths.item(sequence_id) - 1 for sequence_id in behind}, chunk_tokens)

    def _can_encode(self, group: SequenceGroup) -> bool:
        is_speech = self.runner.encoder and self.runner.encoder.features
        encoder_input = group.encoder_input
        return encoder_input is None or bool(is_speech) or encoder_input.length <= self.runner.context_length

    def _feed(self, goals: dict[int, int], chunk_tokens: int) -> None:
        """Runs each sequence up to its goal, a length, as far as the KV cache has room."""
        cache, tokens = self.cache, self._sequences.tokens
        while goals:
            scheduled: list[int] = []
            budget, ids = chunk_tokens, list(goals)
            for sequence_id, next_id in zip(ids, [*ids[1:], None], strict=True):
                encoder_input, goal = self._sequences[sequence_id].group.encoder_input, goals[sequence_id]
                if budget <= 0:
                    break
                if sequence_id not in cache:
                    if scheduled and cache.is_arriving(sequence_id, goal, encoder_input):
                        continue
                    shared = 0 if next_id is None else num_equal_leading(tokens[sequence_id], tokens[next_id])
                    cache.open(sequence_id, goal, encoder_input, shared)
                start = cache.ends.item(sequence_id)
                count = min(goal, cache.next_snapshots.item(sequence_id), start + budget) - start
                if count and cache.try_reserve(sequence_id, count):
                    scheduled.append(sequence_id)
                    budget -= count + cache.num_to_encode(sequence_id)
                else:
                    del goals[sequence_id]
            if scheduled:
                batch = cache.take_batch(np.array(scheduled))
                self.runner.run(cache.storage, batch, np.zeros(len(scheduled), np.int64))
                cache.commit(scheduled, batch.counts)
