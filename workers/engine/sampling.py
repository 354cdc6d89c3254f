"""Extends each sequence by itself, greedily or by sampling, and checks its draft."""

from itertools import islice

import torch

from workers.engine.scheduler import Scheduler, Work
from workers.engine.sequence import Sequence
from workers.engine.stopping import NO_VALID_TOKEN, Detokenize, finished_sample
from workers.messages import Counters, RowError, Sample
from workers.sampling.rules import Draw
from workers.sampling.sampler import Pick, pick_tokens


class Sampling:
    def __init__(self, scheduler: Scheduler, detokenize: Detokenize, counters: Counters) -> None:
        self._scheduler, self._detokenize, self._counters = scheduler, detokenize, counters

    def advance(self, work: dict[int, Work], logits: torch.Tensor) -> None:
        """`work` is keyed by each item's first row of `logits`."""
        takers = [_takers(item.sequence) for item in work.values()]
        draws: list[Draw] = []
        rows: list[int] = []
        for (first_row, item), sequences in zip(work.items(), takers, strict=True):
            for sequence in sequences:
                draws += (sequence.draw(item.draft[:count]) for count in range(item.num_logits))
                rows += range(first_row, first_row + item.num_logits)
        picks = iter(pick_tokens(logits, rows, draws))
        for item, sequences in zip(work.values(), takers, strict=True):
            self._extend(item, {sequence: list(islice(picks, item.num_logits)) for sequence in sequences})

    def _extend(self, item: Work, picks: dict[Sequence, list[Pick]]) -> None:
        parent, row, scheduler = item.sequence, item.sequence.row, self._scheduler
        assert parent.cached
        outcomes = {sequence: self._accept(sequence, item.draft, own) for sequence, own in picks.items()}
        if errors := [outcome for outcome in outcomes.values() if isinstance(outcome, RowError)]:
            row.outcome = errors[0]
            return
        # Rolls back a rejected draft. The newest token is never in the cache: it is the next input.
        scheduler.cache.commit(parent.cached, len(parent.tokens) - 1 - item.segment.start)
        for sequence, outcome in outcomes.items():
            if isinstance(outcome, Sample):
                row.samples[sequence.sample_index] = outcome
            elif sequence is not parent:
                scheduler.fork(parent, sequence)
        if parent.sample_index in row.samples:
            scheduler.release(parent)
        if len(row.samples) == row.request.width:
            row.outcome = [row.samples[index] for index in sorted(row.samples)]

    def _accept(self, sequence: Sequence, draft: list[int], picks: list[Pick]) -> Sample | RowError | None:
        """Appends the model's own picks for as long as the draft foresaw them."""
        self._counters.draft_tokens += len(draft)
        for pick, guess in zip(picks, [*draft, None], strict=True):
            if not pick.is_valid:
                return NO_VALID_TOKEN
            sequence.append(pick.token, pick.logprob)
            self._counters.generated_tokens += 1
            self._counters.draft_tokens_accepted += pick.token == guess
            sample = finished_sample(sequence, self._detokenize)
            if sample or pick.token != guess:
                return sample
        raise AssertionError("the last pick has no guess to match")


def _takers(sequence: Sequence) -> list[Sequence]:
    """The sequences that pick from this one's logits: at the end of a prompt, all the row's samples."""
    others = range(sequence.sample_index + 1, sequence.sample_index + sequence.num_seats)
    return [sequence, *(Sequence.start(sequence.row, index) for index in others)]
