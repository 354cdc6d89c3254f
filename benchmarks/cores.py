"""Who uses the cores while `benchmarks.driver` runs."""

import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 2
ROLES = {"multiprocessing.spawn": "driver", "ShardgenActor": "actors", "PromptWorker": "prompt workers"}


class CoreUse:
    """Samples the CPU time of this process's descendants."""

    def __init__(self) -> None:
        self._processes: dict[int, tuple[str, float]] = {}  # by id: the role and the CPU seconds
        self._samples: list[tuple[float, Counter[str]]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def between(self, start: float, end: float) -> dict[str, float]:
        """The mean number of cores that each role kept busy."""
        (first_at, first), *_, (last_at, last) = [each for each in self._samples if start <= each[0] <= end]
        return {role: (last[role] - first[role]) / (last_at - first_at) for role in last}

    def _watch(self) -> None:
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):  # it has just ended
                    title, times = " ".join(process.cmdline()), process.cpu_times()
                    role = next((role for word, role in ROLES.items() if word in title), "Ray")
                    self._processes[process.pid] = role, times.user + times.system
            totals = Counter[str]()
            for role, seconds in [*self._processes.values(), ("free", psutil.cpu_times().idle)]:
                totals[role] += seconds
            self._samples.append((time.monotonic(), totals))
            time.sleep(SAMPLE_SECONDS)
