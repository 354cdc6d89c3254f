"""One writer at a time.

Runs are numbered, and the highest number holds the folder. A run stages each file in a folder of
its own, checks that it is still the highest, and only then promotes the file. A successor first
removes its predecessors' staged files, so a run that was paused at any point has nothing to promote.
"""

import io
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from pipeline.errors import RunError
from pipeline.output.names import HIDDEN, JOURNAL, KEYS, PENDING, RUNS, SET_ASIDE, STAGED
from pipeline.storage.retry import OutageError
from pipeline.storage.store import Store, json_bytes

log = logging.getLogger("shardgen")

HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 60.0


@dataclass(frozen=True)
class LeaseRecord:
    """The last heartbeat of the newest run."""

    run: int
    fields: dict[str, Any]  # empty if it died as it began

    @property
    def is_here(self) -> bool:
        return self.fields.get("machine") == _machine()

    @property
    def is_gone(self) -> bool:
        """It has ended, or is known to be dead."""
        if self.fields.get("state", "running") != "running":
            return True
        return self.is_here and _process_start(self.fields["pid"]) != self.fields["process_start"]

    @property
    def updated_at(self) -> float:
        return float(self.fields.get("heartbeat", 0))

    @property
    def silent_seconds(self) -> float:
        return time.time() - self.updated_at

    @property
    def state(self) -> str:
        state = str(self.fields.get("state", "failed"))
        if state == "running" and (self.is_gone or self.silent_seconds > LEASE_SECONDS):
            return "died" if self.is_gone else "silent"
        return state

    @property
    def has_finished(self) -> bool:
        return self.state in ("succeeded", "too many errors")


def read_lease_record(store: Store) -> LeaseRecord | None:
    for _ in range(5):
        if not (run := _newest_run(store)):
            return None
        with suppress(FileNotFoundError, ValueError):  # replaced by a successor's, or being created
            return LeaseRecord(run, json.loads(store.read(_record_name(run))))
        time.sleep(0.2)
    return LeaseRecord(run, {})


def wait_for_turn(store: Store) -> int:
    """The number of the last run, once that has ended or gone silent. Raises if it is alive."""
    lease_record = read_lease_record(store)
    if lease_record is None or lease_record.is_gone or lease_record.silent_seconds > LEASE_SECONDS:
        return lease_record.run if lease_record else 0
    if not lease_record.is_here:
        deadline = time.monotonic() + LEASE_SECONDS - max(lease_record.silent_seconds, 0)
        log.info("waiting to see whether the run on %s is alive", lease_record.fields["host"])
        while (latest := read_lease_record(store)) == lease_record and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 3)
        if latest is None or latest == lease_record or latest.is_gone:
            return latest.run if latest else 0
    raise _taken(store, f" (process {lease_record.fields['pid']} on {lease_record.fields['host']})")


class Lease:
    def __init__(self, store: Store, run: int) -> None:
        """Raises `RunError` if another run has taken this number or a later one."""
        self.store, self.run = store, run
        self.progress: dict[str, Any] = {}  # goes out with each heartbeat
        self._record = {
            "state": "running",
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "process_start": _process_start(os.getpid()),
            "token": uuid.uuid4().hex,
        }
        self._staging, self._numbers = f"{STAGED}/{run:06d}", itertools.count()
        self._is_released = threading.Event()
        self._claim()
        self._heart = threading.Thread(target=self._keep_beating, name="shardgen-lease", daemon=True)
        self._heart.start()

    def write(self, name: str, content: bytes | IO[bytes]) -> None:
        """The file appears whole or not at all, and never after another run has taken over."""
        staged = f"{self._staging}/{next(self._numbers)}"
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        try:
            self.store.put(staged, file)
            self.check()
            self.store.promote(staged, name, file.seek(0, io.SEEK_END))
        except OutageError:
            raise
        except (FileNotFoundError, RunError) as error:
            with suppress(RunError):
                self.store.remove(staged)  # half a file may be what fills the disk
            self.check()
            raise error if isinstance(error, RunError) else self._lost() from None

    def remove(self, names: list[str]) -> None:
        if names:
            self.check()
        for name in names:
            self.store.remove(name)

    def check(self) -> None:
        if _newest_run(self.store) != self.run:
            raise self._lost()

    def release(self, state: str, error: str | None = None) -> None:
        self._is_released.set()
        self._heart.join()
        self._record |= {"state": state, "error": error}
        with suppress(RunError):
            try:
                self._beat()
            except OutageError:
                return
            except RunError:  # on a full disk, a record can still be emptied, which frees the folder
                self.check()
                self.store.put(_record_name(self.run), io.BytesIO())
            self.store.remove_folder(self._staging)

    def _claim(self) -> None:
        store, name = self.store, _record_name(self.run)
        with store.creating():
            for folder in (RUNS, KEYS, HIDDEN, JOURNAL, PENDING, SET_ASIDE):
                store.make_folder(folder)
            with suppress(FileExistsError):  # a retried write may meet its own first attempt
                store.put(name, io.BytesIO(self._heartbeat()), must_be_new=True)
        lease_record = read_lease_record(store)
        if lease_record is None or lease_record.fields.get("token") != self._record["token"]:
            raise _taken(store)
        for earlier in store.sizes(STAGED):
            if earlier < f"{self.run:06d}":
                store.remove_folder(f"{STAGED}/{earlier}")
        store.make_folder(self._staging)
        self.remove([f"{RUNS}/{earlier}" for earlier in store.sizes(RUNS) if f"{RUNS}/{earlier}" < name])

    def _keep_beating(self) -> None:
        while not self._is_released.wait(HEARTBEAT_SECONDS):
            with suppress(RunError):  # the run meets the same failure at its next write
                self._beat()

    def _beat(self) -> None:
        self.write(_record_name(self.run), self._heartbeat())

    def _heartbeat(self) -> bytes:
        return json_bytes({**self._record, "heartbeat": time.time(), "progress": self.progress})

    def _lost(self) -> RunError:
        return RunError(f"another run has taken over {self.store}, or its files were removed; this run stops")


class LeasedFolder:
    """The output folder, or a folder inside it, for the run that holds the lease."""

    def __init__(self, lease: Lease, name: str = "") -> None:
        self.store, self.run = lease.store.within(name), lease.run
        self._lease, self._prefix = lease, name and f"{name}/"

    def write(self, name: str, content: bytes | IO[bytes]) -> None:
        self._lease.write(self._prefix + name, content)

    def remove(self, names: list[str]) -> None:
        self._lease.remove([self._prefix + name for name in names])

    def remove_folder(self, name: str) -> None:
        self._lease.check()
        self.store.remove_folder(name)


def _taken(store: Store, who: str = "") -> RunError:
    return RunError(f"another run is writing to {store}{who}; wait for it to end, or stop it")


def _record_name(run: int) -> str:
    return f"{RUNS}/{run:06d}.json"


def _newest_run(store: Store) -> int:
    return max(
        (int(name[:-5]) for name in store.sizes(RUNS) if name.endswith(".json") and name[:-5].isdigit()), default=0
    )


def _machine() -> str:
    """Process numbers mean the same to two runs only under one kernel, in one container."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time()}"


def _process_start(pid: int) -> float | None:
    """Seconds after boot, which tells a process from a later one with its number. None if it is dead."""
    with suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
