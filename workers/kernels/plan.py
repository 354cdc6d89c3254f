"""Turns a step's segments into the spans that attention kernels run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from typing import NamedTuple

from cachelib.layout import BLOCK_SIZE
from cachelib.prefix import common_prefix_length
from cachelib.sequence import DROPPED, Segment

SPAN_QUERIES = 64  # longer runs are split: bounded scratch memory, and work for every thread
MIN_SAVED_BLOCKS = 8  # block reads that a shared span must save to be worth a pass
AFTER_EVERY_KEY = 1 << 30


class Span(NamedTuple):
    """Queries [query_start, query_end) of the flat batch against keys [key_start, key_end)."""

    query_start: int
    query_end: int
    table_start: int  # where the keys' block table begins in `block_tables`
    key_start: int  # a multiple of BLOCK_SIZE
    key_end: int


@dataclass(frozen=True)
class AttentionPlan:
    """For one group of layers. Spans of one pass have no query in common, and a query's spans
    cover what it can see exactly once."""

    positions: list[int]  # of the queries; a query sees no key beyond its own position
    slots: list[int]  # page * BLOCK_SIZE + offset, for each key to store
    block_tables: list[int]
    passes: list[list[Span]]


class FlatBatch:
    """A step's segments end to end. Sorted by table, those that share pages are neighbours."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        order = sorted(range(len(segments)), key=lambda index: segments[index].tables)
        self.segments = [segments[index] for index in order]
        self.starts = [0, *accumulate(len(segment.tokens) for segment in self.segments)]
        self.tokens = [token for segment in self.segments for token in segment.tokens]
        self.positions = [position for segment in self.segments for position in range(segment.start, segment.end)]
        # In the caller's order.
        self.segment_ends = [end for _, end in sorted(zip(order, self.starts[1:], strict=True))]

    def plan(self, group: int) -> AttentionPlan:
        tables = [segment.tables[group] for segment in self.segments]
        runs = (range(segment.start, segment.end) for segment in self.segments)
        slots = [slot for table, run in zip(tables, runs, strict=True) for slot in slots_of(table, run)]
        return AttentionPlan(self.positions, slots, list(chain.from_iterable(tables)), self._walk(tables))

    def plan_cross_attention(self, group: int) -> AttentionPlan:
        """New sources are stored in the order of `segments`."""
        slots: list[int] = []
        tables: list[int] = []
        spans: list[Span] = []
        for table, run in groupby(range(len(self.segments)), key=lambda index: self.segments[index].tables[group]):
            members = list(run)
            source = self.segments[members[0]].source
            assert source
            if any(self.segments[member].must_encode for member in members):
                slots += slots_of(table, range(source.length))
            spans += self._spans(members, len(tables), 0, source.length)
            tables += table
        return AttentionPlan([AFTER_EVERY_KEY] * len(self.tokens), slots, tables, [spans])

    def _spans(self, members: list[int], table_start: int, key_start: int, key_end: int) -> list[Span]:
        end = self.starts[members[-1] + 1]
        return [
            Span(start, min(start + SPAN_QUERIES, end), table_start, key_start, key_end)
            for start in range(self.starts[members[0]], end, SPAN_QUERIES)
        ]

    def _walk(self, tables: list[tuple[int, ...]]) -> list[list[Span]]:
        """Walks the tree of shared pages: one pass for each level, and a last for unshared keys."""
        table_starts = [0, *accumulate(map(len, tables))]
        shared: dict[int, list[Span]] = {}
        own: list[Span] = []
        # Members, blocks already covered, level. A table that has dropped blocks shares none.
        branches = [
            (list(members), 0, 0)
            for _, members in groupby(range(len(tables)), key=lambda i: ~i if tables[i][0] == DROPPED else tables[i][0])
        ]
        while branches:
            members, covered, level = branches.pop()
            first = members[0]
            if len(members) == 1:
                key_start = max(covered, tables[first].count(DROPPED)) * BLOCK_SIZE
                for span in self._spans(members, table_starts[first], key_start, 0):
                    own.append(span._replace(key_end=self.positions[span.query_end - 1] + 1))
                continue
            # Each table ends in a page of its own, so all go on past their common part.
            rows = [tables[member] for member in members]
            common = common_prefix_length(min(rows), max(rows))
            if (common - covered) * (len(members) - 1) >= MIN_SAVED_BLOCKS:
                spans = self._spans(members, table_starts[first], covered * BLOCK_SIZE, common * BLOCK_SIZE)
                shared.setdefault(level, []).extend(spans)
                covered, level = common, level + 1
            branches += [(list(run), covered, level) for _, run in groupby(members, key=lambda i: tables[i][common])]
        return [*shared.values(), own]


def slots_of(table: Sequence[int], positions: Iterable[int]) -> list[int]:
    return [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]
