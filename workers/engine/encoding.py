"""The engine for encoders: each text runs whole, once, so it needs no scheduler and no KV cache."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from cachelib.transfer import Download
from workers.device import is_out_of_memory
from workers.engine.pooling import as_outcome, pool
from workers.engine.results import join_windows
from workers.engine.step import StepBackoff, StepLimits
from workers.models.runners.encoder import EncoderRunner, Text
from workers.protocol.engine import Counters
from workers.protocol.requests import Request, Result
from workers.sequence import RequestState

# Padded tokens for each real one in a step. On the flat path, only the embeddings are computed for padding.
MAX_PADDING = {"flat": 2.0, "padded": 1.15}


class Ready(NamedTuple):
    """Like `Finished`, but with nothing left to do."""

    value: Result

    def result(self) -> Result:
        return self.value


class _Text(NamedTuple):
    request: Request  # with this text alone
    state: RequestState
    window: int

    @property
    def length(self) -> int:
        return len(self.request.prompt)


class EncoderEngine:
    def __init__(self, runner: EncoderRunner, limits: StepLimits) -> None:
        self.runner, self.limits, self.counters = runner, limits, Counters()
        self._backoff = StepBackoff(limits)
        self._arrived: list[_Text] = []
        # Longest first. Later texts wait until these have run, so that none waits for ever.
        self._sorted: deque[_Text] = deque()
        self._in_flight: deque[tuple[list[_Text], Download]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.num_waiting or self._in_flight)

    @property
    def num_waiting(self) -> int:
        return len(self._arrived) + len(self._sorted)

    def add(self, request: Request) -> None:
        state = RequestState(request)
        for window in range(request.num_windows):
            text = _Text(request.window(window), state, window)
            if not 0 < text.length <= self.runner.context_length:
                raise ValueError(f"a text must have 1 to {self.runner.context_length} tokens, not {text.length}")
            self._arrived.append(text)

    def reset(self) -> None:
        self._arrived, self._sorted, self._in_flight = [], deque(), deque()
        self._backoff.reset()
        self.counters.prompt_tokens_computed = 0

    def step(self) -> list[Result]:
        return [ready.result() for ready in self.advance()]

    @torch.inference_mode()
    def advance(self) -> list[Ready]:
        """Completes one forward pass of the model, and returns the requests that it finished."""
        while self.num_waiting and len(self._in_flight) < self.limits.max_in_flight:
            self._launch(self._next_step())
        if not self._in_flight:
            return []
        (texts, download), finished = self._in_flight.popleft(), []
        self._backoff.count_good_step()
        for text, values in zip(texts, download.wait(), strict=True):
            self.counters.prompt_tokens_computed += text.length
            request, outcomes = text.state.request, text.state.window_outcomes
            outcomes[text.window] = as_outcome(values, self.runner.projection)
            if len(outcomes) == request.num_windows:
                outcome = join_windows([outcomes[window] for window in range(len(outcomes))])
                finished.append(Ready(Result(request.row, outcome)))
        return finished

    def _next_step(self) -> list[_Text]:
        if not self._sorted:
            self._sorted, self._arrived = deque(sorted(self._arrived, key=lambda text: -text.length)), []
        texts = [self._sorted.popleft()]
        longest = num_tokens = texts[0].length
        while self._sorted and len(texts) < self.limits.max_sequences:
            num_tokens += self._sorted[0].length
            has_too_much_padding = longest * (len(texts) + 1) > num_tokens * MAX_PADDING[self.runner.path]
            if num_tokens > self.limits.chunk_tokens or has_too_much_padding:
                break
            texts.append(self._sorted.popleft())
        return texts

    def _launch(self, texts: list[_Text]) -> None:
        requests, lengths = [text.request for text in texts], np.array([text.length for text in texts])
        try:
            states, logits = self.runner.run(list(map(Text.of, requests)))
            values = pool(states, requests, np.zeros_like(lengths), lengths) if logits is None else logits.float()
            self._in_flight.append((texts, Download(values)))
        except Exception as error:
            if not is_out_of_memory(error) or len(texts) == 1:
                raise
            self._backoff.shrink(int(lengths.sum()))
            self._sorted.extendleft(reversed(texts))
