"""Reads the slices whose parts must be written, and cuts their rows that lack an answer into chunks."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import RunError
from pipeline.prompts.media.fetching import MediaFetcher
from pipeline.prompts.recipe import AskedRow
from pipeline.resume import journal
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import Destination, OpenPart, backlog_bytes
from pipeline.resume.keys import identities
from pipeline.resume.scan import Slice, checksum_of
from pipeline.run.follow_ups import Answered, Conversations, FollowUp, WantedRow
from pipeline.run.prepare import PreparedJob
from pipeline.sources.source import Rows, Values, regroup
from workers.protocol.requests import RowError

# At most about a second's work for a prompt worker, and far more than a call to it costs.
CHUNK_ROWS = 512
CHUNK_BYTES = 1 << 20


@dataclass
class Chunk:
    """Rows whose prompts are built together. A row stands here once for each question that it is asked."""

    opened: list[OpenPart] = field(default_factory=list)  # the parts that begin here
    rows: list[WantedRow] = field(default_factory=list)
    values: list[AskedRow] = field(default_factory=list)  # of each of `rows`
    failures: list[tuple[Destination, RowError]] = field(default_factory=list)
    skipped: list[Destination] = field(default_factory=list)  # questions that are not asked
    waiting: list[FollowUp] = field(default_factory=list)  # for answers that this run computes
    # Of the input that the chunk covers, with the rows that need no request.
    num_rows: int = 0
    num_bytes: int = 0
    is_before_pause: bool = False  # the next row waits for a slow file, so these should not wait for more

    @property
    def is_full(self) -> bool:
        return self.num_rows >= CHUNK_ROWS or self.num_bytes >= CHUNK_BYTES

    def add(self, row: WantedRow, values: Values | RowError | None) -> None:
        """None for a question that is not asked."""
        if isinstance(values, dict):
            self.rows.append(row)
            self.values.append((row.ask_index, values))
            return
        destination = Destination(row.position, row.samples, stored_with=row.stored_with)
        if values is None:
            self.skipped.append(destination)
        else:
            self.failures.append((destination, values))


class _InputRow(NamedTuple):
    wanted: list[WantedRow]
    stored: dict[int, Answered]  # see `Conversations.read_stored`
    num_bytes: int
    backlog: int  # of all parts up to its own


def read_chunks(prepared: PreparedJob, resume: ResumePlan) -> Iterator[Chunk]:
    with closing(MediaFetcher[_InputRow]()) as fetcher:
        yield from _Chunker(prepared, resume, fetcher).chunks()


class _Chunker:
    def __init__(self, prepared: PreparedJob, resume: ResumePlan, fetcher: MediaFetcher[_InputRow]) -> None:
        self._prepared, self._resume, self._fetcher = prepared, resume, fetcher
        self._chunk, self._conversations = Chunk(), Conversations(prepared, resume)

    def chunks(self) -> Iterator[Chunk]:
        prepared, resume, fetcher, backlog = self._prepared, self._resume, self._fetcher, 0
        media = prepared.prompts if prepared.prompts and prepared.prompts.names_files else None
        for input_slice, rows in _read_slices(prepared, resume):
            part = OpenPart(input_slice, rows.table, int(resume.needs_request(input_slice).sum()))
            backlog += backlog_bytes(part)
            # Later parts wait for a slow file. Once they fill the journal's backlog, its row would never be taken.
            while (oldest := fetcher.oldest) and backlog - oldest.backlog > journal.BACKLOG_BYTES // 2:
                yield from self._add_fetched()
            self._chunk.opened.append(part)
            beside, stored = prepared.input.files_of(input_slice.source), self._conversations.read_stored(input_slice)
            row_bytes, num_unwanted = rows.table.nbytes // max(len(rows), 1), len(rows)
            for wanted, values in _wanted_rows(prepared, resume, input_slice, rows):
                num_unwanted -= 1
                if media and not isinstance(values, str):
                    row = _InputRow(wanted, stored, row_bytes, backlog)
                    fetcher.add(row, values, media.media_references(values), beside, prepared.media_roots)
                    if fetcher.is_full:
                        yield from self._add_fetched()
                elif self._add(wanted, values, stored, row_bytes).is_full:
                    yield self._cut()
            self._chunk.num_rows += num_unwanted
            self._chunk.num_bytes += num_unwanted * row_bytes
            if self._chunk.is_full:  # small files share a chunk
                yield self._cut()
        while fetcher.oldest:
            yield from self._add_fetched()
        yield self._cut()

    def _add_fetched(self) -> Iterator[Chunk]:
        for fetched in self._fetcher.take():
            if fetched is None:
                self._chunk.is_before_pause = True
                yield self._cut()
                continue
            row, (values, num_bytes) = fetched
            if self._add(row.wanted, values, row.stored, row.num_bytes + num_bytes).is_full:
                yield self._cut()

    def _add(self, wanted: list[WantedRow], values: Values | str, stored: dict[int, Answered], num_bytes: int) -> Chunk:
        chunk = self._chunk
        for row in wanted:
            if isinstance(values, str):
                chunk.add(row, RowError("input", values))
            elif not row.ask.earlier and not row.ask.condition:
                chunk.add(row, values)
            elif (follow_up := self._conversations.follow_up(row, values, stored)).awaited:
                chunk.waiting.append(follow_up)
            else:
                chunk.add(*follow_up.resolved())
        chunk.num_rows += len(wanted)
        chunk.num_bytes += num_bytes
        return chunk

    def _cut(self) -> Chunk:
        chunk, self._chunk = self._chunk, Chunk()
        return chunk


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
) -> Iterator[tuple[list[WantedRow], Values | str]]:
    values, keys = prepared.reader.values(rows), resume.scan.keys[input_slice.positions]
    if checksum_of(rows) != input_slice.checksum:  # which another version of pyarrow also causes
        current_keys = prepared.reader.read(rows, prepared.input.files_of(input_slice.source)).keys
        fields = ["content", "identity"] if prepared.reader.id_column else ["content"]
        fields += ["ask_content"] if prepared.questions else []
        if not all(np.array_equal(current_keys[name], keys[name]) for name in fields):
            raise _changed(input_slice)
    # There is a key for each sample. A request is for those from the first missing one on.
    missing = np.flatnonzero(resume.needs_request(input_slice))
    is_first_sample = keys["sample"] == 0
    numbers, first_of_request = np.unique((np.cumsum(is_first_sample) - 1)[missing], return_index=True)
    first_missing = missing[first_of_request]
    positions = (input_slice.start + first_missing).tolist()
    first_samples = keys["sample"][first_missing].tolist()
    num_samples = np.diff(np.flatnonzero(is_first_sample), append=len(keys))[numbers].tolist()
    is_sampled = keys["is_sampled"][first_missing].tolist()
    # As raw bytes: NumPy would strip the zeros from a digest's end.
    row_identities = identities(keys[first_missing]).view("V16").tolist()
    asks = prepared.asks
    ends_row = (np.diff(numbers // len(asks), append=-1) != 0).tolist()
    wanted = []
    for index, number in enumerate(numbers.tolist()):
        row, ask_index = divmod(number, len(asks))
        samples = range(first_samples[index], num_samples[index])
        identity = row_identities[index] if is_sampled[index] else b""
        wanted.append(WantedRow(positions[index], samples, identity, asks[ask_index], ask_index))
        if ends_row[index]:
            yield wanted, values[row]
            wanted = []


def _changed(input_slice: Slice) -> RunError:
    return RunError(f"{input_slice.source.name} changed while the job ran; run the same command again")
