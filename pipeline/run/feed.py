"""Reads the slices whose parts must be written, and makes requests for the rows without an answer."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import BadRowError, RunError
from pipeline.resume.assembly import OpenPart
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import Destination
from pipeline.resume.keys import identities, input_row_of, row_starts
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
    destinations: dict[int, list[Destination]] = field(default_factory=dict)  # by request: its row, then its equals
    failures: list[tuple[Destination, RowError]] = field(default_factory=list)


class _Wanted(NamedTuple):
    position: int
    samples: range
    values: Values | str
    identity: bytes | None  # None for a row that does not sample


def read_batches(prepared: PreparedJob, resume: ResumePlan) -> Iterator[Batch]:
    opened: list[OpenPart] = []
    wanted: list[_Wanted] = []
    num_rows = num_bytes = 0
    for input_slice, rows in _read_slices(prepared, resume):
        opened.append(OpenPart(input_slice, rows.table, int(resume.needs_request(input_slice).sum())))
        wanted += _wanted_rows(prepared, resume, input_slice, rows)
        num_rows += input_slice.num_rows
        num_bytes += rows.table.nbytes
        if num_rows >= BATCH_ROWS or num_bytes >= BATCH_BYTES:  # small files share a batch
            yield from _batches(prepared, opened, wanted)
            opened, wanted, num_rows, num_bytes = [], [], 0, 0
    yield from _batches(prepared, opened, wanted)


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


def _wanted_rows(prepared: PreparedJob, resume: ResumePlan, input_slice: Slice, rows: Rows) -> Iterator[_Wanted]:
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
        identity = row_identities[index] if is_sampled[index] else None
        yield _Wanted(positions[index], samples, values[row], identity)


def _batches(prepared: PreparedJob, opened: list[OpenPart], wanted: list[_Wanted]) -> Iterator[Batch]:
    for start in range(0, max(len(wanted), 1), BATCH_ROWS):
        batch = Batch(opened if start == 0 else [])
        rows = wanted[start : start + BATCH_ROWS]
        batch.failures += (
            (Destination(row.position, row.samples), RowError("input", row.values))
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
                batch.failures.append((Destination(position, samples, num_tokens), prompt))
                continue
            destination = Destination(position, samples, num_tokens, prompt.is_truncated)
            try:
                request = prepared.task.request(position, prompt, values, identity or b"", samples.start)
            except BadRowError as error:
                batch.failures.append((destination, error.row_error()))
                continue
            # Rows with equal values were merged by their keys; these differ, but give one prompt.
            first = position if identity else by_question.setdefault(request.question, position)
            batch.destinations.setdefault(first, []).append(destination)
            if first == position:
                batch.requests.append(request)
                # A path in the input can stand for an hour of audio.
                num_bytes += sum(memoryview(source.data).nbytes for source in prompt.sources)
            if num_bytes > BATCH_BYTES:
                yield batch
                batch, by_question, num_bytes = Batch(), {}, 0
        yield batch


def _changed(input_slice: Slice) -> RunError:
    return RunError(f"{input_slice.source.name} changed while the job ran; run the same command again")
