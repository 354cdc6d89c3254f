"""Reads the slices whose parts must be written, and cuts their rows that lack an answer into chunks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import RunError
from pipeline.prompts.media.fetching import MediaFetcher
from pipeline.resume import journal
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import OpenPart, backlog_bytes
from pipeline.resume.keys import identities
from pipeline.resume.scan import Slice, checksum_of
from pipeline.run.follow_ups import Conversations, Followed, FollowUp
from pipeline.run.prepare import PreparedJob
from pipeline.run.requests import WANTED, Wanted, WantedRow, Work, by_row
from pipeline.sources.source import Rows, Values, regroup
from pipeline.task import Record
from workers.protocol.requests import RowError

# At most about a second's work for a prompt worker, and far more than a call to it costs.
CHUNK_ROWS = 512
CHUNK_BYTES = 1 << 20


@dataclass
class Chunk:
    work: Work = field(default_factory=Work)
    opened: list[OpenPart] = field(default_factory=list)  # the parts that begin here
    skipped: list[tuple[int, ...]] = field(default_factory=list)  # the destinations of questions that are not asked
    waiting: list[FollowUp] = field(default_factory=list)  # for answers that this run computes
    earlier: dict[int, list[Record]] = field(default_factory=dict)  # by a follow-up's position; see `EARLIER`
    # Of the input that the chunk covers, with the rows that need no request. A row counts for each question.
    num_rows: int = 0
    num_bytes: int = 0
    is_before_pause: bool = False  # the next row waits for a slow file, so these should not wait for more

    def add_follow_up(self, follow_up: FollowUp) -> None:
        if follow_up.awaited:
            self.waiting.append(follow_up)
            return
        row, values = follow_up.resolved()
        if lengths := follow_up.lengths:
            self.earlier[row.position] = lengths
        if values is None:
            self.skipped.append(row.destination())
        else:
            self.work.rows.append((row, values))


class _InputRow(NamedTuple):
    wanted: list[WantedRow]
    stored: dict[int, Followed]  # see `Conversations.read_stored`
    num_bytes: int
    backlog: int  # of all parts up to its own


def read_chunks(prepared: PreparedJob, resume: ResumePlan, scale: Callable[[], int] = lambda: 1) -> Iterator[Chunk]:
    """A chunk has up to `scale()` times `CHUNK_ROWS`."""
    with closing(MediaFetcher[_InputRow]()) as fetcher:
        yield from _Chunker(prepared, resume, fetcher, scale).chunks()


class _Chunker:
    def __init__(
        self, prepared: PreparedJob, resume: ResumePlan, fetcher: MediaFetcher[_InputRow], scale: Callable[[], int]
    ) -> None:
        self._prepared, self._resume, self._fetcher, self._scale = prepared, resume, fetcher, scale
        self._chunk, self._conversations = Chunk(), Conversations(prepared, resume)
        self._media = prepared.prompts if prepared.prompts and prepared.prompts.names_files else None
        self._needs_values = bool(self._media) or any(ask.earlier or ask.condition for ask in prepared.asks)

    @property
    def _is_full(self) -> bool:
        return self._chunk.num_rows >= CHUNK_ROWS * self._scale() or self._chunk.num_bytes >= CHUNK_BYTES

    def chunks(self) -> Iterator[Chunk]:
        prepared, resume, fetcher, backlog = self._prepared, self._resume, self._fetcher, 0
        for input_slice, rows in _read_slices(prepared, resume):
            part = OpenPart(input_slice, rows.table, int(resume.needs_request(input_slice).sum()))
            backlog += backlog_bytes(part)
            # Later parts wait for a slow file. Once they fill the journal's backlog, its row would never be taken.
            while (oldest := fetcher.oldest) and backlog - oldest.backlog > journal.BACKLOG_BYTES // 2:
                yield from self._add_fetched()
            self._chunk.opened.append(part)
            wanted, row_bytes = _wanted(prepared, resume, input_slice, rows), rows.table.nbytes // max(len(rows), 1)
            if self._needs_values or isinstance(rows.written, list):
                yield from self._add_values(input_slice, wanted, rows, row_bytes, backlog)
            else:
                yield from self._add_unread(wanted, rows, row_bytes)
            num_unwanted = len(rows) - len(np.unique(wanted["row"]))
            self._chunk.num_rows += num_unwanted
            self._chunk.num_bytes += num_unwanted * row_bytes
            if self._is_full:  # small files share a chunk
                yield self._cut()
        while fetcher.oldest:
            yield from self._add_fetched()
        yield self._cut()

    def _add_unread(self, wanted: Wanted, rows: Rows, row_bytes: int) -> Iterator[Chunk]:
        """The usual case: the rows stay in Arrow, for whoever makes their requests."""
        assert not isinstance(rows.written, list)
        names, ends = set(self._prepared.reader.all_columns), np.flatnonzero(np.diff(wanted["row"], append=-1)) + 1
        read = Rows(rows.written.select([name for name in rows.written.column_names if name in names]), rows.faults)
        done = 0  # rows
        while done < len(ends):
            chunk, start = self._chunk, ends[done - 1] if done else 0
            last_by_rows = np.searchsorted(ends, start + CHUNK_ROWS * self._scale() - chunk.num_rows)
            last = min(int(last_by_rows), done + (CHUNK_BYTES - chunk.num_bytes) // max(row_bytes, 1), len(ends) - 1)
            piece = wanted[start : ends[last]].copy()
            chosen, piece["row"] = np.unique(piece["row"], return_inverse=True)
            chunk.work.unread.append((piece, read.take(chosen)))
            chunk.num_rows += len(piece)
            chunk.num_bytes += len(chosen) * row_bytes
            done = last + 1
            if self._is_full:
                yield self._cut()

    def _add_values(
        self, input_slice: Slice, wanted: Wanted, rows: Rows, row_bytes: int, backlog: int
    ) -> Iterator[Chunk]:
        prepared, media, fetcher = self._prepared, self._media, self._fetcher
        beside, stored = prepared.input.files_of(input_slice.source), self._conversations.read_stored(input_slice)
        for questions, values in by_row(wanted, prepared.reader.values(rows) if len(wanted) else []):
            if media and not isinstance(values, str):
                row = _InputRow(questions, stored, row_bytes, backlog)
                fetcher.add(row, values, media.media_references(values), beside, prepared.media_roots)
                if fetcher.is_full:
                    yield from self._add_fetched()
            else:
                yield from self._add(questions, values, stored, row_bytes)

    def _add_fetched(self) -> Iterator[Chunk]:
        for fetched in self._fetcher.take():
            if fetched is None:
                self._chunk.is_before_pause = True
                yield self._cut()
                continue
            row, (values, num_bytes) = fetched
            yield from self._add(row.wanted, values, row.stored, row.num_bytes + num_bytes)

    def _add(
        self, questions: list[WantedRow], values: Values | str, stored: dict[int, Followed], num_bytes: int
    ) -> Iterator[Chunk]:
        chunk, asks = self._chunk, self._prepared.asks
        for row in questions:
            if isinstance(values, str):
                chunk.work.rows.append((row, RowError("input", values)))
            elif asks[row.ask].earlier or asks[row.ask].condition:
                chunk.add_follow_up(self._conversations.follow_up(row, values, stored))
            else:
                chunk.work.rows.append((row, values))
        chunk.num_rows += len(questions)
        chunk.num_bytes += num_bytes
        if self._is_full:
            yield self._cut()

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


def _wanted(prepared: PreparedJob, resume: ResumePlan, input_slice: Slice, rows: Rows) -> Wanted:
    keys = resume.scan.keys[input_slice.positions]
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
    wanted = np.empty(len(numbers), WANTED)
    wanted["row"], wanted["ask"] = np.divmod(numbers, len(prepared.asks))
    wanted["position"], wanted["first_sample"] = input_slice.start + first_missing, keys["sample"][first_missing]
    wanted["end_sample"] = np.diff(np.flatnonzero(is_first_sample), append=len(keys))[numbers]
    # As raw bytes: NumPy would strip the zeros from a digest's end.
    wanted["is_sampled"], wanted["identity"] = (
        keys["is_sampled"][first_missing],
        identities(keys).view("V16")[first_missing],
    )
    return wanted


def _changed(input_slice: Slice) -> RunError:
    return RunError(f"{input_slice.source.name} changed while the job ran; run the same command again")
