"""An engine without a model, for tests of the driver. Words in a prompt make it misbehave."""

import hashlib
import json
import os
import re
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from workers.protocol.engine import Counters, EngineInfo, Report
from workers.protocol.requests import Result, RowError, Sample, Scores, Vector
from workers.protocol.wire import deserialize_report, deserialize_shard, serialize_report, serialize_shard

SERVICE = "tests.support.stand_in:StandIn"
FLAKY_CHUNK_TOKENS = 13  # with this setting, rows that say FLAKY fail


def text_of(request):
    """The printable ASCII in a prompt of the byte tokenizer."""
    return "".join(chr(token + 30) for token in request.prompt if 3 <= token < 97)


class StandIn:
    """Takes `max_new_tokens` milliseconds for a row, times the node's STAND_IN_SLOWNESS."""

    def __init__(self, settings, placement=None):
        self._settings, self._waiting, self._steps = settings, deque(), 0
        self._pace = float(os.environ.get("STAND_IN_SLOWNESS", 1)) / 1000 if placement else 0

    def ready(self):
        return EngineInfo("cpu", "float32", 1, "none", "none", 64, self._settings.max_sequences or 4, None)

    def reset(self):
        self._waiting, self._steps = deque(), 0

    def exchange(self, requests):
        self._waiting += requests
        results, deadline = [], time.monotonic() + 0.05
        while self._waiting and time.monotonic() < deadline:
            text = text_of(self._waiting[0])
            if "POISON" in text:
                os._exit(1)
            if "HANG" in text:
                time.sleep(0.05)
                break
            request = self._waiting.popleft()
            time.sleep(request.decoding.max_new_tokens * self._pace)
            is_flaky = "FLAKY" in text and self._settings.chunk_tokens == FLAKY_CHUNK_TOKENS
            results.append(Result(request.row, RowError("worker", "flaked") if is_flaky else self._answer(request)))
            self._steps += 1
        return Report(results, Counters(generated_tokens=self._steps), steps=self._steps)

    def _answer(self, request):
        """An embedding has the width of the tiny models."""
        if request.choices:
            return self._scores(request)
        if not request.pooling:
            return self._samples(request)
        size = 64 if self._settings.model.head == "embed" else len(self._labels)
        return Vector(np.random.default_rng(list(request.prompt)).normal(size=size).astype(np.float32).tobytes())

    @cached_property
    def _labels(self):
        return json.loads(Path(self._settings.model.name, "config.json").read_text()).get("id2label", "ab")

    @staticmethod
    def _scores(request):
        """A JSON list in the prompt gives the options' logits. With a tolerance, it skips the unlikely ones."""
        logits = np.array(json.loads(re.search(r"\[.*?\]", text_of(request))[0]), float)
        logprobs = logits - np.logaddexp.reduce(logits)
        logprobs[np.exp(logprobs) < request.choices.tolerance / len(logits)] = -np.inf
        return Scores(logprobs.tolist(), [False] * len(logits))

    @staticmethod
    def _samples(request):
        samples = []
        for index in range(request.first_sample, request.decoding.n):
            noise = (request.identity, index) if request.decoding.temperature else None
            digest = hashlib.sha256(repr((list(request.prompt), noise)).encode())
            samples.append(Sample(digest.hexdigest()[:12], [digest.digest()[0]], "stop"))
        return samples


class RealEngine:
    """For `without_ray`, where the answers matter."""

    def __init__(self, settings):
        import torch

        from workers.engine.build import build_any_engine
        from workers.engine.hardware import Hardware

        dtype = "float32" if settings.dtype == "auto" else settings.dtype  # tests expect the oracle's very numbers
        settings = replace(settings, dtype=dtype, cache_bytes=settings.cache_bytes or 256 << 20)
        self._engine, self._info = build_any_engine(settings, Hardware(torch.device("cpu")))

    def ready(self):
        return self._info

    def exchange(self, requests):
        for request in requests:
            self._engine.add(request)
        return Report(self._engine.step(), self._engine.counters)


def without_ray(monkeypatch, service=StandIn):
    """Puts one engine in this process in place of Ray. Returns the list of requests that reach it."""
    import torch

    from pipeline.cluster.actor import Held
    from pipeline.cluster.pool import Replies
    from pipeline.cluster.sizing import Node
    from pipeline.run import session
    from workers import verification
    from workers.engine.hardware import Hardware

    asked = []

    class LocalActor:
        is_busy, is_draining, rows_done = False, False, 0

        def __init__(self, settings):
            self.service, self.held, self.location, self.report = service(settings), Held(), {}, Report()
            self.engine, self.ready_at, self.advanced_at = self.service.ready(), time.monotonic(), time.monotonic()

        def exchange(self, shard):
            asked.extend(shard.requests())
            self.held.add(shard)
            report = self.service.exchange(deserialize_shard(serialize_shard(shard)))
            self.report, results = deserialize_report(serialize_report(report))
            self.results += [results] if len(results) else []

    def make_pool(cluster, plan, settings, spec):
        actor = LocalActor(settings)
        actor.results = []

        def poll(seconds):
            results, actor.results = actor.results, []
            return Replies([(actor, actor.held.take(each)) for each in results])

        def verify(requests):
            return verification.verify(settings, Hardware(torch.device("cpu")), requests)

        actors = dict.fromkeys(("ready", "placed", "served"), (actor,))
        no_effect = dict.fromkeys(("start", "end_job", "close", "can_serve"), lambda *_: None)
        return SimpleNamespace(**actors, **no_effect, plan=plan, poll=poll, verify=verify, num_lost=0)

    cluster = SimpleNamespace(nodes=lambda: [Node({"CPU": 1}, {"CPU": 1})], can_grow=False, is_connected=True)
    monkeypatch.setattr(session, "connect", lambda: nullcontext(cluster))
    monkeypatch.setattr(session, "ActorPool", make_pool)
    return asked
