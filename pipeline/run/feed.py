"""Reads the slices whose parts must be written, and makes requests for the rows without an answer."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import BadRowError, RunError
from pipeline.resume.assembly import OpenPart
from pipeline.resume.diff import ASK, Work
from pipeline.resume.journal import Ticket
from pipeline.resume.keys import identities
from pipeline.resume.scan import Slice, checksum_of
from pipeline.run.prepare import PreparedJob
from pipeline.sources.source import Rows, Values, regroup
from workers.messages import Request, RowError

BATCH_ROWS = 4096  # rows are sorted by prefix within a batch
BATCH_BYTES = 32 << 20


@dataclass
class Batch:
    opened: list[OpenPart] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    tickets: dict[int, list[Ticket]] = field(default_factory=dict)  # by request: its row, then its equals
    failures: list[tuple[Ticket, RowError]] = field(default_factory=list)


class _Wanted(NamedTuple):
    position: int
    samples: range
    values: Values | str
    identity: bytes | None  # None for a row that does not sample


def read_batches(prepared: PreparedJob, work: Work) -> Iterator[Batch]:
    opened: list[OpenPart] = []
    wanted: list[_Wanted] = []
    for each, rows in _read_slices(prepared, work):
        opened.append(OpenPart(each, rows.table, int((work.origin[each.start : each.end] == ASK).sum())))
        wanted += _wanted_rows(prepared, work, each, rows)
        # Small files share a batch.
        if sum(part.slice.num_rows + part.inputs.nbytes * BATCH_ROWS // BATCH_BYTES for part in opened) >= BATCH_ROWS:
            yield from _batches(prepared, opened, wanted)
            opened, wanted = [], []
    yield from _batches(prepared, opened, wanted)


def _read_slices(prepared: PreparedJob, work: Work) -> Iterator[tuple[Slice, Rows]]:
    for _, group in itertools.groupby(work.survey.slices, key=lambda each: each.slot):
        slices = list(group)
        while slices and slices[-1] in work.intact:
            slices.pop()
        if not slices:
            continue
        found = regroup(prepared.input.read(slices[0].source), (each.num_rows for each in slices))
        for each in slices:
            if (rows := next(found, None)) is None:
                raise _changed(each)
            if each not in work.intact:
                yield each, rows


def _wanted_rows(prepared: PreparedJob, work: Work, each: Slice, rows: Rows) -> Iterator[_Wanted]:
    values, keys = prepared.reader.values(rows), work.survey.keys[each.start : each.end]
    if checksum_of(rows) != each.checksum:  # which another version of pyarrow also causes
        seen, names = prepared.reader.keys(values), ["content", *["identity"] * bool(prepared.reader.id_column)]
        if not all(np.array_equal(seen[name], keys[name]) for name in names):
            raise _changed(each)
    is_first = keys["sample"] == 0
    ends = np.append(np.flatnonzero(is_first)[1:], len(keys))
    asked = np.flatnonzero(work.origin[each.start : each.end] == ASK)
    numbers, firsts = np.unique((np.cumsum(is_first) - 1)[asked], return_index=True)
    asked = asked[firsts]
    own, ids = keys[asked], identities(keys[asked]).tobytes()
    columns = (numbers, asked + each.start, own["sample"], ends[numbers] - asked, own["is_sampled"])
    for index, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        number, position, sample, count, is_sampled = row
        identity = ids[16 * index : 16 * index + 16] if is_sampled else None
        yield _Wanted(position, range(sample, sample + count), values[number], identity)


def _batches(prepared: PreparedJob, opened: list[OpenPart], wanted: list[_Wanted]) -> Iterator[Batch]:
    for start in range(0, max(len(wanted), 1), BATCH_ROWS):
        batch, opened, rows = Batch(opened), [], wanted[start : start + BATCH_ROWS]
        batch.failures += (
            (Ticket(row.position, row.samples), RowError("input", row.values))
            for row in rows
            if isinstance(row.values, str)
        )
        usable = [(row, row.values) for row in rows if isinstance(row.values, dict)]
        prompts = prepared.build_prompts([values for _, values in usable])
        by_question: dict[object, int] = {}
        num_bytes = 0
        for (row, values), (prompt, num_tokens) in zip(usable, prompts, strict=True):
            position, samples, _, identity = row
            if isinstance(prompt, RowError):
                batch.failures.append((Ticket(position, samples, num_tokens), prompt))
                continue
            ticket = Ticket(position, samples, num_tokens, prompt.is_truncated)
            try:
                request = prepared.task.request(position, prompt, values, identity or b"", samples.start)
            except BadRowError as error:
                batch.failures.append((ticket, error.row_error()))
                continue
            # Rows with equal values were merged by their keys; these differ, but give one prompt.
            first = position if identity else by_question.setdefault(request.question, position)
            batch.tickets.setdefault(first, []).append(ticket)
            if first == position:
                batch.requests.append(request)
                # A path in the input can stand for an hour of audio.
                num_bytes += sum(memoryview(source.data).nbytes for source in prompt.sources)
            if num_bytes > BATCH_BYTES:
                yield batch
                batch, by_question, num_bytes = Batch(), {}, 0
        yield batch


def _changed(each: Slice) -> RunError:
    return RunError(f"{each.source.name} changed while the job ran; run the same command again")
