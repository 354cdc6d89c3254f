"""For the fused dense families, nothing about a step changes a bit of a token's logits."""

import numpy as np
import pytest
import torch

from tests.support.caches import forked, opened
from tests.support.engines import make_engine, outcomes, requests_for
from tests.support.families import FUSED_DENSE
from tests.support.running import cache_for, load, related_rows, run_in_chunks

CASES = [  # with the quantization of the weights, and the bits of the cache
    *((family, None, None) for family in FUSED_DENSE),
    *((family, "int8", 4) for family in FUSED_DENSE),
    ("llama", "int8", None),
    ("llama", "fp8", None),
    ("gemma2", None, 8),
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


@pytest.mark.parametrize(
    ("family", "dtype", "cache_dtype"),
    [("llama", "float32", "auto"), ("qwen3", "int8", "auto"), ("gemma2", "int8", "int8"), ("phi3", "float32", "int4")],
)
def test_an_engine_gives_the_same_samples_and_logprobs_whatever_its_settings(zoo, family, dtype, cache_dtype):
    path, arithmetic = zoo.path(family), {"dtype": dtype, "cache_dtype": cache_dtype}
    requests = requests_for(related_rows(), max_new_tokens=30, temperature=1, n=2, logprobs=True)
    plain = make_engine(path, max_sequences=2, prefix_sharing=False, **arithmetic)
    expected, layout = outcomes(plain, requests), plain.scheduler.cache.layout

    assert outcomes(make_engine(path, chunk_tokens=11, in_flight=2, **arithmetic), requests) == expected
    crowded = make_engine(
        path,
        zoo.path(family, blur=0.01),
        chunk_tokens=40,
        cache_bytes=2 * layout.pages_for(300, 0, 40) * layout.page_bytes,
        **arithmetic,
    )
    assert outcomes(crowded, requests) == expected
    assert crowded.counters.preemptions > 0
    assert 0 < crowded.counters.draft_tokens_accepted < crowded.counters.draft_tokens
