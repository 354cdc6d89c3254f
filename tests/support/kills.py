"""Cuts a run off at one of its writes, as a kill would."""

import itertools
import time

from pipeline.output import lease
from pipeline.resume import journal, writer
from pipeline.storage.store import Store


class Killed(BaseException):
    pass


def run_until(project, monkeypatch, writes, *overrides):
    """Whether the run ended by itself. After `writes` changes to the folder, no other happens."""
    count, started = itertools.count(), time.time()
    with monkeypatch.context() as patch:
        for action in (Store.promote, Store.remove):

            def mortal(*arguments, real=action):
                if next(count) >= writes:
                    raise Killed
                return real(*arguments)

            patch.setattr(Store, action.__name__, mortal)
        patch.setattr(lease.os, "getpid", lambda: 2**22 + 1)  # no such process, so the next run finds it dead
        patch.setattr(lease, "_process_start", lambda pid: started)
        patch.setattr(lease, "HEARTBEAT_SECONDS", 999)
        patch.setattr(journal, "FLUSH_ROWS", 7)
        patch.setattr(writer, "COMMIT_SECONDS", 0)
        try:
            project.run(*overrides)
        except Killed:
            return False
    return True
