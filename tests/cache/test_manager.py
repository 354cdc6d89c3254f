import pytest

from cachelib.manager import CacheFullError
from tests.support.caches import make_cache
from workers.messages import EncoderInput


def computed(cache, tokens, **options):
    sequence = cache.open(tokens, **options)
    rest = tokens[sequence.length :]
    while rest:
        count = cache.longest_run(sequence, len(rest))
        cache.reserve(sequence, rest[:count])
        cache.commit(sequence, count)
        rest = rest[count:]
    return sequence


def test_positions_follow_committed_and_reserved_tokens():
    cache = make_cache(4)
    sequence = computed(cache, [1, 2, 3])
    assert cache.reserve(sequence, [4] * 20).start == 3  # more new tokens than the cache holds
    assert cache.reserve(sequence, [5]).start == 23
    cache.commit(sequence, 2)
    assert (sequence.length, cache.num_free_pages) == (5, 3)
    assert cache.reserve(sequence, [6]).start == 5


@pytest.mark.parametrize(("shared", "reused"), [(0, 0), (7, 7), (16, 16), (25, 25), (32, 32), (40, 32)])
def test_reuse_reaches_into_any_full_block(shared, reused):
    cache = make_cache(8)
    cache.free(computed(cache, list(range(40))))
    assert cache.open([*range(shared), 99, 99]).length == reused


def test_a_block_is_reused_only_after_the_same_past():
    cache = make_cache(8)
    computed(cache, [1] * 16 + [2] * 16)
    assert cache.open([2] * 16).length == 0


def test_reserved_and_rolled_back_tokens_are_never_reused():
    cache, tokens = make_cache(8), list(range(32))
    sequence = cache.open()
    cache.reserve(sequence, tokens)
    assert cache.is_arriving(tokens)
    assert cache.open(tokens).length == 0
    cache.commit(sequence, 20)
    assert not cache.is_arriving(tokens)
    assert cache.open(tokens).length == 16


def test_nothing_is_reused_without_prefix_sharing():
    cache = make_cache(8, prefix_sharing=False)
    computed(cache, [1] * 40)
    assert cache.open([1] * 40).length == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    cache = make_cache(4)
    old, new = [1] * 32, [2] * 32
    for tokens in (new, old, new):
        cache.free(computed(cache, tokens))
    computed(cache, [3] * 16)
    assert (cache.open(old).length, cache.open(new).length) == (16, 32)


def test_a_fork_costs_a_block_only_when_written():
    cache = make_cache(4)
    parent = computed(cache, [1] * 20)
    child = cache.fork(parent)
    assert cache.num_free_pages == 2
    cache.reserve(child, [2])
    cache.reserve(parent, [3])
    assert cache.num_free_pages == 1
    assert child.blocks[0] == parent.blocks[0]
    assert child.blocks[1] != parent.blocks[1]


def test_a_full_cache_can_still_extend_a_partly_reused_block():
    cache = make_cache(2)
    cache.free(computed(cache, [1] * 32))
    assert computed(cache, [1] * 20 + [2] * 12).length == 32


def test_a_refused_reservation_changes_nothing():
    cache = make_cache(2)
    sequence = computed(cache, [1] * 10)
    with pytest.raises(CacheFullError):
        cache.reserve(sequence, [2] * 23)
    assert (sequence.tokens, cache.num_free_pages) == ([1] * 10, 1)


def test_reset_forgets_sequences_and_prefixes():
    cache = make_cache(4)
    sequence = computed(cache, [1] * 32)
    cache.reset()
    assert (cache.num_free_pages, cache.open([1] * 32).length) == (4, 0)
    with pytest.raises(ValueError, match="reset"):
        cache.reserve(sequence, [1])


def test_misuse_is_refused():
    cache = make_cache(4)
    sequence = cache.open()
    cache.reserve(sequence, [1, 2])
    with pytest.raises(ValueError, match="3 of 2"):
        cache.commit(sequence, 3)
    with pytest.raises(ValueError, match="before forking"):
        cache.fork(sequence)
    cache.free(sequence)
    with pytest.raises(ValueError, match="freed"):
        cache.free(sequence)


def test_window_layers_free_the_blocks_that_leave_the_window():
    cache = make_cache(3, "window")
    sequence = cache.open()
    for token in range(500):
        cache.reserve(sequence, [token])
        cache.commit(sequence, 1)
    assert (sequence.length, cache.num_free_pages) == (500, 1)


def test_a_recurrent_prefix_is_reused_only_at_a_snapshot():
    cache, stem = make_cache(8, "recurrent"), list(range(40))
    cache.free(computed(cache, [*stem, 1]))
    second = cache.open([*stem, 2])
    assert (second.length, second.snapshot_at) == (0, [32])
    cache.free(computed(cache, [*stem, 2]))
    assert (cache.open([*stem, 3]).length, cache.open([*stem[:31], 3]).length) == (32, 0)

    cache.reset()
    assert cache.open([*stem, 3]).states == {}
    cache.free(computed(cache, [*stem, 1], shared=40))
    assert cache.open([*stem, 2]).length == 32


def test_recurrent_state_is_counted_and_rolls_back_over_guesses_only():
    cache = make_cache(4, "recurrent")
    sequence = computed(cache, [1, 2])
    assert [cache.pages_needed(sequence, 5, guesses) for guesses in (0, 3, 4)] == [0, 3, 4]
    kept = cache.reserve(sequence, [3, 4, 5, 6, 7], guesses=3).states_after[1]
    with pytest.raises(ValueError, match="guesses"):
        cache.commit(sequence, 1)
    cache.commit(sequence, 3)
    assert cache.num_free_pages == 3
    assert cache.reserve(sequence, [8]).state_before == kept


def test_a_source_is_encoded_once_and_a_prefix_is_shared_only_under_it():
    cache, tokens = make_cache(20, "encoder-decoder"), [1] * 20
    source, equal, other = (EncoderInput.of_tokens([token] * 40) for token in (5, 5, 6))
    parent = computed(cache, tokens, source=source)
    assert cache.num_free_pages == 20 - 3 - 2
    assert not cache.reserve(cache.fork(parent), [2]).must_encode
    assert not cache.reserve(cache.open([9], equal), [9]).must_encode
    assert (cache.open(tokens, equal).length, cache.open(tokens, other).length) == (16, 0)
