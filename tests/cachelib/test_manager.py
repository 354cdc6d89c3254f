import numpy as np
import pytest

from cachelib.manager import CacheFullError
from tests.support.caches import forked, make_cache, opened
from tests.support.counting import count_python_calls
from workers.protocol.requests import EncoderInput


def reserve(cache, sequence, tokens, num_guesses=0):
    cache.tokens.lengths[sequence] = cache.ends[sequence]
    cache.tokens.extend(sequence, tokens)
    return cache.reserve([sequence], [len(tokens)], [num_guesses])


def computed(cache, tokens, **options):
    sequence = opened(cache, tokens, **options)
    while count := min(len(tokens), cache.next_snapshots[sequence]) - cache.num_computed[sequence]:
        cache.reserve([sequence], [count])
        cache.commit([sequence], [count])
    return sequence


def num_reused(cache, tokens, **options):
    sequence = opened(cache, tokens, **options)
    return cache.num_computed[sequence]


def test_positions_follow_committed_and_reserved_tokens():
    cache = make_cache(4)
    sequence = computed(cache, [1, 2, 3])
    batch = reserve(cache, sequence, [4] * 20)  # more new tokens than the cache holds
    assert (batch.positions.tolist(), batch.tokens.tolist()) == (list(range(3, 23)), [4] * 20)
    assert reserve(cache, sequence, [5]).starts == [23]
    cache.commit([sequence], [2])
    assert (cache.num_computed[sequence], cache.num_free_pages) == (5, 3)
    assert reserve(cache, sequence, [6]).starts == [5]


@pytest.mark.parametrize(("shared", "reused"), [(0, 0), (7, 7), (16, 16), (25, 25), (32, 32), (40, 32)])
def test_reuse_reaches_into_any_full_block(shared, reused):
    cache = make_cache(8)
    cache.free(computed(cache, list(range(40))))
    assert num_reused(cache, [*range(shared), 99, 99]) == reused


def test_a_token_with_some_equal_bytes_is_not_reused():
    cache = make_cache(8)
    computed(cache, [7] * 16)
    assert num_reused(cache, [7, 7, 7 + 256, 7]) == 2


def test_a_block_is_reused_only_after_the_same_prefix():
    cache = make_cache(8)
    computed(cache, [1] * 16 + [2] * 16)
    assert num_reused(cache, [2] * 16) == 0


def test_reserved_and_rolled_back_tokens_are_never_reused():
    cache, tokens = make_cache(8), list(range(32))
    sequence, later = opened(cache, tokens), cache.tokens.add(tokens)
    cache.reserve([sequence], [32])
    assert cache.is_arriving(later, 32)
    assert num_reused(cache, tokens) == 0
    cache.commit([sequence], [20])
    assert cache.is_arriving(later, 32)
    cache.free(sequence)
    assert not cache.is_arriving(later, 32)
    assert num_reused(cache, tokens) == 16


def test_nothing_is_reused_without_prefix_sharing():
    cache = make_cache(8, prefix_sharing=False)
    computed(cache, [1] * 40)
    assert num_reused(cache, [1] * 40) == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    cache = make_cache(4)
    old, new = [1] * 32, [2] * 32
    for tokens in (new, old, new):
        cache.free(computed(cache, tokens))
    computed(cache, [3] * 16)
    assert (num_reused(cache, old), num_reused(cache, new)) == (16, 32)


def test_a_prefix_that_was_evicted_since_the_last_search_is_not_found():
    cache, tokens = make_cache(4), [1] * 48
    growing = computed(cache, [2])
    cache.free(computed(cache, tokens))
    cache.free(opened(cache, tokens))
    reserve(cache, growing, [2] * 32)
    assert num_reused(cache, tokens) == 16


@pytest.mark.parametrize("layout", ["attention", "mixed", "hybrid"])
def test_the_work_of_sharing_a_prefix_does_not_grow_with_its_length(layout):
    def calls(length):
        cache, stem = make_cache(3000, layout), list(range(length))
        computed(cache, [*stem, 1], shared=length)
        computed(cache, [*stem, 2])
        return count_python_calls(lambda: cache.free(computed(cache, [*stem, 3])))

    assert calls(6400) <= calls(320) + 10  # an array may have to grow


def test_a_fork_costs_a_block_only_when_written():
    cache = make_cache(4)
    parent = computed(cache, [1] * 20)
    child = forked(cache, parent)
    assert cache.num_free_pages == 2
    (child_pages,), (parent_pages,) = (reserve(cache, sequence, [2]).block_tables[0] for sequence in (child, parent))
    assert cache.num_free_pages == 1
    assert (child_pages == parent_pages).tolist() == [True, False]


def test_a_full_cache_can_still_extend_a_partly_reused_block():
    cache = make_cache(2)
    cache.free(computed(cache, [1] * 32))
    sequence = computed(cache, [1] * 20 + [2] * 12)
    assert cache.num_computed[sequence] == 32


def test_a_refused_reservation_changes_nothing():
    cache = make_cache(2)
    sequence = computed(cache, [1] * 10)
    with pytest.raises(CacheFullError):
        reserve(cache, sequence, [2] * 23)
    assert (cache.ends[sequence], cache.num_free_pages) == (10, 1)


def test_reset_forgets_sequences_and_prefixes():
    cache = make_cache(4)
    sequence = computed(cache, [1] * 32)
    cache.reset()
    assert (cache.num_free_pages, num_reused(cache, [1] * 32)) == (4, 0)
    with pytest.raises(ValueError, match="reset"):
        cache.reserve([sequence], [1])


def test_misuse_is_refused():
    cache = make_cache(4)
    sequence = opened(cache, [1, 2])
    cache.reserve([sequence], [2])
    with pytest.raises(ValueError, match="cannot commit"):
        cache.commit([sequence], [3])
    with pytest.raises(ValueError, match="before forking"):
        forked(cache, sequence)
    with pytest.raises(ValueError, match="open already"):
        cache.open(sequence)
    cache.free(sequence)
    with pytest.raises(ValueError, match="freed"):
        cache.free(sequence)


def test_window_layers_free_the_blocks_that_leave_the_window():
    cache = make_cache(3, "window")
    sequences, one = np.array([opened(cache, list(range(500)))]), np.array([1])
    for _ in range(500):
        assert cache.reserve_in_place(sequences, one, 0 * one) or cache.try_reserve(sequences.item(), 1)
        cache.commit(sequences, one)
    assert cache.num_computed[sequences] == [500]


def test_a_recurrent_prefix_is_reused_only_at_a_snapshot():
    cache, stem = make_cache(8, "recurrent"), list(range(40))
    cache.free(computed(cache, [*stem, 1]))
    second = opened(cache, [*stem, 2])
    assert (cache.num_computed[second], cache.next_snapshots[second]) == (0, 32)
    cache.free(computed(cache, [*stem, 2]))
    assert (num_reused(cache, [*stem, 3]), num_reused(cache, [*stem[:31], 3])) == (32, 0)

    cache.reset()
    assert num_reused(cache, [*stem, 3]) == 0
    cache.free(computed(cache, [*stem, 1], shared=40))
    assert num_reused(cache, [*stem, 2]) == 32


def test_recurrent_state_is_counted_and_rolls_back_over_guesses_only():
    cache = make_cache(4, "recurrent")
    sequence = computed(cache, [1, 2])
    assert [cache.pages_needed(sequence, 5, num_guesses) for num_guesses in (0, 3, 4)] == [0, 3, 4]
    kept = reserve(cache, sequence, [3, 4, 5, 6, 7], num_guesses=3).states.after[1]
    with pytest.raises(ValueError, match="guesses"):
        cache.commit([sequence], [1])
    cache.commit([sequence], [3])
    assert cache.num_free_pages == 3
    assert reserve(cache, sequence, [8]).states.before.tolist() == [kept.tolist()]


def test_an_encoder_input_is_encoded_once_and_a_prefix_is_reused_only_with_it():
    cache, tokens = make_cache(20, "encoder-decoder"), [1] * 20
    encoder_input, equal, other = (EncoderInput.of_tokens([token] * 40) for token in (5, 5, 6))
    parent = computed(cache, tokens, encoder_input=encoder_input)
    assert cache.num_free_pages == 20 - 3 - 2
    assert reserve(cache, forked(cache, parent), [2]).new_encoder_inputs == {}
    assert reserve(cache, opened(cache, [9], encoder_input=equal), [9]).new_encoder_inputs == {}
    assert reserve(cache, opened(cache, [9], encoder_input=other), [9]).new_encoder_inputs == {0: other}
    assert (num_reused(cache, tokens, encoder_input=equal), num_reused(cache, tokens, encoder_input=other)) == (16, 0)
