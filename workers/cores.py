"""The CPUs that a process may use: its container's quota, and their sockets. Imports nothing heavy."""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def usable_threads(wanted: int) -> int:
    """More threads than the quota would use it up early, and then all of them would be stopped."""
    return max(1, int(min(wanted, len(_allowed_cpus()), *_quotas())))


def sockets() -> list[set[int]]:
    """The allowed CPUs of each. One, where the system does not say."""
    by_socket: dict[str, set[int]] = {}
    for cpu in sorted(_allowed_cpus()):
        by_socket.setdefault(_read(CPUS / f"cpu{cpu}/topology/physical_package_id"), set()).add(cpu)
    return list(by_socket.values())


def stay_on_one_socket(threads: int) -> None:
    """Keeps this thread and those that it starts, and so the memory that they touch, on the emptiest socket.

    Actors of any job on this machine claim their threads by locking files, until they end. One that finds no socket
    with room for all of its threads may run anywhere. So may one under a quota: other containers then share these
    CPUs, and cannot see the files, so all might choose the same socket.
    """
    candidates, num_cpus = sockets(), len(_allowed_cpus())
    if len(candidates) < 2 or usable_threads(num_cpus) < num_cpus:
        return
    candidates.sort(key=lambda cpus: psutil.Process().cpu_num() not in cpus)  # of equals, the system's own choice
    with suppress(OSError):  # a temporary folder that is read-only, or has no locks
        folder = Path(tempfile.gettempdir(), f"shardgen-cpus-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        with (folder / "choosing").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            socket = max(candidates, key=lambda cpus: sum(_is_free(folder / str(cpu)) for cpu in cpus))
            if len(free := [cpu for cpu in socket if _is_free(folder / str(cpu))]) >= threads:
                for cpu in free[:threads]:
                    fcntl.flock(os.open(folder / str(cpu), os.O_WRONLY), fcntl.LOCK_EX)
                os.sched_setaffinity(0, socket)


def _is_free(claim: Path) -> bool:
    with claim.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quotas() -> list[float]:
    """In CPUs, of this process's cgroup and of those above it. A container may see only its own, as the root."""
    quotas = []
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            if not controllers:  # cgroup v2
                quotas.append(_read(CGROUP / group / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                quotas.append([_read(CGROUP / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    return [int(pair[0]) / int(pair[1]) for pair in quotas if len(pair) == 2 and all(map(str.isdigit, pair))]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
