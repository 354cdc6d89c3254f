import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.commands import CHECKOUT, job_file
from tests.support.ray_cluster import wait_until

# Ray is imported first, as in a notebook; the script has the name of one of our packages.
SCRIPT = """
import json, os, ray, sys
from shardgen import Job, run
before = dict(os.environ)
settings = json.load(open("job.json"))
for name in ("first", "second"):
    print(run(Job(**settings | {"output": {"path": name}})).rows)
    assert not ray.is_initialized()
assert all(os.environ.get(name) == before.get(name) for name in ("HOME", "RAY_AUTH_TOKEN", "RAY_AUTH_MODE"))
"""


def test_it_stays_on_loopback_keeps_the_users_home_and_stops(settings, tmp_path):
    home, log = tmp_path / "home", tmp_path / "network.log"
    home.mkdir()
    job_file(settings, tmp_path)
    (tmp_path / "pipeline.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "XDG_"))}
    environment |= {
        "HOME": str(home),
        "LOOPBACK_LOG": str(log),
        "PYTHONPATH": str(CHECKOUT / "tests/support/loopback_only"),
    }
    script = subprocess.Popen(
        [sys.executable, "pipeline.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    )
    processes, addresses, priorities = set(), set(), set()

    def has_ended():
        with suppress(psutil.Error):
            processes.update(psutil.Process(script.pid).children(recursive=True))
            priorities.update(process.nice() for process in processes if process.is_running())
        pids = {script.pid, *(process.pid for process in processes)}
        for connection in psutil.net_connections():
            if connection.pid in pids:
                addresses.update(end.ip for end in (connection.laddr, connection.raddr) if end)
        return script.poll() is not None

    wait_until(has_ended, 240)
    assert (script.returncode, script.stdout.read()) == (0, "6\n6\n")
    assert priorities == {os.nice(0)}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "agent.py" in log.read_text(), "Ray's own processes were not guarded"
    assert "blocked" not in log.read_text()
    assert list((home / ".cache" / "shardgen").glob("*.so")), "the actor did not use the real home folder"
    assert not (home / ".ray").exists()
    assert json.loads((tmp_path / "second" / "_summary.json").read_text())["rows"] == 6

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)), 30)
