"""Extends each sequence by itself, greedily or by sampling, and checks its draft."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from cachelib.arrays import Ints, offsets_of, ranges
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.engine.stopping import NO_VALID_TOKEN, Stops
from workers.kernels.sampler import NO_TOKEN
from workers.messages import Counters, Sample
from workers.sampling.picker import Picker
from workers.sampling.rules import Draws
from workers.sequence import Sequence
from workers.speculation.speculator import Speculator


class Decode:
    """Works on arrays. Python sees a sequence at its first token, and where it may end."""

    def __init__(
        self, scheduler: Scheduler, picker: Picker, stops: Stops, counters: Counters, speculator: Speculator | None
    ) -> None:
        self._scheduler, self._sequences = scheduler, scheduler.sequences
        self._picker, self._stops, self._counters, self._speculator = picker, stops, counters, speculator

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        sequences, first_draws = self._sequences, offsets_of(work.num_logits)
        more_samples = {}
        for place, sequence in self._at_first_token(work).items():
            self._picker.start(sequence)
            sequences.tokens.make_room(sequence.id, sequence.group.max_length)
            if indices := _other_samples(sequence):
                more_samples[first_draws.item(place)] = indices
        positions = ranges(sequences.tokens.lengths[work.ids], work.num_logits)
        draws = Draws(work.ids.repeat(work.num_logits), ranges(work.first_rows, work.num_logits), positions, positions)
        with_logprobs = bool(sequences.settings["wants_logprobs"][work.ids].any())
        return self._picker.pick(logits, draws, with_logprobs=with_logprobs, more_samples=more_samples)

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        sequences, num_run = self._sequences, len(work.ids)
        parents = self._branch_other_samples(work)
        ids = np.append(work.ids, np.array([child.id for child in parents], np.int64))
        num_picks = np.append(work.num_logits, np.ones(len(parents), np.int64))
        num_kept, finished = self._append_picks(ids, num_picks, values)

        # Rolls back a rejected draft. The newest token is never in the cache: it is the next input.
        self._scheduler.cache.commit(work.ids, sequences.tokens.lengths[work.ids] - 1 - work.starts)
        if self._speculator:
            self._speculator.settle(work.ids, work.num_logits - 1, num_kept[:num_run] - 1)
        for child, parent in parents.items():
            if child not in finished:
                self._scheduler.fork(parent, child)
        for sequence, sample in finished.items():
            self._finish(sequence, sample)

    def _at_first_token(self, work: ScheduledSequences) -> dict[int, Sequence]:
        """By place in `work`."""
        places = np.flatnonzero(work.ends == self._sequences.settings["prompt_length"][work.ids])
        return {place: self._sequences[work.ids.item(place)] for place in places.tolist()}

    def _branch_other_samples(self, work: ScheduledSequences) -> dict[Sequence, Sequence]:
        """The sequences that picked from the logits of a prompt that another ran, each with that parent."""
        parents = {}
        for parent in self._at_first_token(work).values():
            for sample_index in _other_samples(parent):
                child = self._sequences.branch(parent)
                child.sample_index = sample_index
                self._picker.start(child)
                parents[child] = parent
        return parents

    def _append_picks(
        self, ids: Ints, num_picks: Ints, values: npt.NDArray[Any]
    ) -> tuple[Ints, dict[Sequence, Sample | None]]:
        """Keeps each sequence's picks for as long as its draft foresaw them, and up to a stop.

        Returns how many were kept, and each finished sequence's sample: None if it has no valid token.
        """
        tokens, settings = self._sequences.tokens, self._sequences.settings
        picks, offsets = values[0].astype(np.int64), offsets_of(num_picks)
        owners = np.arange(len(ids)).repeat(num_picks)
        pick_ids, positions = ids[owners], ranges(tokens.lengths[ids], num_picks)
        is_miss = picks != tokens.read(ids, tokens.lengths[ids], num_picks)
        is_miss[offsets[1:] - 1] = True  # nothing was drafted for a sequence's last pick
        misses = np.flatnonzero(is_miss)
        last_kept = misses[misses.searchsorted(offsets[:-1])]
        tokens.write(pick_ids, positions, picks)

        may_end = self._sequences.is_end_token(picks)
        may_end |= settings["has_stop_strings"][pick_ids] & self._stops.may_end_a_stop(picks)
        may_end |= (positions + 1 == settings["max_length"][pick_ids]) | (picks == NO_TOKEN)
        finished: dict[Sequence, Sample | None] = {}
        for index in np.flatnonzero(may_end).tolist():
            if index <= last_kept[owners[index]] and self._ends_at(
                pick_ids.item(index), positions.item(index), finished
            ):
                last_kept[owners[index]] = index

        num_kept = last_kept + 1 - offsets[:-1]
        tokens.lengths[ids] += num_kept
        if len(values) > 1:
            self._append_logprobs(ids, offsets, num_kept, values[1].tolist())
        self._counters.generated_tokens += int(num_kept.sum())
        self._counters.draft_tokens += len(picks) - len(ids)
        self._counters.draft_tokens_accepted += int((num_kept - is_miss[last_kept]).sum())
        return num_kept, finished

    def _ends_at(self, sequence_id: int, position: int, finished: dict[Sequence, Sample | None]) -> bool:
        sequence = self._sequences[sequence_id]
        group = sequence.group
        answer = self._sequences.tokens.run(sequence_id, group.prompt_length, position + 1)
        if answer[-1] == NO_TOKEN:
            finished[sequence] = None
        elif reason := self._stops.finish_reason(group, answer):
            logprobs = sequence.logprobs if group.decoding.logprobs else None  # the last are still to be appended
            finished[sequence] = Sample("", answer.tolist(), reason, logprobs)
        return sequence in finished

    def _append_logprobs(self, ids: Ints, offsets: Ints, num_kept: Ints, logprobs: list[float]) -> None:
        for place in np.flatnonzero(self._sequences.settings["wants_logprobs"][ids]).tolist():
            start = offsets.item(place)
            self._sequences[ids.item(place)].logprobs.extend(logprobs[start : start + num_kept.item(place)])

    def _finish(self, sequence: Sequence, sample: Sample | None) -> None:
        group = sequence.group
        self._scheduler.remove(sequence)
        if sample is None:
            self._sequences.end(group, NO_VALID_TOKEN)
            return
        group.samples[sequence.sample_index] = sample
        if len(group.samples) == group.request.width:
            self._sequences.end(group, [group.samples[index] for index in sorted(group.samples)])


def _other_samples(first: Sequence) -> range:
    return range(first.sample_index + 1, first.sample_index + first.group.request.width)
