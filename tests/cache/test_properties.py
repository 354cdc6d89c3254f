"""Random use of every verb, on every kind of state. Each slot stores a hash of the whole past that it
stands for, so a page that is shared wrongly, copied late or evicted while held reads back wrong."""

import random
from collections import Counter
from itertools import accumulate

import pytest

from cachelib.layout import BLOCK_SIZE
from cachelib.manager import CacheFullError
from tests.support.caches import LAYOUTS, make_cache
from workers.messages import EncoderInput

SOURCES = [EncoderInput.of_tokens([token] * length) for token, length in [(1, 5), (2, 20), (3, 20)]]


def prefix_hashes(tokens, source):
    """Entry n is for the first n tokens."""
    start = source.data[0] if source else 0
    return list(accumulate(tokens, lambda past, token: (past * 31 + token + 1) % 1_000_003, initial=start))


def run(cache, segment, tokens):
    """Does what a model does: checks the past that it is given, and stores the new state."""
    storage, hashes = cache.storage, prefix_hashes(tokens, segment.source)
    for shape, pool in zip(cache.layout.layers, storage.layers, strict=True):
        table = segment.tables[pool.group]
        if shape.attention_type == "source":
            values = [hashes[0]] * segment.source.length
            first_seen, first_new = 0, 0 if segment.must_encode else len(values)
        else:
            values, first_new = hashes[1:], segment.start
            first_seen = max(0, first_new - cache.layout.window + 1) if shape.attention_type == "window" else 0
        for stored in (pool.keys.rows, pool.values.rows):
            for position in range(first_new, len(values)):
                stored[table[position // BLOCK_SIZE], :, position % BLOCK_SIZE] = values[position]
            assert min(table[first_seen // BLOCK_SIZE :]) >= 0
            assert stored[list(table), -1, :, -1].flatten()[first_seen : len(values)].tolist() == values[first_seen:]
    if cache.layout.state_units:
        assert (segment.state_before is None) == (segment.start == 0)
        if segment.state_before:
            assert (storage.state_units[storage.locate_states([segment.state_before])] == hashes[segment.start]).all()
        for pages, value in zip(segment.states_after, hashes[-len(segment.states_after) :], strict=True):
            storage.state_units[storage.locate_states([pages])] = value


def check_accounts(cache, expected):
    holders = Counter(extent for sequence in expected for extent in sequence.extents)
    pages = [page for extent in holders for page in extent.pages]
    assert len(set(pages)) == len(pages) == cache.num_pages - cache.num_free_pages
    assert all(extent.holders == count for extent, count in holders.items())
    assert all(sequence.tokens == tokens for sequence, tokens in expected.items())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_page_leaks_or_is_shared_wrongly(layout, seed):
    draw, sharing = random.Random(seed), seed != 0
    cache = make_cache(LAYOUTS[layout].pages_for(draw.choice([64, 128, 400]), 20) + 4, layout, prefix_sharing=sharing)
    expected, may_keep, reused = {}, {}, 0

    def some_tokens(most):  # mostly zeros, so that unrelated sequences often begin alike
        return draw.choices([0, 1], [60, 1], k=draw.randint(1, most))

    for _ in range(700):
        verb = draw.choices(["open", "reserve", "commit", "fork", "free", "reset"], [10, 30, 35, 6, 18, 0.3])[0]
        sequence = draw.choice(list(expected)) if expected else None
        if verb == "reset":
            cache.reset()
            expected.clear()
        elif verb == "open" or sequence is None:
            tokens = some_tokens(80)
            sequence = cache.open(
                tokens, draw.choice(SOURCES) if layout == "encoder-decoder" else None, draw.randint(0, 50)
            )
            expected[sequence] = tokens[: sequence.length]
            reused += sequence.length
        elif verb == "reserve":
            tokens = some_tokens(40)
            tokens = tokens[: cache.longest_run(sequence, len(tokens))]
            guesses = min(draw.choice([0, 0, 1, 3]), len(tokens))
            left = cache.num_free_pages - cache.pages_needed(sequence, len(tokens), guesses)
            try:
                segment = cache.reserve(sequence, tokens, guesses)
            except CacheFullError:
                assert left < 0
            else:
                assert cache.num_free_pages == left
                expected[sequence] += tokens
                may_keep[sequence] = sequence.num_reserved - (
                    guesses if cache.layout.state_units else sequence.num_reserved
                )
                run(cache, segment, expected[sequence])
        elif verb == "commit" and sequence.num_reserved:
            count = draw.choice([sequence.num_reserved, draw.randint(may_keep[sequence], sequence.num_reserved)])
            del expected[sequence][sequence.length + count :]
            cache.commit(sequence, count)
        elif verb == "fork" and not sequence.num_reserved:
            expected[cache.fork(sequence)] = list(expected[sequence])
        elif verb == "free":
            cache.free(sequence)
            del expected[sequence]
        check_accounts(cache, expected)

    assert bool(reused) == sharing
    for sequence in expected:
        cache.free(sequence)
    assert cache.num_free_pages == cache.num_pages
