"""Engines on the CPU whose runners are loaded and checked once. A test that patches a runner needs `make_engine`."""

import functools

import torch

from tests.support.engines import keep_in_flight
from workers.engine.build import assemble_engine, load_runners
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings

CPU = Hardware(torch.device("cpu"))


def cached_engine(path, assistant=None, in_flight=None, **settings):
    """As `make_engine`. All but the runners is new, so the engine starts with an empty KV cache."""
    defaults = {"dtype": "float32", "cache_bytes": 8 << 20, "speculation": "always" if assistant else "never"}
    model = Checkpoint(path)
    settings = EngineSettings(model, model, assistant and Checkpoint(assistant), **defaults | settings)
    options = settings.dtype, settings.cache_dtype
    target = _runner(path, *options, settings.with_images, "target")
    helper = _runner(assistant, *options, False, "assistant") if assistant else None
    engine, _ = assemble_engine(settings, CPU, target, helper, warnings=[])
    assert not (helper and helper.encoder and helper.encoder is target.encoder), "sharing an encoder changes a runner"
    return keep_in_flight(engine, in_flight) if in_flight else engine


@functools.lru_cache(32)
def _runner(path, dtype, cache_dtype, with_images, role):
    """`role` is only part of the key: a model that drafts for itself needs two runners."""
    model, warnings = Checkpoint(path), []
    settings = EngineSettings(model, model, dtype=dtype, cache_dtype=cache_dtype, with_images=with_images)
    runner, _ = load_runners(settings, CPU, warnings.append)
    assert "a faster way failed" not in str(warnings), warnings
    return runner
