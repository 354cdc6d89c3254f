"""What folders of formats 1 and 2 need in order to resume: their keys have no marks.

A marked row finds no stored answer, and so is computed again. The marks for the order of an object's keys are the
exception, since most such answers are right: a stored key gets the mark, unless rows with different marks shared it.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from pipeline.resume.keys import (
    ANSWERED,
    KEYS_VERSION,
    RETRY,
    Mask,
    RowKeys,
    answer_keys,
    identities,
    input_row_of,
    is_in,
    joined,
    nan_marks,
    positions_in,
    reasoning_marks,
    sorted_digests,
    starts_a_run,
)
from pipeline.resume.row_reader import ALWAYS_REASONS, HAS_NAN, KeyedRows, RowReader
from pipeline.resume.stored import AnswerFile, Stored

SHARED = "they shared an answer with rows whose objects have other keys, or another order of them"


class KeyUpgrade:
    """Learns, as the input is read, how its keys differ from those that earlier formats gave it."""

    def __init__(self, stored: Stored, reader: RowReader) -> None:
        self._reader = reader
        self._old_files = [file for file in stored.answer_files if file.keys_version < KEYS_VERSION]
        self.is_needed = bool(self._old_files or stored.keyless)
        # A run that was cut off has upgraded only some parts, and shared keys show only in the whole input.
        self.needs_whole_input = bool(self._old_files) and not stored.manifest.is_complete
        self._marked: dict[str, list[npt.NDArray[np.intp]]] = defaultdict(list)  # by reason: positions of keys
        self._without_order: list[RowKeys] = []  # of `_marked[SHARED]`

    def note(self, read: KeyedRows, start: int) -> None:
        """`start` is the position of the rows' first key in the input."""
        if not self.is_needed:
            return
        reader, row_of = self._reader, input_row_of(read.keys)
        asked = [name for ask in reader.asks for name in ask.columns]
        with_questions = {
            HAS_NAN: read.marks[HAS_NAN] | nan_marks(read.values, asked),
            ALWAYS_REASONS: np.bitwise_or.reduce([reasoning_marks(read.values, ask) for ask in reader.asks]),
        }
        for reason, marks in (read.marks | with_questions).items():
            self._marked[reason].append(start + np.flatnonzero(marks[row_of]))
        without_order = reader.with_order_marks(read.keys, read.values)
        is_marked = without_order != read.keys
        self._marked[SHARED].append(start + np.flatnonzero(is_marked))
        self._without_order.append(without_order[is_marked])

    def has_marks(self, positions: slice) -> bool:
        arrays = (array for arrays in self._marked.values() for array in arrays)
        return any(((positions.start <= array) & (array < positions.stop)).any() for array in arrays)

    def with_order_marks(self, stored: Stored, input_keys: RowKeys) -> Stored:
        """Only in memory. A part whose keys change has no layout, so that it is written again."""
        if not len(unmarked := joined(self._without_order)):
            return stored
        marked = input_keys[np.concatenate(self._marked[SHARED])]
        unmarked["identity"] = marked["identity"]  # copies have been numbered since
        order = np.argsort(answer_keys(unmarked), kind="stable")
        earlier, marked = answer_keys(unmarked)[order], marked[order]
        is_first = starts_a_run(earlier)
        is_shared = np.logical_or.reduceat(~is_first & starts_a_run(answer_keys(marked)), np.flatnonzero(is_first))
        earlier, marked = earlier[is_first], marked[is_first]

        def upgraded(file: AnswerFile) -> AnswerFile:
            found = positions_in(earlier, answer_keys(file.keys))
            if not len(rows := np.flatnonzero(found >= 0)):
                return file
            keys = file.keys.copy()
            for name in {"content", "ask_content"}.intersection(keys.dtype.names or ()):
                keys[name][rows] = marked[name][found[rows]]
            keys["state"][rows[is_shared[found[rows]]]] = RETRY
            return replace(file, keys=keys, part=file.part and file.part.model_copy(update={"layout": ""}))

        files = {file: upgraded(file) for file in self._old_files}
        return replace(stored, answer_files=[files.get(file, file) for file in stored.answer_files])

    def reasons(self, input_keys: RowKeys, is_new: Mask) -> dict[str, int]:
        """Why finished rows are computed again, and how many for each reason. A row counts once."""
        if not self._marked or not is_new.any():
            return {}
        finished = sorted_digests(identities(file.keys[file.keys["state"] == ANSWERED]) for file in self._old_files)
        row_of, counted, reasons = input_row_of(input_keys), np.empty(0, np.intp), {}
        for reason, arrays in self._marked.items():
            positions = np.concatenate(arrays)
            positions = positions[is_new[positions] & is_in(finished, identities(input_keys[positions]))]
            if len(rows := np.setdiff1d(row_of[positions], counted)):
                reasons[reason], counted = len(rows), np.union1d(counted, rows)
        return reasons
