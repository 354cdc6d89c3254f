"""Runs a model through its runner and a cache, with no engine around them."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.caches import make_cache, opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from workers.loading import load_runner
from workers.models.weights.load import WeightConfig
from workers.protocol.engine import Checkpoint

CPU = torch.device("cpu")


def load(path, dtype=torch.float32, quantization=None, cache_bits=None, device=CPU, num_devices=1):
    """The runner, and the warnings."""
    warnings, weights = [], WeightConfig(device, dtype, quantization, num_devices)
    return load_runner(Checkpoint(path), weights, warnings.append, cache_bits), warnings


def related_rows():
    """Long enough for several tiles of keys and for shared passes, at two depths."""
    stem = random_tokens(200)
    return [
        stem + random_tokens(9, 1),
        stem + random_tokens(5, 2),
        stem[:140] + random_tokens(30, 3),
        random_tokens(7, 4),
    ]


def cache_for(runner, bits=None, **options):
    return make_cache(300, replace(runner.layout, bits=bits), runner.device, **options)


def run_in_chunks(runner, cache, rows, chunk):
    """All rows side by side. For each, the logits of the tokens that it did not find in the cache."""
    sequences = np.array([opened(cache, row, len(row) - 1) for row in rows])
    found = {sequence: [] for sequence in sequences}
    while (left := cache.tokens.lengths[sequences] - cache.num_computed[sequences]).any():
        running, counts = sequences[left > 0], np.minimum(left[left > 0], chunk)
        logits = runner.run(cache.storage, cache.reserve(running, counts), counts)
        cache.commit(running, counts)
        for sequence, part in zip(running, logits.split(counts.tolist()), strict=True):
            found[sequence].append(part)
    for sequence in sequences:
        cache.free(sequence)
    return [torch.cat(parts).cpu() for parts in found.values()]


def assert_logits_are_the_oracles(runner, path, rows, chunk):
    for row, logits in zip(rows, run_in_chunks(runner, cache_for(runner), rows, chunk), strict=True):
        torch.testing.assert_close(logits, all_logits(path, row), atol=1e-3, rtol=1e-3)
