"""Random use of every verb. Each slot stores a hash of the whole prefix that it stands for, so a
block that is shared wrongly, copied late or evicted while held reads back as the wrong number."""

import random
from collections import Counter
from itertools import accumulate

import pytest

from cachelib.layout import BLOCK_SIZE, blocks_for
from cachelib.manager import CacheFullError
from tests.support.caches import make_cache


def prefix_hashes(tokens):
    return list(accumulate(tokens, lambda past, token: (past * 31 + token + 1) % 1_000_003, initial=7))[1:]


def run(cache, segment, tokens):
    for position, value in list(enumerate(prefix_hashes(tokens)))[segment.start :]:
        for pool in cache.storage.layers:
            for stored in (pool.keys, pool.values):
                stored[segment.blocks[position // BLOCK_SIZE], :, position % BLOCK_SIZE] = value


def check(cache, expected):
    holders = Counter(block for sequence in expected for block in sequence.blocks)
    assert cache.num_free_blocks + len(holders) == cache.num_blocks
    for sequence, tokens in expected.items():
        assert sequence.tokens == tokens
        assert len(sequence.blocks) == blocks_for(len(tokens))
        if sequence.num_reserved:
            assert all(holders[block] == 1 for block in sequence.blocks[sequence.length // BLOCK_SIZE :])
        for stored in (cache.storage.layers[1].keys, cache.storage.layers[2].values):
            assert stored[sequence.blocks, -1, :, -1].flatten()[: len(tokens)].tolist() == prefix_hashes(tokens)


@pytest.mark.parametrize("seed", range(24))
def test_no_block_leaks_or_is_shared_wrongly(seed):
    draw = random.Random(seed)
    cache = make_cache(draw.choice([5, 8, 24]), prefix_sharing=seed % 6 != 0)
    expected, reused = {}, 0

    def some_tokens(most):  # mostly zeros, so that unrelated sequences often begin alike
        return draw.choices([0, 1], [30, 1], k=draw.randint(1, most))

    for _ in range(500):
        verb = draw.choices(["open", "reserve", "commit", "fork", "free", "reset"], [8, 30, 30, 8, 14, 0.3])[0]
        sequence = draw.choice(list(expected)) if expected else None
        if verb == "reset":
            cache.reset()
            expected.clear()
        elif verb == "open" or sequence is None:
            tokens = some_tokens(80)
            sequence = cache.open(tokens)
            expected[sequence] = tokens[: sequence.length]
            reused += sequence.length
        elif verb == "reserve":
            tokens = some_tokens(40)
            left = cache.num_free_blocks - cache.blocks_needed(sequence, len(tokens))
            try:
                segment = cache.reserve(sequence, tokens)
            except CacheFullError:
                assert left < 0
            else:
                assert cache.num_free_blocks == left
                expected[sequence] += tokens
                run(cache, segment, expected[sequence])
        elif verb == "commit":
            count = draw.choice([sequence.num_reserved, draw.randint(0, sequence.num_reserved)])
            del expected[sequence][sequence.length + count :]
            cache.commit(sequence, count)
        elif verb == "fork" and not sequence.num_reserved:
            expected[cache.fork(sequence)] = list(expected[sequence])
        elif verb == "free":
            cache.free(sequence)
            del expected[sequence]
        check(cache, expected)

    assert bool(reused) == (seed % 6 != 0)
    for sequence in expected:
        cache.free(sequence)
    assert cache.num_free_blocks == cache.num_blocks
