"""Extends each sequence by itself, greedily or by sampling, and checks its draft."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from cachelib.arrays import Bools, Ints, offsets_of, ranges
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.engine.stopping import NO_VALID_TOKEN, Stops, sample_of
from workers.kernels.sampler import NO_TOKEN
from workers.protocol.engine import Counters
from workers.protocol.requests import Sample
from workers.sampling.picker import Picker
from workers.sampling.rules import Draws
from workers.sequence import ANSWERING, BETWEEN, THINKING, Sequence
from workers.speculation.speculator import Speculator


@dataclass
class _Ends:
    """The sequences that generate no further."""

    samples: dict[Sequence, Sample | None] = field(default_factory=dict)  # None where no token was valid
    before_choices: dict[Sequence, Sample] = field(default_factory=dict)  # reasoning that choices will follow


class Decode:
    """Works on arrays. Python sees a sequence at its first token, and where it or its reasoning may end."""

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
        return self._picker.pick(
            logits,
            draws,
            with_logprobs=bool(sequences.settings["wants_logprobs"][work.ids].any()),
            with_top_logprobs=bool(sequences.settings["top_logprobs"][work.ids].any()),
            more_samples=more_samples,
        )

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        sequences, num_run = self._sequences, len(work.ids)
        parents = self._branch_other_samples(work)
        ids = np.append(work.ids, np.array([child.id for child in parents], np.int64))
        num_picks = np.append(work.num_logits, np.ones(len(parents), np.int64))
        num_kept, ends = self._append_picks(ids, num_picks, values)

        # Rolls back a rejected draft. The newest token is never in the KV cache: it is the next input.
        self._scheduler.cache.commit(work.ids, sequences.tokens.lengths[work.ids] - 1 - work.starts)
        if self._speculator:
            self._speculator.settle(work.ids, work.num_logits - 1, num_kept[:num_run] - 1)
        for child, parent in parents.items():
            if child not in ends.samples:
                self._scheduler.fork(parent, child)
        for sequence, sample in ends.samples.items():
            self._finish(sequence, sample)
        for sequence, reasoning in ends.before_choices.items():
            self._turn_to_choices(sequence, reasoning)

    def _at_first_token(self, work: ScheduledSequences) -> dict[int, Sequence]:
        """The sequences that are about to pick their first token, by their place in `work`."""
        places = np.flatnonzero(work.ends == self._sequences.settings["prompt_length"][work.ids])
        return {place: self._sequences[work.ids.item(place)] for place in places.tolist()}

    def _branch_other_samples(self, work: ScheduledSequences) -> dict[Sequence, Sequence]:
        """Makes a sequence for each further sample of a prompt, and maps it to the sequence that ran the prompt."""
        parents = {}
        for parent in self._at_first_token(work).values():
            for sample_index in _other_samples(parent):
                child = self._sequences.branch(parent)
                child.sample_index = sample_index
                self._picker.start(child)
                parents[child] = parent
        return parents

    def _append_picks(self, ids: Ints, num_picks: Ints, values: npt.NDArray[Any]) -> tuple[Ints, _Ends]:
        """Keeps each sequence's picks up to a rejected draft token or a change of rules, and returns how many."""
        tokens = self._sequences.tokens
        picks, offsets = values[0].astype(np.int64), offsets_of(num_picks)
        owners = np.arange(len(ids)).repeat(num_picks)
        pick_ids, positions = ids[owners], ranges(tokens.lengths[ids], num_picks)
        is_miss = picks != tokens.read(ids, tokens.lengths[ids], num_picks)
        is_miss[offsets[1:] - 1] = True  # nothing was drafted for a sequence's last pick
        misses = np.flatnonzero(is_miss)
        last_kept = misses[misses.searchsorted(offsets[:-1])]
        tokens.write(pick_ids, positions, picks)

        ends = _Ends()
        for index in np.flatnonzero(self._may_be_last(pick_ids, positions, picks)).tolist():
            if index <= last_kept[owners[index]] and self._is_last(pick_ids.item(index), positions.item(index), ends):
                last_kept[owners[index]] = index

        num_kept = last_kept + 1 - offsets[:-1]
        tokens.lengths[ids] += num_kept
        if len(values) > 1:
            self._append_logprobs(ids, offsets, num_kept, values)
        self._counters.generated_tokens += int(num_kept.sum())
        self._counters.draft_tokens += len(picks) - len(ids)
        self._counters.draft_tokens_accepted += int((num_kept - is_miss[last_kept]).sum())
        return num_kept, ends

    def _may_be_last(self, ids: Ints, positions: Ints, picks: Ints) -> Bools:
        settings, states = self._sequences.settings, self._sequences.reasoning_states
        phases = states["phase"][ids]
        may_end: Bools = self._sequences.is_end_token(picks) | (picks == NO_TOKEN)
        may_end |= (positions + 1 == settings["max_length"][ids]) | (positions + 1 == states["forced_end"][ids])
        may_end |= (phases == ANSWERING) & settings["has_stop_strings"][ids] & self._stops.strings.may_end(picks)
        may_end |= (phases == BETWEEN) | ((phases == THINKING) & self._stops.reasoning_reader.closings.may_end(picks))
        return may_end

    def _is_last(self, sequence_id: int, position: int, ends: _Ends) -> bool:
        """Whether later picks must be dropped, because the sequence ends here or its reasoning state changes."""
        sequence = self._sequences[sequence_id]
        group, before = sequence.group, sequence.reasoning
        generated = self._sequences.tokens.run(sequence_id, group.prompt_length, position + 1)
        if generated[-1] == NO_TOKEN:
            ends.samples[sequence] = None
            return True
        reasoning, reason = self._stops.after(group, before, generated)
        if reasoning is not before:
            self._sequences.set_reasoning(sequence, reasoning)
        if group.request.choices and reasoning.phase == ANSWERING and len(generated) == reasoning.answer_start:
            ends.before_choices[sequence] = sample_of(sequence, generated, "stop", reasoning)
            return True
        if reason:
            ends.samples[sequence] = sample_of(sequence, generated, reason, reasoning)
        return reason is not None or reasoning is not before

    def _append_logprobs(self, ids: Ints, offsets: Ints, num_kept: Ints, values: npt.NDArray[Any]) -> None:
        logprobs, (top_tokens, top_logprobs) = values[1].tolist(), np.split(values[2:], 2)
        for place in np.flatnonzero(self._sequences.settings["wants_logprobs"][ids]).tolist():
            sequence, start = self._sequences[ids.item(place)], offsets.item(place)
            kept = slice(start, start + num_kept.item(place))
            sequence.logprobs += logprobs[kept]
            if count := sequence.group.decoding.top_logprobs:
                tops = zip(
                    top_tokens[:count, kept].T.astype(int).tolist(), top_logprobs[:count, kept].T.tolist(), strict=True
                )
                sequence.top_logprobs += (list(zip(*top, strict=True)) for top in tops)

    def _turn_to_choices(self, sequence: Sequence, reasoning: Sample) -> None:
        """The reasoning joins the prompt. Its newest token is not computed yet, so the next step has the logits."""
        group = sequence.group
        group.reasoning_before_choices = reasoning
        group.request = replace(group.request, prompt=[*group.request.prompt, *reasoning.tokens], thinking=None)
        self._sequences.configure(sequence)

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
