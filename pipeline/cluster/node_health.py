"""Which nodes get no new actor, because theirs cannot load the model or keep dying."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pipeline.cluster.actor import ActorError

MAX_FAILED_LOADS = 3  # in a row, on one node
MAX_DEATHS = 3  # in a row, on one device, with no row answered
BAR_SECONDS = 600

Device = tuple[str, tuple[str, ...]]  # a node, and the GPUs that the actor had there


@dataclass(frozen=True)
class Bar:
    error: ActorError
    is_for_deaths: bool = False  # which a row may have caused, so this never ends a run
    since: float = field(default_factory=lambda: time.monotonic())


class NodeHealth:
    def __init__(self) -> None:
        self.barred: dict[str, Bar] = {}
        self._failed_loads: Counter[str] = Counter()
        self._deaths: Counter[Device] = Counter()
        self._last_rows: dict[Device, frozenset[int]] = {}  # held at its last death

    def record_load(self, node_id: str) -> None:
        del self._failed_loads[node_id]

    def record_failed_load(self, node_id: str, error: ActorError) -> None:
        self._failed_loads[node_id] += 1
        if error.would_recur or self._failed_loads[node_id] >= MAX_FAILED_LOADS:
            self.barred[node_id] = Bar(error)

    def record_answer(self, device: Device) -> None:
        del self._deaths[device]

    def record_death(self, device: Device, rows: Collection[int], error: ActorError, has_alternative: bool) -> bool:
        """Of an actor that had loaded. Returns whether the device is to blame, rather than the rows."""
        node_id = device[0]
        if node_id in self.barred and not self.barred[node_id].is_for_deaths:
            self.lift([node_id])  # a place where the model does load is free again
        for other, other_rows in list(self._last_rows.items()):
            if other != device and not other_rows.isdisjoint(rows):  # these rows kill anywhere
                del self._last_rows[other], self._deaths[other]
                if other[0] in self.barred and self.barred[other[0]].is_for_deaths:
                    self.lift([other[0]])
        self._deaths[device] += 1
        self._last_rows[device] = frozenset(rows)
        if self._deaths[device] < MAX_DEATHS or not has_alternative:
            return False
        self.barred[node_id] = Bar(error, is_for_deaths=True)
        return True

    def lift_old_bars(self) -> None:
        self.lift([node_id for node_id, bar in self.barred.items() if time.monotonic() - bar.since > BAR_SECONDS])

    def lift(self, node_ids: Iterable[str]) -> None:
        for node_id in node_ids:
            del self.barred[node_id], self._failed_loads[node_id]
