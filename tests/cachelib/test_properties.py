"""Random use of every verb, on every kind of state. Each slot stores a hash of the whole prefix that it
stands for, so a page that is shared wrongly, copied late or evicted while held reads back wrong."""

import random
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
import torch

from cachelib.batch import NO_PAGE
from cachelib.layout import BLOCK_SIZE
from tests.support.caches import LAYOUTS, forked, make_cache, opened
from workers.protocol.requests import EncoderInput, ImageInput

ENCODER_INPUTS = [EncoderInput.of_tokens([token] * length) for token, length in [(1, 5), (2, 20), (3, 20)]]


def prefix_hashes(tokens, encoder_input, images):
    """Entry n is for the first n tokens."""
    for image in images:
        tokens[image.start : image.end] = [1000 + image.key[0]] * len(tokens[image.start : image.end])
    start = encoder_input.data[0] if encoder_input else 0
    return list(accumulate(tokens, lambda prefix, token: (prefix * 31 + token + 1) % 1_000_003, initial=start))


def run_attention(cache, batch, place, hashes):
    """Does what a model does: stores the new state, and checks the KV cache that it is given."""
    for shape, pool in zip(cache.layout.layers, cache.storage.layers, strict=True):
        table = batch.block_tables[place, pool.group].tolist()
        if shape.attention_type == "cross":
            values = [hashes[0]] * batch.encoder_lengths[place]
            first_seen, first_new = 0, 0 if place in batch.new_encoder_inputs else len(values)
        else:
            values, first_new = hashes[1:], batch.starts[place]
            first_seen = max(0, first_new - cache.layout.window + 1) if shape.attention_type == "window" else 0
        pages = [table[position // BLOCK_SIZE] for position in range(len(values))]
        assert min(pages[first_seen:]) >= 0
        offsets = [position % BLOCK_SIZE for position in range(len(values))]
        for stored in (pool.keys.rows, pool.values.rows):
            stored[pages[first_new:], :, offsets[first_new:]] = torch.tensor(values[first_new:]).float().view(-1, 1, 1)
            assert stored[pages[first_seen:], -1, offsets[first_seen:], -1].tolist() == values[first_seen:]


def run_recurrence(cache, batch, place, hashes):
    pages, states = cache.storage.pages.view(torch.float32), batch.states
    assert (states.before[place, 0] == NO_PAGE) == (batch.starts[place] == 0)
    if batch.starts[place]:
        assert (pages[states.before[place]] == hashes[batch.starts[place]]).all()
    first, count = states.num_after[:place].sum(), states.num_after[place]
    for state, value in zip(states.after[first : first + count], hashes[-count:], strict=True):
        pages[state] = value


def check_accounts(cache):
    holders = Counter(extent for cached in cache._open.values() for extent in cached.held)
    blocks = {block for cached in cache._open.values() for block in cached.blocks}
    holders.update(block.parent for block in blocks if block.parent)
    pages = [page for extent in holders for page in extent.pages]
    assert len(set(pages)) == len(pages) == cache.num_pages - cache.num_free_pages
    assert all(extent.ref_count == count for extent, count in holders.items())
    assert blocks <= set(holders)


class RandomUser:
    def __init__(self, cache, seed):
        self.cache, self.draw = cache, random.Random(seed)
        self.encoder_inputs, self.images, self.min_kept = {}, {}, {}  # by open sequence
        self.num_reused = self.num_in_place = 0

    def some_tokens(self, longest):  # mostly zeros, so that unrelated sequences often begin alike
        return self.draw.choices([0, 1], [60, 1], k=self.draw.randint(1, longest))

    def some_sequences(self):
        return np.array(
            self.draw.sample(list(self.encoder_inputs), min(self.draw.randint(1, 3), len(self.encoder_inputs)))
        )

    def open(self):
        encoder_input = self.draw.choice(ENCODER_INPUTS) if self.cache.layout.pages_per_block["cross"] else None
        images = self.draw.choice([(), (), (ImageInput(b"a", b"", 14, 19),), (ImageInput(b"b", b"", 14, 19),)])
        hints = {"shared": self.draw.randint(0, 50), "fork_length": self.draw.choice([0, 3, 21, 21, 32])}
        sequence = opened(self.cache, self.some_tokens(80), encoder_input=encoder_input, images=images, **hints)
        self.encoder_inputs[sequence], self.images[sequence] = encoder_input, images
        self.num_reused += self.cache.num_computed[sequence]

    def reserve(self):
        cache, sequences = self.cache, self.some_sequences()
        counts, num_guesses = np.zeros_like(sequences), np.zeros_like(sequences)
        for place, sequence in enumerate(sequences.tolist()):
            cache.tokens.lengths[sequence] = start = cache.ends[sequence]
            tokens = self.some_tokens(self.draw.choice([2, 40]))[: cache.next_snapshots[sequence] - start]
            cache.tokens.extend(sequence, tokens)
            counts[place], num_guesses[place] = len(tokens), min(self.draw.choice([0, 0, 1, 3]), len(tokens))
        is_reserved = cache.reserve_in_place(sequences, counts, num_guesses)
        self.num_in_place += is_reserved.sum()
        for place in np.flatnonzero(~is_reserved):
            arguments = sequences.item(place), counts.item(place), num_guesses.item(place)
            left = cache.num_free_pages - cache.pages_needed(*arguments)
            is_reserved[place] = cache.try_reserve(*arguments)
            assert cache.num_free_pages == left if is_reserved[place] else left < 0
        if is_reserved.any():
            self.run(sequences[is_reserved], num_guesses[is_reserved])

    def run(self, sequences, num_guesses):
        cache, batch = self.cache, self.cache.take_batch(sequences)
        for place, sequence in enumerate(sequences.tolist()):
            hashes = prefix_hashes(
                cache.tokens[sequence].tolist(), self.encoder_inputs[sequence], self.images[sequence]
            )
            run_attention(cache, batch, place, hashes)
            self.min_kept[sequence] = 0
            if cache.layout.state_units:
                run_recurrence(cache, batch, place, hashes)
                self.min_kept[sequence] = cache.num_reserved(sequence) - num_guesses[place]

    def commit(self):
        sequences = [sequence for sequence in self.some_sequences().tolist() if self.cache.num_reserved(sequence)]
        reserved = [self.cache.num_reserved(sequence) for sequence in sequences]
        counts = [
            self.draw.choice([count, self.draw.randint(self.min_kept[sequence], count)])
            for sequence, count in zip(sequences, reserved, strict=True)
        ]
        if sequences:
            self.cache.commit(sequences, counts)

    def fork(self):
        if not self.cache.num_reserved(parent := self.some_sequences().item(0)):
            child = forked(self.cache, parent)
            self.encoder_inputs[child], self.images[child] = self.encoder_inputs[parent], self.images[parent]

    def free(self):
        self.cache.free(sequence := self.some_sequences().item(0), will_continue=sequence % 2 == 0)
        self.cache.tokens.remove(sequence)
        del self.encoder_inputs[sequence]

    def reset(self):
        self.cache.reset()
        self.encoder_inputs.clear()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_page_leaks_or_is_shared_wrongly(layout, seed):
    sharing, num_tokens = seed != 0, (400, 128, 64)[seed % 3]
    cache = make_cache(LAYOUTS[layout].pages_for(num_tokens, 20) + 4, layout, prefix_sharing=sharing)
    user = RandomUser(cache, seed)
    verbs = {user.open: 10, user.reserve: 30, user.commit: 35, user.fork: 6, user.free: 18, user.reset: 0.3}
    for verb in user.draw.choices(list(verbs), verbs.values(), k=700):
        (verb if user.encoder_inputs else user.open)()
        check_accounts(cache)

    assert bool(user.num_reused) == sharing
    assert user.num_in_place
    while user.encoder_inputs:
        user.free()
    assert cache.num_free_pages == cache.num_pages
