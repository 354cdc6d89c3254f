"""Turns a step's segments into the spans that attention kernels run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

from cachelib.layout import BLOCK_SIZE
from cachelib.manager import Segment
from cachelib.prefix import common_prefix_length

SPAN_QUERIES = 64  # longer runs are split: bounded scratch memory, and work for every thread
MIN_SAVED_BLOCKS = 8  # block reads that a shared span must save to be worth a pass


class Span(NamedTuple):
    """Queries [query_start, query_end) of the flat batch against keys [key_start, key_end)."""

    query_start: int
    query_end: int
    table_start: int  # where the keys' block table begins in `block_tables`
    key_start: int  # a multiple of BLOCK_SIZE
    key_end: int


@dataclass
class AttentionPlan:
    """Spans of one pass have no query in common; a query's spans cover its past exactly once."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # block * BLOCK_SIZE + offset, for each token
    block_tables: list[int] = field(default_factory=list)
    passes: list[list[Span]] = field(default_factory=list)
    segment_ends: list[int] = field(default_factory=list)  # in the flat batch, in the caller's order


def plan_attention(segments: Sequence[Segment]) -> AttentionPlan:
    # Sorted by table, sequences that share blocks are neighbours, so their queries form one run.
    order = sorted(range(len(segments)), key=lambda index: segments[index].blocks)
    ordered = [segments[index] for index in order]
    plan = AttentionPlan(segment_ends=[0] * len(segments))
    for index, segment in zip(order, ordered, strict=True):
        positions = range(segment.start, segment.end)
        plan.tokens += segment.tokens
        plan.positions += positions
        plan.slots += (segment.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in positions)
        plan.block_tables += segment.blocks
        plan.segment_ends[index] = len(plan.tokens)
    plan.passes = _spans_by_pass(ordered)
    return plan


def _spans_by_pass(segments: list[Segment]) -> list[list[Span]]:
    """Walks the tree of shared blocks: one pass for each level, and a last for unshared keys."""
    query_starts = [0, *accumulate(len(segment.tokens) for segment in segments)]
    table_starts = [0, *accumulate(len(segment.blocks) for segment in segments)]
    shared: dict[int, list[Span]] = {}
    own: list[Span] = []

    def spans(members: list[int], key_start: int, key_end: int) -> list[Span]:
        end = query_starts[members[-1] + 1]
        return [
            Span(start, min(start + SPAN_QUERIES, end), table_starts[members[0]], key_start, key_end)
            for start in range(query_starts[members[0]], end, SPAN_QUERIES)
        ]

    groups = [(list(range(len(segments))), 0, 0)]  # members, blocks already covered, level
    while groups:
        members, covered, level = groups.pop()
        first, last = segments[members[0]], segments[members[-1]]
        if len(members) == 1:
            # Causality: a query sees no key beyond its own position.
            offset = first.start - query_starts[members[0]]
            for span in spans(members, covered * BLOCK_SIZE, first.end):
                own.append(span._replace(key_end=span.query_end + offset))
            continue
        # Each table ends in a block of its own, so all go on past their common part.
        common = common_prefix_length(first.blocks, last.blocks)
        if (common - covered) * (len(members) - 1) >= MIN_SAVED_BLOCKS:
            shared.setdefault(level, []).extend(spans(members, covered * BLOCK_SIZE, common * BLOCK_SIZE))
            covered, level = common, level + 1
        branches = groupby(members, key=lambda member: segments[member].blocks[common])
        groups += [(list(branch), covered, level) for _, branch in branches]
    return [*shared.values(), own]
