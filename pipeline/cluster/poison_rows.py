"""Finds the row that kills actors, among all that an actor held when it died.

The suspects are split into groups, each of which runs alone on an actor. A group that kills is
split again. Only a row that keeps killing when alone is given up.
"""

from collections import Counter, deque

from workers.protocol.requests import Request, Result, RowError

GROUPS = 8
DEATHS_ALONE = 2


class PoisonRowSearch:
    def __init__(self) -> None:
        self.groups: deque[list[Request]] = deque()
        self._deaths_alone: Counter[int] = Counter()

    def bisect(self, requests: list[Request], reason: str, was_alone: bool) -> list[Result]:
        """The error, if this convicts a row."""
        if was_alone and len(requests) == 1:
            row = requests[0].row
            self._deaths_alone[row] += 1
            if self._deaths_alone[row] >= DEATHS_ALONE:
                return [Result(row, RowError("worker", f"every actor that ran this row was lost: {reason}"))]
        self.groups.extendleft(requests[start::GROUPS] for start in range(min(GROUPS, len(requests))))
        return []
