"""Schedule, run, update."""

from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch

from workers.engine.beams import BeamSearch
from workers.engine.sampling import Sampling
from workers.engine.scheduler import Scheduler, Work
from workers.engine.scoring import Scoring
from workers.engine.sequence import Outcome, Row, Sequence
from workers.engine.stopping import Detokenize, with_text
from workers.messages import Counters, Request, Result, RowError, Sample
from workers.models.memory import is_out_of_memory
from workers.models.runner import ModelRunner
from workers.sampling.grammar import Guides
from workers.speculation.speculator import Speculator


@dataclass(frozen=True)
class Finished:
    """A request whose tokens are final. Any thread may turn it into a result, while the engine steps on."""

    row: Row  # the last of its windows to finish
    detokenize: Detokenize

    def result(self) -> Result:
        row, windows = self.row, []
        for _, outcome in sorted(row.windows.items()):
            if isinstance(outcome, list):
                outcome = [with_text(sample, row.decoding, self.detokenize) for sample in outcome]
            windows.append(outcome)
        return Result(row.request.row, _join(windows), row.filled_blank)


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        detokenize: Detokenize,
        guides: Guides,
        speculator: Speculator | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.detokenize = detokenize
        self.guides = guides
        self.counters = Counters()
        self._unfinished: dict[int, Request] = {}  # by the identity of its rows' shared `windows`
        self._sampling = Sampling(scheduler, detokenize, self.counters)
        self._beams = BeamSearch(scheduler, detokenize, self.counters)
        self._scoring = Scoring(scheduler)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        length, context = len(request.prompt), self.runner.context_length
        if not 0 < length < context + bool(request.choices):
            raise ValueError(f"a prompt must have 1 to {context - 1} tokens, not {length}")
        windows: dict[int, Outcome] = {}
        self._unfinished[id(windows)] = request
        for window in range(request.num_windows):
            self.scheduler.add(
                Sequence.start(Row(request, context, self.guides, window, windows), request.first_sample)
            )

    def step(self) -> list[Result]:
        return [finished.result() for finished in self.advance()]

    @torch.inference_mode()
    def advance(self) -> list[Finished]:
        """Runs one forward pass of the model, and returns the rows that it finished."""
        try:
            return self._step()
        except Exception as error:
            if not is_out_of_memory(error) or self.scheduler.chunk_tokens == 1:
                raise
        self._shrink()  # outside the handler, where the traceback no longer holds the step's tensors
        return []

    def _shrink(self) -> None:
        """A step that was cut off leaves the cache in doubt, so every row starts again, in smaller steps."""
        self.scheduler.chunk_tokens = max(min(self.scheduler.chunk_tokens, self._step_tokens) // 2, 1)
        self.scheduler.reset()
        self._beams.reset()
        self._scoring.reset()
        if self.speculator:
            self.speculator.reset(self.scheduler.chunk_tokens)
        requests, self._unfinished = self._unfinished.values(), {}
        for request in requests:
            self.add(request)

    def _step(self) -> list[Finished]:
        self._step_tokens = self.scheduler.chunk_tokens
        if self.speculator:
            self.speculator.propose(self.scheduler.running)
        schedule = self.scheduler.schedule()
        self._step_tokens = schedule.num_tokens
        self.counters.preemptions += schedule.num_preempted
        rows = [item.sequence.row for item in schedule.work]
        if work := schedule.work:
            segments, counts = [item.segment for item in work], [item.num_logits for item in work]
            self._update(work, self.runner.run(self.scheduler.cache.storage, segments, counts))
        if oversized := schedule.oversized:
            oversized.row.outcome = self._too_long_for_cache(oversized)
            rows.append(oversized.row)
        ended = {row: row.outcome for row in rows if row.outcome}
        finished = [Finished(row, self.detokenize) for row, outcome in ended.items() if self._finish(row, outcome)]
        if self.speculator:
            self.speculator.settle(self.scheduler.running, ended.values())
        return finished

    def _update(self, work: list[Work], logits: torch.Tensor) -> None:
        sampled: dict[int, Work] = {}
        searched: dict[int, Work] = {}
        scored: dict[int, Work] = {}
        for item, first_row in zip(work, accumulate((item.num_logits for item in work), initial=0), strict=False):
            sequence, segment = item.sequence, item.segment
            own_prompt = max(0, min(segment.end, sequence.prompt_length) - segment.start)
            self.counters.prompt_tokens_computed += segment.num_encoded if segment.source else own_prompt
            if item.num_logits and not sequence.row.request.blank:
                request = sequence.row.request
                (scored if request.choices else searched if request.decoding.num_beams > 1 else sampled)[first_row] = (
                    item
                )
                continue
            assert sequence.cached
            self.scheduler.cache.commit(sequence.cached, len(segment.tokens))
            if item.num_logits:
                _fill_blank(sequence, logits[first_row])
        self._sampling.advance(sampled, logits)
        self._beams.advance(searched, logits)
        self._scoring.advance(scored, logits)

    def _finish(self, row: Row, outcome: Outcome) -> bool:
        """Whether this was the last window of its request."""
        self._beams.forget(row)
        self._scoring.forget(row)
        if isinstance(outcome, RowError):
            self.scheduler.abandon(row)
        row.windows[row.window] = outcome
        if len(row.windows) < row.request.num_windows:
            return False
        del self._unfinished[id(row.windows)]
        return True

    def _too_long_for_cache(self, sequence: Sequence) -> RowError:
        cache, source = self.scheduler.cache, sequence.row.source
        needed = cache.layout.pages_for(len(sequence.tokens), source.length if source else 0, 1)
        return RowError(
            "too_long",
            f"at {len(sequence.tokens)} tokens the row needs {needed * cache.layout.page_bytes:,} bytes of cache, "
            f"but there are {cache.num_pages * cache.layout.page_bytes:,}; raise engine.cache_memory",
            is_temporary=True,
        )


def _fill_blank(sequence: Sequence, logits: torch.Tensor) -> None:
    request = sequence.row.request
    assert request.blank
    choices = request.blank.choices
    sequence.row.filled_blank = (choices[int(logits[list(choices)].argmax())], *request.blank.rest)
    sequence.tokens += sequence.row.filled_blank
    sequence.row.request = replace(request, prompt=list(sequence.tokens), blank=None)


def _join(windows: list[Outcome]) -> Outcome:
    """Sample number i of a recording is sample number i of each window, in order."""
    if len(windows) == 1:
        return windows[0]
    answered = [window for window in windows if isinstance(window, list)]
    if len(answered) < len(windows):
        return next(window for window in windows if isinstance(window, RowError))
    return [
        Sample(
            "".join(sample.text for sample in samples),
            list(chain.from_iterable(sample.tokens for sample in samples)),
            "length" if any(sample.finish_reason == "length" for sample in samples) else "stop",
            samples[0].logprobs and list(chain.from_iterable(sample.logprobs or () for sample in samples)),
        )
        for samples in zip(*answered, strict=True)
    ]
