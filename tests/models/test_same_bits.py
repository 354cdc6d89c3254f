"""For the fused dense families on the C kernels, nothing about a step changes a bit of a token's logits."""

import numpy as np
import pytest
import torch

from tests.models.running import cache_for, load, related_rows, run_in_chunks
from tests.support.caches import forked, opened
from tests.support.families import FUSED_DENSE

ARITHMETICS = [(None, None), ("int8", None), (None, 8), ("int8", 4)]  # of the weights, and of the cache
CASES = [
    *((family, None, None) for family in FUSED_DENSE),
    *((family, "int8", 4) for family in FUSED_DENSE),
    *(("gemma2", *arithmetic) for arithmetic in ARITHMETICS[1:3]),
    *(("llama", *arithmetic) for arithmetic in [*ARITHMETICS[1:3], ("fp8", None)]),
]


@pytest.mark.parametrize(("family", "quantization", "bits"), CASES)
def test_a_runner_gives_the_same_bits_whatever_the_step(zoo, family, quantization, bits):
    # An odd vocabulary puts a row's logits at other places in torch's vectors, depending on the rows before it.
    runner, _ = load(zoo.path(family, vocab_size=271), quantization=quantization, cache_bits=bits)
    rows = related_rows()
    alone = [run_in_chunks(runner, cache_for(runner, bits), [row], len(row))[0] for row in rows]
    assert runner.is_batch_invariant

    for chunk in (7, 65):
        side_by_side = run_in_chunks(runner, cache_for(runner, bits, prefix_sharing=False), rows, chunk)
        assert all(map(torch.equal, side_by_side, alone))

    cache = cache_for(runner, bits)
    run_in_chunks(runner, cache, [rows[0][:193]], 50)
    reusing = run_in_chunks(runner, cache, rows, 1)
    assert len(reusing[1]) == len(rows[1]) - 192
    assert all(torch.equal(found, whole[-len(found) :]) for found, whole in zip(reusing, alone, strict=True))

    # Two forks draft wrongly and are rolled back, and then only the last of their logits are read.
    cache.commit([stem := opened(cache, rows[0], 192)], [0])
    forks, counts = [forked(cache, stem), forked(cache, stem)], np.array([6, 3])
    batch = cache.reserve(forks, counts, counts - 1)
    batch.tokens[batch.last_tokens(counts - 1)] = 5
    drafted = runner.run(cache.storage, batch, counts)
    cache.commit(forks, [1, 1])
    after = runner.run(cache.storage, cache.reserve(forks, [4, 2]), np.array([1, 1]))
    assert torch.equal(torch.cat([drafted[[0, 6]], after]), alone[0][[192, 192, 196, 194]])
