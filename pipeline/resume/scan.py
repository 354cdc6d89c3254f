"""Finds the key of every input row, before any is computed. Unchanged files are not read for it."""

import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pipeline.errors import JobError
from pipeline.output.manifest import FileEntry
from pipeline.resume.keys import (
    KEYS_VERSION,
    UNREADABLE,
    Digests,
    RowKeys,
    identities,
    joined,
    number_copies,
    row_starts,
    starts_a_row,
    starts_a_run,
)
from pipeline.resume.row_reader import RowReader
from pipeline.resume.stored import Stored
from pipeline.resume.version_1 import contents_if_widened, keep_widened_keys
from pipeline.resume.version_2 import KeyUpgrade
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Source, regroup, schema_to_text

log = logging.getLogger("shardgen")

PART_ROWS = 16_384  # of output, so fewer input rows when each has several samples
PART_BYTES = 64 << 20
NOTICE_SECONDS = 10


@dataclass(frozen=True, eq=False)
class Slice:
    """The rows of one input file that make one part."""

    source: Source
    slot: int
    index: int
    checksum: str
    num_rows: int
    start: int  # among all output rows
    end: int

    @property
    def positions(self) -> slice:
        return slice(self.start, self.end)


@dataclass(frozen=True)
class InputScan:
    keys: RowKeys
    slices: list[Slice]
    files: list[FileEntry]
    upgrade: KeyUpgrade
    named_files: bytes | None = None  # see `NamedFiles.updated_records`

    @property
    def num_rows(self) -> int:
        return sum(input_slice.num_rows for input_slice in self.slices)


def scan_input(data: Input, reader: RowReader, stored: Stored, layout: str) -> InputScan:
    manifest, parts = stored.manifest, stored.parts_by_place(layout)
    known = {file.url: file for file in manifest.files}
    used = [*(file.slot for file in manifest.files), *(part.slot for part in [*manifest.parts, *manifest.pending])]
    new_slots = itertools.count(max(used, default=-1) + 1)
    slices: list[Slice] = []
    keys: list[RowKeys] = []
    files: list[FileEntry] = []
    noticed = time.monotonic()
    stored_contents, upgrade = contents_if_widened(stored), KeyUpgrade(stored, reader)
    for source in data.sources:
        entry = known.pop(source.name, None)
        slot = entry.slot if entry else next(new_slots)
        first, start = len(slices), slices[-1].end if slices else 0
        groups = _read_keys(data, source, reader, stored_contents, upgrade, start)
        if entry and source.stamp and entry.stamp == source.stamp and not (reader.files or upgrade.needs_whole_input):
            places = [(slot, index, checksum) for index, checksum in enumerate(entry.checksums)]
            if all(place in parts and parts[place].keys_version == KEYS_VERSION for place in places):
                groups = ((place[2], parts[place].keys) for place in places)
        for index, (checksum, slice_keys) in enumerate(groups):
            start = slices[-1].end if slices else 0
            num_rows = len(row_starts(slice_keys))
            slices.append(Slice(source, slot, index, checksum, num_rows, start, start + len(slice_keys)))
            keys.append(slice_keys)
            if time.monotonic() - noticed > NOTICE_SECONDS:
                rows_read = sum(input_slice.num_rows for input_slice in slices)
                log.info("reading the input: %s rows so far", f"{rows_read:,}")
                noticed = time.monotonic()
        files.append(
            FileEntry(
                url=source.name,
                slot=slot,
                stamp=source.stamp,
                rows=sum(input_slice.num_rows for input_slice in slices[first:]),
                columns=schema_to_text(source.schema),
                checksums=[input_slice.checksum for input_slice in slices[first:]],
                may_have_widened_keys=stored_contents is not None,
            )
        )
    if data.limit is not None:  # a file beyond the limit or the sample keeps its entry, and so its slot and its parts
        files += known.values()
    scan = InputScan(joined(keys), slices, files, upgrade, reader.files.updated_records() if reader.files else None)
    keys.clear()
    if reader.id_column:
        _refuse_repeated_ids(scan, data, reader.id_columns)
    else:
        number_copies(scan.keys)
    return scan


def _read_keys(
    data: Input, source: Source, reader: RowReader, stored_contents: Digests | None, upgrade: KeyUpgrade, start: int
) -> Iterator[tuple[str, RowKeys]]:
    samples = sum(ask.num_samples for ask in reader.asks)
    for rows in regroup(data.read(source), itertools.repeat(max(PART_ROWS // samples, 1)), PART_BYTES // samples):
        if stored_contents is None and not upgrade.is_needed and (keys := reader.keys_by_columns(rows)) is not None:
            yield checksum_of(rows), keys
            continue
        read = reader.read(rows, data.files_of(source))
        if stored_contents is not None:
            keep_widened_keys(read, reader, stored_contents)
        upgrade.note(read, start)
        start += len(read.keys)
        yield checksum_of(rows), read.keys


def checksum_of(rows: Rows) -> str:
    """Taken of parquet, because equal Arrow arrays may differ in the bytes under their nulls."""
    digest = xxhash.xxh3_128()
    sink = pa.PythonFile(SimpleNamespace(write=digest.update, closed=False), mode="w")  # keeps no copy of the rows
    pq.write_table(rows.table, sink, compression="none", use_dictionary=False, write_statistics=False)
    return digest.hexdigest()


def _refuse_repeated_ids(scan: InputScan, data: Input, columns: list[str]) -> None:
    is_row = starts_a_row(scan.keys)
    has_id = np.flatnonzero(is_row & (scan.keys["state"] != UNREADABLE))
    ids = identities(scan.keys)[has_id]
    order = np.argsort(ids, kind="stable")
    if not len(repeats := has_id[order[~starts_a_run(ids[order])]]):
        return
    position = int(repeats.min())
    source = next(input_slice.source for input_slice in scan.slices if position < input_slice.end)
    source_start = next(input_slice.start for input_slice in scan.slices if input_slice.source is source)
    row = int(is_row[source_start : position + 1].sum())
    *_, last = itertools.islice(regroup(data.read(source), itertools.repeat(PART_ROWS)), (row - 1) // PART_ROWS + 1)
    shown = ", ".join(repr(last.table[column][(row - 1) % PART_ROWS].as_py()) for column in columns)
    raise JobError(
        f"input.id_column: the id {shown} appears twice in {', '.join(map(repr, columns))}, "
        f"the second time in row {row:,} of {source.name} (repeats in all: {len(repeats):,}); ids must be unique"
    )
