"""Finds the answers that would be lost with the files that a run is about to remove.

They are those to rows as they were before an edit, to questions that the job no longer asks, and a trial's.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.output.job_record import JobRecord
from pipeline.resume.columns import OutputColumns
from pipeline.resume.keys import (
    ANSWERED,
    RETRY,
    Digests,
    Mask,
    RowKeys,
    answer_keys,
    identities,
    is_in,
    joined,
    sorted_digests,
)
from pipeline.resume.stored import AnswerFile
from pipeline.sources.source import take_rows

SEGMENT_BYTES = 32 << 20
Segment = tuple[pa.Table, RowKeys]


def segments_to_set_aside(
    outgoing: list[AnswerFile],
    staying: list[RowKeys],
    columns: OutputColumns,
    record: JobRecord,
    deleted: Digests | None,
) -> Iterator[Segment]:
    """Each answer of `outgoing` that has no key among `staying`, once. For `deleted`, see `Removed`."""
    if not outgoing:
        return
    covered = sorted_digests(answer_keys(keys)[keys["state"] != RETRY] for keys in staying)
    rows, keys = [], []
    for file in outgoing:
        file_keys = answer_keys(file.keys)
        rows.append(np.flatnonzero(_is_wanted(file.keys, record, deleted) & ~is_in(covered, file_keys)))
        keys.append(file_keys[rows[-1]])
    is_first = np.zeros(sum(map(len, keys)), bool)
    is_first[np.unique(np.concatenate(keys), return_index=True)[1]] = True
    firsts = np.split(is_first, np.cumsum(list(map(len, rows)))[:-1])
    stored_names = {question.id: question.stored_as for question in record.known_questions}

    def read(file: AnswerFile, wanted: npt.NDArray[np.intp]) -> Segment:
        answers = columns.as_segment(file, stored_names) if file.part else file.read()
        return take_rows(answers, wanted), file.keys[wanted]

    chosen = zip(outgoing, rows, firsts, strict=True)
    yield from _merged(read(file, found[first]) for file, found, first in chosen if first.any())


def _is_wanted(keys: RowKeys, record: JobRecord, deleted: Digests | None) -> Mask:
    """Under `drop`, only the answers of the input's rows to questions that the job does not ask."""
    is_wanted: Mask = keys["state"] == ANSWERED
    if deleted is not None:
        is_wanted &= ~is_in(deleted, identities(keys)) & bool(record.other_questions)
    if record.questions and len(keys):
        questions = record.known_questions if deleted is None else record.other_questions
        is_wanted &= np.isin(keys["question"], np.array([question.id for question in questions], "u8"))
    return is_wanted


def _merged(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Every run opens each segment, so small ones are joined."""
    tables: list[pa.Table] = []
    keys: list[RowKeys] = []
    size = 0
    for table, table_keys in segments:
        if tables and (size > SEGMENT_BYTES or table.schema != tables[0].schema):
            yield pa.concat_tables(tables), joined(keys)
            tables, keys, size = [], [], 0
        tables.append(table)
        keys.append(table_keys)
        size += table.nbytes
    if tables:
        yield pa.concat_tables(tables), joined(keys)
