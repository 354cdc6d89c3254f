import functools
import random

import numpy as np
import torch

from tests.support.families import ENCODER_DECODER
from tests.support.models import VOCABULARY
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, EncoderInput, Request
from workers.speculation.policy import Verdicts

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # of the tiny Llama: layers, keys and values, heads, tokens, size, float32


def make_engine(path, assistant=None, device="cpu", num_devices=1, in_flight=None, **settings):
    if device == "cpu":  # where tests expect the very tokens of the oracle
        settings = {"dtype": "float32", **settings}
    if assistant:
        settings = {"assistant": Checkpoint(assistant), "speculation": "always", **settings}
    settings = EngineSettings(
        Checkpoint(path), Checkpoint(path), **{"cache_bytes": 8 << 20, "speculation": "never", **settings}
    )
    engine, info = build_engine(settings, Hardware(torch.device(device), num_devices=num_devices))
    assert "a faster way failed" not in str(info.warnings), info.warnings
    return keep_in_flight(engine, in_flight) if in_flight else engine


def keep_in_flight(engine, num_steps):
    """On any device, and however small the steps are."""
    engine.scheduler.limits.max_in_flight, engine.scheduler.limits.min_overlapped_tokens = num_steps, 1
    return engine


def outcomes(engine, requests):
    """Runs the requests to the end, checking that each is answered once and no block leaks."""
    for request in requests:
        engine.add(request)
    results = []
    for _ in range(20_000):
        if not engine.has_work:
            break
        results += engine.step()
    assert sorted(result.row for result in results) == sorted(request.row for request in requests)
    assert len(engine.scheduler.sequences) == len(engine.scheduler.sequences.tokens) == 0
    assistant = engine.speculator and engine.speculator.assistant
    for cache in [engine.scheduler.cache, *([assistant.cache] if assistant else [])]:
        assert cache.num_free_pages == cache.num_pages
    return [result.outcome for result in sorted(results, key=lambda result: result.row)]


def requests_for(prompts, **decoding):
    return [Request(row, prompt, Decoding(**decoding), b"row %d" % row) for row, prompt in enumerate(prompts)]


def generate(engine, prompts, **decoding):
    """The tokens of every sample of every prompt, in one list."""
    return answers(engine, requests_for(prompts, **decoding))


def answers(engine, requests):
    return [sample.tokens for samples in outcomes(engine, requests) for sample in samples]


@functools.cache
def encoder_input_for(family, seed, length=21):
    if family == "whisper":
        noise = np.random.default_rng(seed).normal(size=600 * length) * np.sin(
            np.arange(600 * length) / (50 + 300 * seed)
        )
        return EncoderInput.of_speech(noise.astype(np.float32), 50)
    return EncoderInput.of_tokens(random_tokens(length, seed))


def family_requests(family, **decoding):
    """Rows that share prefixes and encoder inputs, and rows that do not."""
    stem = [0, *random_tokens(35)]
    prompts = [stem + random_tokens(6, 1), stem + random_tokens(2, 2), stem[:17], [0], stem[:20]]
    inputs = [encoder_input_for(family, *shape) for shape in [(0, 21), (0, 21), (1, 19), (2, 3), (0, 21)]]
    return [
        Request(row, prompt, Decoding(**decoding), b"row %d" % row, (encoder_input,) * (family in ENCODER_DECODER))
        for row, (prompt, encoder_input) in enumerate(zip(prompts, inputs, strict=True))
    ]


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY - 16), k=count)


def mixed_prompts():
    """Lengths around the block size; prefixes that end on, before and after a block border; a repeat."""
    stem = random_tokens(70)
    related = [
        stem[:shared] + random_tokens(rest, shared) for shared, rest in [(70, 3), (64, 9), (37, 1), (32, 0), (5, 20)]
    ]
    return [*related, related[0], *(random_tokens(length, 100 + length) for length in (1, 15, 16, 17))]


def count_fed_tokens(runner):
    """Returns a list that collects the number of tokens in each of the runner's passes."""
    passes, run = [], runner.run

    def counting(storage, batch, *rest):
        passes.append(len(batch.tokens))
        return run(storage, batch, *rest)

    runner.run = counting
    return passes


def all_missed(kind, count):
    return Verdicts(np.full(count, kind), np.zeros(count, int), np.ones(count, bool))
