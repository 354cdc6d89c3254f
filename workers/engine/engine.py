"""The loop: launch steps while there is room for them, then collect the oldest."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cachelib.batch import Batch
from cachelib.transfer import Download
from workers.device import is_out_of_memory
from workers.engine.beams import BeamSearch
from workers.engine.decode import Decode
from workers.engine.detokenizer import Detokenizer
from workers.engine.pooling import Pooler
from workers.engine.prefill import Prefill, PrefixDetection
from workers.engine.results import Finished
from workers.engine.scheduler import Scheduler
from workers.engine.scoring import Scoring
from workers.engine.step import LogitsConsumer, ScheduledSequences, StepBackoff, StepLimits
from workers.engine.stopping import Stops
from workers.models.runners.base import ModelRunner
from workers.protocol.engine import Counters
from workers.protocol.requests import Request, Result, RowError
from workers.sampling.picker import Picker
from workers.sequence import BEAM, DETECTED, POOLED, SAMPLED, SCORED, RequestState, SequenceGroup
from workers.speculation.speculator import Speculator

MID_PROMPT = -1  # in place of a sequence's kind


class _Step(NamedTuple):
    work: ScheduledSequences
    batch: Batch
    parts: list[tuple[LogitsConsumer, ScheduledSequences, Download]]


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        picker: Picker,
        detokenize: Detokenizer,
        speculator: Speculator | None = None,
        download: Callable[[torch.Tensor], Download] = Download,
    ) -> None:
        self.runner, self.scheduler, self.picker, self.speculator = runner, scheduler, picker, speculator
        self.detokenize, self.counters = detokenize, Counters()
        self._sequences, self._download = scheduler.sequences, download
        self._stops = Stops(detokenize, runner.vocabulary_size)
        self._consumers: dict[int, LogitsConsumer] = {
            MID_PROMPT: Prefill(scheduler),
            DETECTED: PrefixDetection(scheduler),
            SAMPLED: Decode(scheduler, picker, self._stops, self.counters, speculator),
            BEAM: BeamSearch(scheduler, picker.sampler, self._stops, self.counters),
            SCORED: Scoring(scheduler, picker.sampler),
        }
        if runner.projection is not None:
            self._consumers[POOLED] = Pooler(scheduler, runner.projection)
        if speculator:
            scheduler.on_release = speculator.release
        self._unfinished: dict[RequestState, None] = {}  # an ordered set
        self._in_flight: deque[_Step] = deque()
        self._backoff, self._last_step_tokens = StepBackoff(scheduler.limits), scheduler.limits.chunk_tokens

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    @property
    def limits(self) -> StepLimits:
        return self.scheduler.limits

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add(self, request: Request) -> None:
        windows, context = list(map(request.window, range(request.num_windows))), self.runner.context_length
        for length in (len(window.prompt) for window in windows):
            if not 0 < length < context + bool(request.choices or request.pooling):
                raise ValueError(f"a prompt must have 1 to {context - 1} tokens, not {length}")
        state = RequestState(request)
        self._unfinished[state] = None
        self._stops.watch(request)
        for number, window in enumerate(windows):
            group = SequenceGroup(state, window, context, number)
            self.scheduler.add(self._sequences.start(group, request.first_sample))

    def reset(self) -> None:
        """Forgets every request, cached prefix and count, so that the next job runs as it would on a new engine."""
        self._drop_requests()
        self._backoff.reset()
        self.scheduler.num_preemptions = 0
        vars(self.counters).update(vars(Counters()))  # in place, since the consumers hold it
        if self.speculator:
            self.speculator.forget_answers()

    def step(self) -> list[Result]:
        return [finished.result() for finished in self.advance()]

    @torch.inference_mode()
    def advance(self) -> list[Finished]:
        """Completes one forward pass of the model, and returns the requests that it finished."""
        try:
            return self._advance()
        except Exception as error:
            if not is_out_of_memory(error) or self.scheduler.limits.chunk_tokens == 1:
                raise
        self._restart_in_smaller_steps()  # outside the handler, where the traceback no longer holds the step's tensors
        return []

    def _advance(self) -> list[Finished]:
        while step := self._launch():
            self._in_flight.append(step)
        while self._in_flight:
            self._collect(self._in_flight.popleft())
            # A group that fails may have other sequences in flight, which must come back before it is dropped.
            if not any(isinstance(group.outcome, RowError) for group in self._sequences.ended):
                break
        ended, self._sequences.ended = self._sequences.ended, []
        return [Finished(group, self.detokenize) for group in ended if self._finish(group)]

    def _launch(self) -> _Step | None:
        """Queues a step on the device, without waiting for it."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        if (candidates := scheduler.candidates()) is None:
            return None
        self._last_step_tokens = scheduler.limits.chunk_tokens
        if self.speculator:
            self.speculator.propose(candidates, scheduler.num_uncomputed(candidates), scheduler.limits.chunk_tokens)
        work = scheduler.schedule(candidates)
        self.counters.preemptions = scheduler.num_preemptions
        if work is None:
            return None
        batch = cache.take_batch(work.ids)
        self._last_step_tokens = len(batch.tokens) + batch.num_encoded
        logits = self.runner.run(cache.storage, batch, work.num_logits)
        kinds = np.where(work.num_logits > 0, self._sequences.settings["kind"][work.ids], MID_PROMPT)
        parts = []
        for kind in np.unique(kinds).tolist():
            consumer, part = self._consumers[kind], work.select(kinds == kind)
            parts.append((consumer, part, self._download(consumer.launch(part, logits))))
        return _Step(work, batch, parts)

    def _collect(self, step: _Step) -> None:
        self.scheduler.complete(step.work.ids)
        self.counters.prompt_tokens_computed += self._num_prompt_tokens(step)
        for consumer, part, download in step.parts:
            consumer.collect(part, download.wait())
        self._backoff.count_good_step()

    def _num_prompt_tokens(self, step: _Step) -> int:
        if step.batch.encoder_lengths is not None:
            return step.batch.num_encoded
        prompt_ends = np.minimum(step.work.ends, self._sequences.settings["prompt_length"][step.work.ids])
        return int(np.maximum(prompt_ends - step.work.starts, 0).sum())

    def _finish(self, group: SequenceGroup) -> bool:
        """Releases the group, and returns whether it was the last window of its request."""
        assert group.outcome is not None
        for sequence in list(group.members.values()):
            self.scheduler.remove(sequence)
        group.search = None
        if self.speculator and isinstance(group.outcome, list):
            self.speculator.remember(group.outcome)
        group.state.window_outcomes[group.window] = group.outcome
        if len(group.state.window_outcomes) < group.state.request.num_windows:
            return False
        del self._unfinished[group.state]
        return True

    def _restart_in_smaller_steps(self) -> None:
        """A step that was cut off may have corrupted the KV cache, so every request starts again."""
        self._backoff.shrink(self._last_step_tokens)
        requests = [state.request for state in self._unfinished]
        self._drop_requests()
        for request in requests:
            self.add(request)

    def _drop_requests(self) -> None:
        self._unfinished.clear()
        self._in_flight.clear()
        self._sequences.ended.clear()
        self.scheduler.reset()
        if self.speculator:
            self.speculator.reset()
