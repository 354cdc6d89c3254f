"""Compares the input with what is stored: which parts stay, and where each other answer comes from."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from pipeline.output.manifest import PartEntry
from pipeline.resume.keys import RETRY, Mask, answer_keys, row_starts, starts_a_run
from pipeline.resume.scan import InputScan, Slice
from pipeline.resume.stored import AnswerFile, AnswerIndex, Stored

REQUEST = -1  # as `AnswerIndex.find` has it


class ResumePlan:
    """Where each output row's answer comes from. `origin[i]` is one of:

    REQUEST               the model must answer it
    0 <= j < num_stored   row j of the stored answer files, concatenated
    num_stored + k        a duplicate of output row k, where k < i
    """

    def __init__(
        self, scan: InputScan, stored: Stored, layout: str, omitted_inputs: Iterable[str] = (), retries: bool = True
    ) -> None:
        """A part with a hidden copy of one of `omitted_inputs` is written again without it.

        Without `retries`, a row that had a transient error keeps it.
        """
        self.scan, self.stored = scan, stored
        self.file_starts = np.cumsum([0, *(len(answer_file.keys) for answer_file in stored.all_files)])
        self.num_stored = int(self.file_starts[-1])
        self.origin = self._find_origins(retries)
        parts, omitted = stored.parts_by_place(layout), set(omitted_inputs)
        self.intact: dict[Slice, AnswerFile] = {}  # the parts that stay as they are
        for input_slice in scan.slices:
            part = parts.get((input_slice.slot, input_slice.index, input_slice.checksum))
            hidden = part.entry.hidden.names if part and part.entry.hidden else []
            if part and omitted.isdisjoint(hidden) and self._is_intact(input_slice, part):
                self.intact[input_slice] = part
        self.to_write = [input_slice for input_slice in scan.slices if input_slice not in self.intact]
        self.is_new = (self.origin == REQUEST) | (self.origin >= self.num_stored)
        self.rows_to_compute = self._count_rows(self.is_new)  # with duplicates
        self.rows_to_request = self._count_rows(self.origin == REQUEST)  # without
        # A request is for one row, and one question if the job has them.
        self.num_requests = _count_runs(self.origin == REQUEST, np.flatnonzero(scan.keys["sample"] == 0))

    def needs_request(self, input_slice: Slice) -> npt.NDArray[np.bool_]:
        """For each of the slice's output rows."""
        return np.equal(self.origin[input_slice.positions], REQUEST)

    def unchanged_parts(self) -> list[PartEntry] | None:
        """The output's parts, if they have exactly the input's rows and answers, under whatever columns."""
        files = [file for file in self.stored.answer_files if file.is_current]
        places = [(each.slot, each.index, each.checksum) for each in self.scan.slices]
        if [(file.entry.slot, file.entry.index, file.entry.checksum) for file in files] != places:
            return None
        return [file.entry for file in files] if all(map(self._is_intact, self.scan.slices, files)) else None

    def _find_origins(self, retries: bool) -> npt.NDArray[np.int64]:
        wanted_keys = answer_keys(self.scan.keys)
        origin = AnswerIndex(self.stored.all_files, with_transient_errors=not retries).find(wanted_keys)
        # Of missing rows with equal keys, the first is requested and the others point to it.
        missing = np.flatnonzero(origin == REQUEST)
        missing = missing[np.argsort(wanted_keys[missing], kind="stable")]
        is_first = starts_a_run(wanted_keys[missing])
        first_equal = missing[is_first][np.cumsum(is_first) - 1]
        origin[missing[~is_first]] = self.num_stored + first_equal[~is_first]
        return origin

    def _is_intact(self, input_slice: Slice, answer_file: AnswerFile) -> bool:
        is_same = np.array_equal(answer_keys(answer_file.keys), answer_keys(self.scan.keys[input_slice.positions]))
        return is_same and not (answer_file.keys["state"] == RETRY).any()

    def _count_rows(self, is_counted: npt.NDArray[np.bool_]) -> int:
        """Input rows with at least one counted sample."""
        return _count_runs(is_counted, row_starts(self.scan.keys))


def _count_runs(is_counted: Mask, starts: npt.NDArray[np.intp]) -> int:
    return int(np.logical_or.reduceat(is_counted, starts).sum()) if len(starts) else 0
