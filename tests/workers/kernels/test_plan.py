import random

import numpy as np
import pytest

from tests.support.caches import forked, make_cache, opened
from workers.kernels.plan import FIRST_PARTIAL, KEY_END, KEY_START, MAX_PARTIALS, Tiling, plan_attention, slots_of


def extended(cache, sequence, count):
    cache.reserve([sequence], [count])
    cache.commit([sequence], [count])
    return sequence


def keys_read(plan):
    return [int((spans[:, KEY_END] - spans[:, KEY_START]).sum()) for spans in plan.passes]


def test_a_shared_prefix_is_read_once_for_all_its_rows():
    cache = make_cache(200, prefix_sharing=False)
    first = extended(cache, opened(cache, [1] * 200), 160)
    batch = cache.reserve([forked(cache, first) for _ in range(20)], [1] * 20)
    assert keys_read(plan_attention(batch, 0, Tiling())) == [160, 20]
    assert keys_read(plan_attention(batch, 0, Tiling(key_tile=64))) == [128, 20 * 33]


def test_a_single_cascade_pass_goes_to_the_prefixes_that_save_most():
    cache = make_cache(900, prefix_sharing=False)
    instruction = extended(cache, opened(cache, [1] * 900), 16)
    documents = [extended(cache, forked(cache, instruction), 800) for _ in range(3)]
    batch = cache.reserve([forked(cache, document) for document in documents for _ in range(4)], [1] * 12)
    assert keys_read(plan_attention(batch, 0, Tiling(max_cascade_passes=1))) == [3 * 816, 12]


@pytest.mark.parametrize("seed", range(20))
def test_each_query_reads_each_of_its_keys_once_and_in_order(seed):
    draw, cache = random.Random(seed), make_cache(9000, prefix_sharing=False)
    tiling = Tiling(draw.choice([1, 5, 64]), draw.choice([16, 64]), draw.randint(0, 3))
    sequences = [opened(cache, [0] * 4000) for _ in range(2)]
    for _ in range(14):
        place = draw.randrange(len(sequences))
        parent = extended(cache, sequences[place], draw.randint(1, 200))
        sequences[place:place] = [forked(cache, parent) for _ in range(draw.randint(0, 3))]
    batch = cache.reserve(sequences, [draw.choice([1, 1, 3, 70]) for _ in sequences])
    plan, next_keys = plan_attention(batch, 0, tiling), np.zeros(len(batch.tokens), int)
    for spans in plan.passes:
        for query_start, query_end, table_start, key_start, key_end, _ in spans.tolist():
            assert key_start % tiling.key_tile == 0 < query_end - query_start <= tiling.span_queries
            for query in range(query_start, query_end):
                keys = np.arange(key_start, min(key_end, batch.positions[query] + 1))
                expected = slots_of(batch.block_tables[:, 0], batch.owners[query], keys)
                assert (slots_of(plan.block_tables[None, table_start:], 0, keys) == expected).all()
                assert next_keys[query] == key_start
                next_keys[query] += len(keys)
    assert (next_keys == batch.positions + 1).all()
    assert len(plan.passes) <= 1 + tiling.max_cascade_passes


def plan_for_decoding(lengths, tiling, count=1):
    cache = make_cache(sum(length // 16 + 9 for length in lengths), prefix_sharing=False)
    sequences = [extended(cache, opened(cache, [0] * (length + count)), length) for length in lengths]
    return plan_attention(cache.reserve(sequences, [count] * len(lengths)), 0, tiling)


def test_only_rows_that_would_hold_up_a_step_are_split():
    tiling = Tiling(split_keys=64, parallel_spans=8)
    assert len(plan_for_decoding([200] * 9, tiling).splits) == 0
    plan = plan_for_decoding([100] * 9 + [300], tiling)
    assert plan.passes[-1][:, FIRST_PARTIAL].tolist() == [-1] * 9 + [0]
    assert plan.splits[:, KEY_START:].tolist() == [[64 * index, 64 * (index + 1), index] for index in range(4)]


def test_spans_whose_partial_states_do_not_fit_stay_whole():
    count = MAX_PARTIALS // 25
    plan = plan_for_decoding([640] * 3, Tiling(split_keys=64, parallel_spans=8), count)
    assert plan.passes[-1][:, FIRST_PARTIAL].tolist() == [0, 10 * count, -1]
    assert plan.splits[:, FIRST_PARTIAL].tolist() == list(range(0, 20 * count, count))
