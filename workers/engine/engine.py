"""Schedule, run, update."""

from itertools import islice

import torch

from cachelib.layout import BLOCK_SIZE
from workers.engine.scheduler import Scheduler, Work
from workers.engine.sequence import Row, Sequence
from workers.engine.stopping import Detokenize, finished_sample
from workers.messages import Counters, Request, Result, RowError, Sample
from workers.models.runner import ModelRunner
from workers.sampling.rules import Draw
from workers.sampling.sampler import Pick, pick_tokens
from workers.speculation.speculator import Speculator

NO_VALID_TOKEN = RowError(
    "worker",
    "no token could be chosen: the logits overflowed (try model.dtype: bfloat16 or float32), "
    "or the decoding settings rule out every token",
)


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        detokenize: Detokenize,
        speculator: Speculator | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.counters = Counters()
        self._detokenize = detokenize
        self._results: list[Result] = []

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        length, context = len(request.prompt), self.runner.context_length
        if not 0 < length < context:
            raise ValueError(f"a prompt must have 1 to {context - 1} tokens, not {length}")
        row = Row(request, min(length + request.decoding.max_new_tokens, context))
        self.scheduler.add(Sequence.start(row, 0))

    @torch.inference_mode()
    def step(self) -> list[Result]:
        """Runs one forward pass of the model, and returns the rows that it finished."""
        if self.speculator:
            self.speculator.propose(self.scheduler.running)
        schedule = self.scheduler.schedule()
        self.counters.preemptions += schedule.num_preempted
        if work := schedule.work:
            segments, counts = [item.segment for item in work], [item.num_logits for item in work]
            self._update(work, self.runner.run(self.scheduler.cache.storage, segments, counts))
        if schedule.oversized:
            self._fail(schedule.oversized.row, self._too_long_for_cache(schedule.oversized))
        if self.speculator:
            self.speculator.settle(self.scheduler.running)
        results, self._results = self._results, []
        return results

    def _update(self, work: list[Work], logits: torch.Tensor) -> None:
        takers = [_takers(item) for item in work]
        draws: list[Draw] = []
        rows: list[int] = []
        first_row = 0
        for item, sequences in zip(work, takers, strict=True):
            for sequence in sequences:
                draws += (sequence.draw(item.draft[:count]) for count in range(item.num_logits))
                rows += range(first_row, first_row + item.num_logits)
            first_row += item.num_logits
        picks = iter(pick_tokens(logits, rows, draws))
        for item, sequences in zip(work, takers, strict=True):
            self._advance(item, {sequence: list(islice(picks, item.num_logits)) for sequence in sequences})

    def _advance(self, item: Work, picks: dict[Sequence, list[Pick]]) -> None:
        parent, segment, row = item.sequence, item.segment, item.sequence.row
        if parent.cached is None:  # another sample of this row failed in this step
            return
        self.counters.prompt_tokens_computed += max(0, min(segment.end, parent.prompt_length) - segment.start)
        outcomes = {sequence: self._accept(sequence, item.draft, own) for sequence, own in picks.items()}
        # Rolls back a rejected draft. The newest token is never in the cache: it is the next input.
        self.scheduler.cache.commit(parent.cached, min(segment.end, len(parent.tokens) - 1) - segment.start)

        for sequence, outcome in outcomes.items():
            if isinstance(outcome, RowError):
                self._fail(row, outcome)
                return
            if outcome:
                row.samples[sequence.sample_index] = outcome
            elif sequence is not parent:
                self.scheduler.fork(parent, sequence)
        if parent.sample_index in row.samples:
            self.scheduler.remove(parent)
        if len(row.samples) == row.request.decoding.n:
            self._results.append(Result(row.request.row, [row.samples[i] for i in sorted(row.samples)]))

    def _accept(self, sequence: Sequence, draft: list[int], picks: list[Pick]) -> Sample | RowError | None:
        """Appends the model's own picks for as long as the draft foresaw them."""
        self.counters.draft_tokens += len(draft)
        for pick, guess in zip(picks, [*draft, None], strict=True):
            if not pick.is_valid:
                return NO_VALID_TOKEN
            sequence.tokens.append(pick.token)
            if pick.logprob is not None:
                sequence.logprobs.append(pick.logprob)
            self.counters.generated_tokens += 1
            self.counters.draft_tokens_accepted += pick.token == guess
            sample = finished_sample(sequence, self._detokenize)
            if sample or pick.token != guess:
                return sample
        raise AssertionError("the last pick has no guess to match")

    def _fail(self, row: Row, error: RowError) -> None:
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if sequence.row is row:
                self.scheduler.remove(sequence)
        self._results.append(Result(row.request.row, error))

    def _too_long_for_cache(self, sequence: Sequence) -> RowError:
        capacity = self.scheduler.cache.num_blocks * BLOCK_SIZE
        return RowError(
            "too_long",
            f"the row needs {len(sequence.tokens)} tokens of cache or more ({sequence.prompt_length} for its "
            f"prompt), but the cache holds {capacity}; raise engine.cache_memory",
        )


def _takers(item: Work) -> list[Sequence]:
    """The sequences that pick from an item's logits: at the end of a prompt, all the row's samples."""
    sequence = item.sequence
    if item.num_logits == 0:
        return []
    if sequence.num_generated:
        return [sequence]
    return [sequence, *(Sequence.start(sequence.row, i) for i in range(1, sequence.row.request.decoding.n))]
