"""`input.sample`: every row draws a number from its identity and the seed, and the lowest are taken.

So a larger sample holds a smaller one, the input's order does not matter, and a new row displaces at most one.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.resume.keys import Digests, copy_numbers
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Source


def draw_sample(data: Input, reader: RowReader, size: int, seed: int) -> Input:
    """The chosen rows, in input order."""
    by_source = [_identities_in(data, source, reader) for source in data.sources]
    ends = np.cumsum([len(identities) for identities in by_source])
    is_chosen = _choose(np.concatenate(by_source), size, seed)
    sources = [
        _with_rows(source, np.flatnonzero(chosen))
        for source, chosen in zip(data.sources, np.split(is_chosen, ends[:-1]), strict=True)
        if chosen.any()
    ]
    return replace(data, sources=sources, limit=size)


def _identities_in(data: Input, source: Source, reader: RowReader) -> Digests:
    """Equal for the copies of a row."""
    digests = bytearray()
    for rows in data.read(source):
        for batch in rows.batches():
            digests += reader.identities(batch).tobytes()
    return np.frombuffer(digests, "S16")


def _choose(identities: Digests, size: int, seed: int) -> npt.NDArray[np.bool_]:
    order = np.argsort(identities, kind="stable")
    identities = identities[order]
    copy_number = copy_numbers(identities)
    first_copy = np.arange(len(order)) - copy_number
    drawers = np.empty(len(order), [("identity", "S16"), ("copy", "<u8")])
    drawers["identity"], drawers["copy"] = identities, copy_number
    draws = np.fromiter((xxhash.xxh3_64_intdigest(drawer, seed) for drawer in drawers.view("V24")), "u8", len(order))
    lowest = np.argsort(draws, kind="stable")[:size]
    # The first copies of a row stand in for those that were drawn, so that they have the numbers of a full run.
    num_copies_drawn = np.bincount(first_copy[lowest], minlength=len(order))
    is_chosen = np.empty(len(order), bool)
    is_chosen[order] = copy_number < num_copies_drawn[first_copy]
    return is_chosen


def _with_rows(source: Source, chosen: npt.NDArray[np.intp]) -> Source:
    def read() -> Iterator[Rows]:
        start = 0
        for rows in source.read():
            first, last = np.searchsorted(chosen, [start, start + len(rows)])
            if first < last:
                yield rows.take(chosen[first:last] - start)
            if last == len(chosen):
                return
            start += len(rows)

    return Source(source.name, source.schema, len(chosen), read)
