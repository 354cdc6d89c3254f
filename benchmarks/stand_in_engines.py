"""Engines without a model, for `benchmarks.driver`. They import little, so that 64 fit on a small machine."""

import gc
import heapq
import math
import os
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from workers.protocol import wire
from workers.protocol.engine import EngineInfo, Report
from workers.protocol.requests import Request, Result, Sample, Scores

MAX_SEQUENCES = 512
SENTENCE = "The customer asks about a payment that has not come. "  # of 12 tokens
SLOT_LOGS = "SHARDGEN_BENCHMARK_SLOT_LOGS"  # the variable that names their folder
ACTORS_PER_PROCESS = "SHARDGEN_BENCHMARK_ACTORS_PER_PROCESS"  # a variable too: a process has the slots of so many

# An H100 with an 8B model answers 1,024 rows of `solve`, with 160 new tokens each, in 4.3 s (`benchmarks.host`).
MEAN_TOKENS = 160
STEP_SECONDS = 4.3 * MAX_SEQUENCES / 1024 / MEAN_TOKENS
ROWS_PER_SECOND = 1024 / 4.3
LOAD_SECONDS = 15  # for the weights; prompt workers start meanwhile
REPORT_SECONDS = 0.5  # as in `workers.service`, which would import torch
NUM_ANSWERS = 256 * 11  # variants, by lengths
ROW, ARRIVAL, START, END = range(4)


def _answer(num_tokens: int, generator: random.Random) -> Sample:
    words = generator.choices(SENTENCE.split(), k=num_tokens * 10 // 12)
    tokens: Any = np.array(generator.choices(range(40_000), k=num_tokens), np.int32)  # cheaper to send than a list
    return Sample(" ".join(words), tokens, "stop")


class InstantEngine:
    """Answers at once, with as many tokens as the job allows."""

    def __init__(self, *_: object) -> None:
        self._steps = 0
        self._num_slots = MAX_SEQUENCES * int(os.environ.get(ACTORS_PER_PROCESS, 1))
        self._random = random.Random(0)
        self._answers: dict[tuple[int, int], Sample] = {}
        gc.freeze()  # as the real service does

    def ready(self) -> EngineInfo:
        return EngineInfo("cpu", "float32", 1, "none", "none", 8192, self._num_slots, None, steps_in_flight=2)

    def exchange(self, requests: list[Request]) -> Report:
        self._steps += 1
        return Report(list(map(self._outcome, requests)), steps=self._steps)

    def _outcome(self, request: Request) -> Result:
        if not request.choices:
            return self._result(request.row, request.decoding.max_new_tokens)
        # Noise, a bias towards the first options, and some skill if the right one goes round with the rows.
        count = len(request.choices.options)
        logits = [self._random.gauss(-index / 2, 2) + 6 * (index == request.row % count) for index in range(count)]
        total = math.log(sum(map(math.exp, logits)))
        return Result(request.row, Scores([logit - total for logit in logits], [False] * count))

    def _result(self, row: int, num_tokens: int) -> Result:
        # No two of a report's answers are one object, which pickle would send once.
        variant = num_tokens, row % 256
        if variant not in self._answers:
            self._answers[variant] = _answer(num_tokens, self._random)
        answer = self._answers[variant]
        return Result(row, [Sample(f"{row}: {answer.text}", answer.tokens, "stop")])


class PacedEngine(InstantEngine):
    """Has an H100's batch slots and pace, and reports when the real service would.

    A row takes the slot that is free first, for a step for each of its tokens. The times are worked out as it
    arrives, and logged as (row, arrival, start, end).

    A real actor has a core of its own to make an object of each request and result. Here all share the driver's
    cores, so this one keeps both in columns. The driver sends and gets the same bytes.
    """

    def __init__(self, *_: object) -> None:
        super().__init__()
        time.sleep(LOAD_SECONDS)
        rows = np.arange(NUM_ANSWERS)
        self._stock = wire.results_batch(list(map(self._result, rows.tolist(), _num_tokens(rows).tolist())))
        wire.deserialize_shard, wire.results_batch = _rows_in, lambda results: results
        self._slots_free_at = [0.0] * self._num_slots  # a heap
        self._held = np.empty((0, 4))  # as in the log
        self._log = Path(os.environ[SLOT_LOGS], str(os.getpid())).open("ab", buffering=0)  # noqa: SIM115

    def exchange(self, rows: Any) -> Report:
        self._place(rows)
        time.sleep(self._seconds_to_report())
        has_ended = self._held[:, END] <= time.monotonic()
        ended, self._held = self._held[has_ended, ROW].astype(np.int64), self._held[~has_ended]
        self._steps += 1
        return Report(self._results(ended), steps=self._steps)

    def _place(self, rows: npt.NDArray[np.int64]) -> None:
        now, slots, durations = time.monotonic(), self._slots_free_at, _num_tokens(rows) * STEP_SECONDS
        freed_at = [heapq.heapreplace(slots, max(now, slots[0]) + each) for each in durations.tolist()]
        starts = np.maximum(freed_at, now)
        times = np.column_stack([rows, np.full(len(rows), now), starts, starts + durations])
        self._held = np.concatenate([self._held, times])
        self._log.write(times.tobytes())

    def _seconds_to_report(self) -> float:
        """Until a step finishes a row while at most half a batch waits, or a report is due."""
        now, half, starts = time.monotonic(), self._num_slots // 2, self._held[:, START]  # which only rise
        runs_short_at = starts[-half - 1] if len(starts) > half else now
        first_end = self._held[:, END].min(initial=math.inf)
        return min(max(runs_short_at - now, first_end - now, STEP_SECONDS), REPORT_SECONDS)

    def _results(self, rows: npt.NDArray[np.int64]) -> Any:
        """Stock answers, each with its own row's number before its text."""
        stock = self._stock.take(rows % NUM_ANSWERS)
        samples = stock["samples"]
        fields = dict(zip(samples.type.value_type.names, samples.values.flatten(), strict=True))
        fields["text"] = pc.binary_join_element_wise(pa.array(rows).cast(pa.string()), fields["text"], "/")
        own = pa.ListArray.from_arrays(samples.offsets, pa.StructArray.from_arrays(fields.values(), fields))
        return pa.RecordBatch.from_arrays([pa.array(rows), own, *stock.columns[2:]], schema=wire.RESULTS)


def _num_tokens(rows: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """From half to one and a half times the mean."""
    return MEAN_TOKENS + 16 * (rows * 7 % 11 - 5)


def _rows_in(shard: bytes) -> npt.NDArray[np.int64]:
    numbers, _ = wire.decompressed(shard)
    return np.frombuffer(numbers, wire.NUMBERS)["row"]
