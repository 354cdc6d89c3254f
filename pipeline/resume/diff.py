"""Compares the input with what is stored: which parts stay, and where each other answer comes from."""

import numpy as np
import numpy.typing as npt

from pipeline.resume.keys import RETRY, answer_keys, joined, positions_in, starts_a_run
from pipeline.resume.scan import Slice, Survey
from pipeline.resume.stored import Holding, Stored

ASK = -1


class Work:
    """Output row i takes row `origin[i]` of the stored holdings and then the output, laid end to end.

    So an origin is an earlier run's answer, or that of an equal row earlier in the input, or `ASK`.
    """

    def __init__(self, survey: Survey, stored: Stored, layout: str) -> None:
        self.survey, self.stored = survey, stored
        self.holding_starts = np.cumsum([0, *(len(holding.keys) for holding in stored.holdings)])
        self.num_stored = int(self.holding_starts[-1])
        self.origin = self._find_origins()
        parts = stored.parts_by_place(layout)
        self.intact: dict[Slice, Holding] = {
            each: holding
            for each in survey.slices
            if (holding := parts.get((each.slot, each.index, each.checksum))) and self._is_intact(each, holding)
        }
        self.to_write = [each for each in survey.slices if each not in self.intact]
        self.is_new = (self.origin == ASK) | (self.origin >= self.num_stored)
        self.rows_to_compute = self._count_rows(self.is_new)
        self.rows_to_ask = self._count_rows(self.origin == ASK)

    def _find_origins(self) -> npt.NDArray[np.int64]:
        holdings = self.stored.holdings
        have = np.concatenate([answer_keys(joined([])), *(answer_keys(holding.keys) for holding in holdings)])
        usable = np.flatnonzero(np.concatenate([[], *(holding.keys["state"] != RETRY for holding in holdings)]))
        usable = usable[np.argsort(have[usable], kind="stable")]
        have, wanted = have[usable], answer_keys(self.survey.keys)
        origin: npt.NDArray[np.int64] = np.append(usable, ASK)[positions_in(have, wanted)]
        del have, usable

        new = np.flatnonzero(origin == ASK)
        new = new[np.argsort(wanted[new], kind="stable")]
        is_first = starts_a_run(wanted[new])
        origin[new[~is_first]] = self.num_stored + new[is_first][np.cumsum(is_first)[~is_first] - 1]
        return origin

    def _is_intact(self, each: Slice, holding: Holding) -> bool:
        is_same = np.array_equal(answer_keys(holding.keys), answer_keys(self.survey.keys[each.start : each.end]))
        return is_same and not (holding.keys["state"] == RETRY).any()

    def _count_rows(self, is_counted: npt.NDArray[np.bool_]) -> int:
        """Input rows with at least one counted sample."""
        firsts = np.flatnonzero(self.survey.keys["sample"] == 0)
        return int(np.logical_or.reduceat(is_counted, firsts).sum()) if len(firsts) else 0
