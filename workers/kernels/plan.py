"""Turns a batch into the spans that attention kernels run."""

from dataclasses import dataclass, field

import numpy as np

from cachelib.arrays import Bools, Ints, offsets_of, ranges
from cachelib.batch import NO_PAGE, Batch
from cachelib.layout import BLOCK_SIZE

# The columns of a span: queries [QUERY_START, QUERY_END) of the batch against keys [KEY_START, KEY_END)
# of the block table that begins at TABLE_START. `AttentionPlan` explains FIRST_PARTIAL.
SPAN_COLUMNS = 6
QUERY_START, QUERY_END, TABLE_START, KEY_START, KEY_END, FIRST_PARTIAL = range(SPAN_COLUMNS)
NO_PARTIAL = -1
NO_SPANS: Ints = np.zeros((0, SPAN_COLUMNS), np.int64)
MAX_PARTIALS = 1024  # in a step, which bounds the scratch memory of split-KV attention
MIN_SAVED_KEYS = 8 * BLOCK_SIZE  # reads that a cascade pass must save to be worth making
AFTER_EVERY_KEY = 1 << 30


@dataclass(frozen=True)
class Tiling:
    """How a set of kernels wants attention cut up."""

    span_queries: int = 64  # longer runs are split: bounded scratch memory, and work for every thread
    key_tile: int = BLOCK_SIZE  # a cascade pass ends at a multiple of this, which is itself one of BLOCK_SIZE
    max_cascade_passes: int = 3
    split_keys: int = AFTER_EVERY_KEY  # the length of a segment in split-KV attention; a multiple of `key_tile`
    parallel_spans: int = 1  # it takes this many spans to fill the device


@dataclass(frozen=True)
class AttentionPlan:
    """For one group of layers.

    Every pass but the last reads keys that neighbouring sequences share (cascade attention), and the last has
    every query. Spans of one pass have no query in common. Pass after pass, a query's spans follow each other
    without a gap from key 0, so a span continues an earlier one exactly if its KEY_START is above 0.
    Under a window, kernels skip the keys that no query of a span sees: their pages may be NO_PAGE.

    A span that would hold up its pass is split (split-KV attention). Each whole segment before its last is then
    a span of `splits`, which run first, and leave a partial state for each query. A span's partial states are
    numbered from its FIRST_PARTIAL, by segment and then by query.
    """

    positions: Ints  # of the queries; a window reaches back from here
    last_keys: Ints  # a query sees no key beyond this: its position, or the end of a bidirectional image
    slots: Ints  # page * BLOCK_SIZE + offset, for each key to store
    block_tables: Ints  # end to end
    passes: list[Ints]  # [spans, SPAN_COLUMNS]
    splits: Ints = field(default_factory=lambda: NO_SPANS)


def plan_attention(batch: Batch, group: int, tiling: Tiling, chunk: int | None = None) -> AttentionPlan:
    """Under chunked attention, a query sees only its own `chunk`: a window that reaches back from the chunk's end."""
    tables = batch.block_tables[:, group]
    table_starts = np.arange(len(tables)) * tables.shape[1]
    shared_keys = _shared_keys(tables) // tiling.key_tile * tiling.key_tile
    covered = np.zeros(len(tables), np.int64)  # keys that earlier passes have read, for each sequence
    passes: list[Ints] = []
    while len(passes) < tiling.max_cascade_passes:
        gains = shared_keys - np.maximum(covered[:-1], covered[1:])
        if not (threshold := _best_threshold(gains)):
            break
        firsts, ends = _runs(gains >= threshold)
        key_ends = np.minimum.reduceat(np.where(gains >= threshold, shared_keys, AFTER_EVERY_KEY), firsts)
        spans = [batch.offsets[firsts], batch.offsets[ends], table_starts[firsts], covered[firsts], key_ends]
        passes.append(_cut_queries(spans, tiling))
        covered[ranges(firsts, ends - firsts)] = key_ends.repeat(ends - firsts)

    last = _cut_queries([batch.offsets[:-1], batch.offsets[1:], table_starts, covered, covered], tiling)
    last_keys = batch.positions if batch.last_keys is None else batch.last_keys
    last[:, KEY_END] = last_keys[last[:, QUERY_END] - 1] + 1
    slots = slots_of(tables, batch.owners, batch.positions)
    passes.append(last)
    is_long = tables.shape[1] * BLOCK_SIZE > 2 * tiling.split_keys
    splits = _split_keys(passes, tiling) if is_long else NO_SPANS
    positions = batch.positions // chunk * chunk + chunk - 1 if chunk else batch.positions
    return AttentionPlan(positions, last_keys, slots, tables.ravel(), passes, splits)


def plan_cross_attention(batch: Batch, group: int, tiling: Tiling) -> AttentionPlan:
    """Neighbours with one encoder input share their spans. Slots are in the order of `batch.new_encoder_inputs`."""
    assert batch.encoder_lengths is not None
    tables, lengths = batch.block_tables[:, group], batch.encoder_lengths
    firsts = np.flatnonzero(np.diff(tables[:, 0], prepend=NO_PAGE))
    ends = np.append(firsts[1:], len(tables))
    key_starts = np.zeros_like(firsts)
    spans = [batch.offsets[firsts], batch.offsets[ends], firsts * tables.shape[1], key_starts, lengths[firsts]]
    new = np.array(list(batch.new_encoder_inputs), np.int64)
    slots = slots_of(tables, new.repeat(lengths[new]), ranges(np.zeros_like(new), lengths[new]))
    positions = np.full(len(batch.tokens), AFTER_EVERY_KEY)
    return AttentionPlan(positions, positions, slots, tables.ravel(), [_cut_queries(spans, tiling)])


def plan_bidirectional_attention(lengths: Ints, tiling: Tiling, reach: int | None = None) -> AttentionPlan:
    """For runs without earlier tokens, which take the first pages of a pool, each starting a page.

    A token sees all of its run; or with a `reach`, that far to each side, under a window of 2 * reach + 1.
    """
    offsets, pages = offsets_of(lengths), offsets_of(-(-lengths // BLOCK_SIZE))
    places = ranges(np.zeros_like(lengths), lengths)
    spans = [offsets[:-1], offsets[1:], pages[:-1], np.zeros_like(lengths), lengths]
    positions = np.full(len(places), AFTER_EVERY_KEY) if reach is None else places + reach
    slots = (pages[:-1] * BLOCK_SIZE).repeat(lengths) + places
    return AttentionPlan(positions, positions, slots, np.arange(pages[-1]), [_cut_queries(spans, tiling)])


def slots_of(tables: Ints, owners: Ints, positions: Ints) -> Ints:
    """`tables` is [sequences, blocks]; `owners` says which sequence each position is of."""
    pages: Ints = tables[owners, positions // BLOCK_SIZE]
    return pages * BLOCK_SIZE + positions % BLOCK_SIZE


def _shared_keys(tables: Ints) -> Ints:
    """[sequences - 1]: how many computed keys each sequence has in the same pages as the next."""
    differs = tables[:-1] != tables[1:]
    differs[:, 0] |= tables[1:, 0] == NO_PAGE
    # Each sequence writes to a page that is its alone, so two tables differ before either goes stale.
    blocks: Ints = differs.argmax(1)
    return blocks * BLOCK_SIZE


def _best_threshold(gains: Ints) -> int:
    """The number of keys that saves most reads if all neighbours who share as many are joined; 0 if none pays."""
    candidates = np.sort(gains[gains > 0])
    savings = candidates * np.arange(len(candidates), 0, -1)
    return int(candidates[savings.argmax()]) if savings.max(initial=0) >= MIN_SAVED_KEYS else 0


def _runs(is_joined: Bools) -> tuple[Ints, Ints]:
    """The first sequence and the end of each run, given whether each sequence is joined to the next."""
    edges = np.flatnonzero(np.diff(is_joined, prepend=False, append=False))
    return edges[::2], edges[1::2] + 1


def _cut_queries(columns: list[Ints], tiling: Tiling) -> Ints:
    spans, size = np.full((len(columns[0]), SPAN_COLUMNS), NO_PARTIAL), tiling.span_queries
    spans.T[:FIRST_PARTIAL] = columns
    counts = -((spans[:, QUERY_START] - spans[:, QUERY_END]) // size)
    if counts.max() > 1:
        spans = spans.repeat(counts, axis=0)
        spans[:, QUERY_START] += ranges(np.zeros_like(counts), counts) * size
        spans[:, QUERY_END] = np.minimum(spans[:, QUERY_END], spans[:, QUERY_START] + size)
    return spans


def _split_keys(passes: list[Ints], tiling: Tiling) -> Ints:
    """Returns the spans of the split-KV pass, and sets FIRST_PARTIAL in those that they come from."""
    size, splits, num_partials = tiling.split_keys, [NO_SPANS], 0
    for spans in passes:
        lengths = spans[:, KEY_END] - spans[:, KEY_START]
        # A span is split if it has more than its share of the pass's keys, and at least two whole segments.
        first_segments = -(-spans[:, KEY_START] // size)
        num_segments = (spans[:, KEY_END] - 1) // size - first_segments
        chosen = np.flatnonzero((num_segments > 1) & (lengths * tiling.parallel_spans > lengths.sum()))
        num_queries = spans[chosen, QUERY_END] - spans[chosen, QUERY_START]
        firsts = num_partials + offsets_of(num_segments[chosen] * num_queries)
        num_fitting = np.count_nonzero(firsts[1:] <= MAX_PARTIALS)
        if not num_fitting:
            continue
        chosen, num_partials = chosen[:num_fitting], firsts[num_fitting]
        spans[chosen, FIRST_PARTIAL] = firsts[:num_fitting]
        counts = num_segments[chosen]
        parts, within = spans[chosen].repeat(counts, axis=0), ranges(np.zeros_like(counts), counts)
        parts[:, KEY_START] = ranges(first_segments[chosen], counts) * size
        parts[:, KEY_END] = parts[:, KEY_START] + size
        parts[:, FIRST_PARTIAL] += within * (parts[:, QUERY_END] - parts[:, QUERY_START])
        splits.append(parts)
    return np.concatenate(splits)
