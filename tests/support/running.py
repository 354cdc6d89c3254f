"""Runs a model through its runner and a cache, with no engine around them."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.caches import make_cache, opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from workers.loading import load_runner
from workers.models.weights.load import WeightConfig
from workers.protocol.engine import Checkpoint

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def load(path, dtype=torch.float32, quantization=None, cache_bits=None, device=CPU, num_devices=1, kernels="auto"):
    """The runner, and the warnings."""
    warnings, weights = [], WeightConfig(device, dtype, quantization, num_devices)
    return load_runner(Checkpoint(path), weights, warnings.append, cache_bits, kernels), warnings


@functools.cache
def with_slow_decay(path):
    """A copy of a checkpoint. The states of a new delta net are all but gone after one token, which hides faults."""
    file = Path(shutil.copytree(path, f"{path}-slow-decay"), "model.safetensors")
    weights = load_file(file)
    slower = {name: weight - 5 for name, weight in weights.items() if name.endswith("A_log")}
    save_file(weights | slower, file, {"format": "pt"})
    return str(file.parent)


def related_rows():
    """Long enough for several tiles of keys and for cascade attention, at two depths."""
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
