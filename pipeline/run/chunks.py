"""Reads the slices whose parts must be written, and cuts their rows that lack an answer into chunks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import RunError
from pipeline.prompts.media import with_media
from pipeline.resume.assembly import OpenPart
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import Destination
from pipeline.resume.keys import identities, input_row_of, row_starts
from pipeline.resume.scan import Slice, checksum_of
from pipeline.run.prepare import PreparedJob
from pipeline.sources.source import Rows, Values, regroup
from workers.messages import RowError

# At most about a second's work for a prompt worker, and far more than a call to it costs.
CHUNK_ROWS = 512
CHUNK_BYTES = 1 << 20


class WantedRow(NamedTuple):
    position: int
    samples: range
    identity: bytes  # empty for a row that does not sample


@dataclass
class Chunk:
    """Rows whose prompts are built together."""

    opened: list[OpenPart] = field(default_factory=list)  # the parts that begin here
    rows: list[WantedRow] = field(default_factory=list)
    values: list[Values] = field(default_factory=list)  # of each of `rows`
    failures: list[tuple[Destination, RowError]] = field(default_factory=list)
    # Of the input that the chunk covers, with the rows that need no request.
    num_rows: int = 0
    num_bytes: int = 0

    @property
    def is_full(self) -> bool:
        return self.num_rows >= CHUNK_ROWS or self.num_bytes >= CHUNK_BYTES


def read_chunks(prepared: PreparedJob, resume: ResumePlan) -> Iterator[Chunk]:
    chunk = Chunk()
    has_media = prepared.prompts and prepared.prompts.names_files
    for input_slice, rows in _read_slices(prepared, resume):
        chunk.opened.append(OpenPart(input_slice, rows.table, int(resume.needs_request(input_slice).sum())))
        row_bytes, num_unwanted = rows.table.nbytes // max(len(rows), 1), len(rows)
        for row, values in _wanted_rows(prepared, resume, input_slice, rows):
            if isinstance(values, str):
                chunk.failures.append((Destination(row.position, row.samples), RowError("input", values)))
            else:
                chunk.rows.append(row)
                chunk.values.append(_with_media(values, prepared, chunk) if has_media else values)
            chunk.num_rows += 1
            chunk.num_bytes += row_bytes
            num_unwanted -= 1
            if chunk.is_full:
                yield chunk
                chunk = Chunk()
        chunk.num_rows += num_unwanted
        chunk.num_bytes += num_unwanted * row_bytes
        if chunk.is_full:  # small files share a chunk
            yield chunk
            chunk = Chunk()
    yield chunk


def _with_media(values: Values, prepared: PreparedJob, chunk: Chunk) -> Values:
    """A copy, because a slice's values outlive its chunks. The files count towards the chunk's size."""
    assert prepared.prompts
    beside = next(iter(prepared.input.files), None)
    values, num_bytes = with_media(values, prepared.prompts.media_references(values), beside)
    chunk.num_bytes += num_bytes
    return values


def _read_slices(prepared: PreparedJob, resume: ResumePlan) -> Iterator[tuple[Slice, Rows]]:
    for _, group in itertools.groupby(resume.scan.slices, key=lambda input_slice: input_slice.slot):
        slices = list(group)
        while slices and slices[-1] in resume.intact:
            slices.pop()
        if not slices:
            continue
        found = regroup(prepared.input.read(slices[0].source), (input_slice.num_rows for input_slice in slices))
        for input_slice in slices:
            if (rows := next(found, None)) is None:
                raise _changed(input_slice)
            if input_slice not in resume.intact:
                yield input_slice, rows


def _wanted_rows(
    prepared: PreparedJob, resume: ResumePlan, input_slice: Slice, rows: Rows
) -> Iterator[tuple[WantedRow, Values | str]]:
    values, keys = prepared.reader.values(rows), resume.scan.keys[input_slice.positions]
    if checksum_of(rows) != input_slice.checksum:  # which another version of pyarrow also causes
        current_keys = prepared.reader.keys(values)
        fields = ["content", "identity"] if prepared.reader.id_column else ["content"]
        if not all(np.array_equal(current_keys[name], keys[name]) for name in fields):
            raise _changed(input_slice)
    # There is a key for each sample. A row is requested from its first missing sample on.
    missing = np.flatnonzero(resume.needs_request(input_slice))
    input_rows, first_of_row = np.unique(input_row_of(keys)[missing], return_index=True)
    first_missing = missing[first_of_row]
    positions = (input_slice.start + first_missing).tolist()
    first_samples = keys["sample"][first_missing].tolist()
    num_samples = np.diff(row_starts(keys), append=len(keys)).tolist()  # by input row
    is_sampled = keys["is_sampled"][first_missing].tolist()
    # As raw bytes: NumPy would strip the zeros from a digest's end.
    row_identities = identities(keys[first_missing]).view("V16").tolist()
    for index, row in enumerate(input_rows.tolist()):
        samples = range(first_samples[index], num_samples[row])
        identity = row_identities[index] if is_sampled[index] else b""
        yield WantedRow(positions[index], samples, identity), values[row]


def _changed(input_slice: Slice) -> RunError:
    return RunError(f"{input_slice.source.name} changed while the job ran; run the same command again")
