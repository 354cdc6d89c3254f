import random

import torch

from tests.support.models import VOCABULARY
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.messages import Checkpoint, Decoding, EngineSettings, Request

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # of the tiny Llama: layers, keys and values, heads, tokens, size, float32


def make_engine(path, assistant=None, device="cpu", **settings):
    if assistant:
        settings = {"assistant": Checkpoint(assistant), "speculation": "always", **settings}
    settings = EngineSettings(Checkpoint(path), Checkpoint(path), **{"cache_bytes": 8 << 20, **settings})
    engine, info = build_engine(settings, Hardware(torch.device(device)))
    assert not info.warnings, "a faster path failed its probe"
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
    for cache in [engine.scheduler.cache, *([engine.speculator.assistant.cache] if engine.speculator else [])]:
        assert cache.num_free_blocks == cache.num_blocks
    return [result.outcome for result in sorted(results, key=lambda result: result.row)]


def requests_for(prompts, **decoding):
    return [Request(row, prompt, Decoding(**decoding), b"row %d" % row) for row, prompt in enumerate(prompts)]


def generate(engine, prompts, **decoding):
    """The tokens of every sample of every prompt, in one list."""
    return [sample.tokens for samples in outcomes(engine, requests_for(prompts, **decoding)) for sample in samples]


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY - 16), k=count)


def mixed_prompts():
    """Lengths around the block size; prefixes that end on, before and after a block border; a repeat."""
    stem = random_tokens(70)
    related = [
        stem[:shared] + random_tokens(own, shared) for shared, own in [(70, 3), (64, 9), (37, 1), (32, 0), (5, 20)]
    ]
    return [*related, related[0], *(random_tokens(length, 100 + length) for length in (1, 15, 16, 17))]


def count_fed_tokens(runner):
    """Returns a list that collects the number of tokens in each of the runner's passes."""
    passes, run = [], runner.run

    def counting(storage, segments, num_logits):
        passes.append(sum(len(segment.tokens) for segment in segments))
        return run(storage, segments, num_logits)

    runner.run = counting
    return passes
