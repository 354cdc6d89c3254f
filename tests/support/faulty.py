"""The stand-in engine, with the fault that its node's FAULT names."""

import os
import time
from pathlib import Path

from tests.support.stand_in import StandIn
from workers.protocol.engine import Report, SetupError


class Faulty(StandIn):
    def ready(self):
        match os.environ.get("FAULT"):
            case "setup":
                raise SetupError("lower engine.cache_memory")
            case "stuck":
                return time.sleep(0.1)
        return super().ready()

    def exchange(self, requests):
        log = Path(os.environ["CRASH_LOG"])
        crashes = log.read_text() if log.exists() else ""
        if os.environ["FAULT"] == "crash":
            log.write_text(crashes + "x")
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        if len(crashes) < 3:  # so that the run is still on when the other node is found out
            self._waiting += requests
            time.sleep(0.1)
            return Report()
        return super().exchange(requests)
