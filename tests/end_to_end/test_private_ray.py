import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pipeline.cluster import head
from shardgen import RunError
from tests.support.commands import CHECKOUT, job_file
from tests.support.ray_cluster import wait_until

# Ray is imported first, as in a notebook; the script has the name of one of our packages.
SCRIPT = """
import json, os, ray, sys
from shardgen import Job, run
changed = set()
sys.addaudithook(lambda event, arguments: event == "os.putenv" and changed.add(arguments[0].decode()))
settings = json.load(open("job.json"))
for name in ("first", "second"):
    print(run(Job(**settings | {"output": {"path": name}})).rows)
    assert not ray.is_initialized()
assert {name for name in changed if name == "HOME" or name.startswith("RAY_")} == {"RAY_AUTH_TOKEN"}, changed
assert "RAY_AUTH_TOKEN" not in os.environ and os.system("test -z $RAY_AUTH_TOKEN") == 0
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
        "PYTHONPATH": f"{CHECKOUT / 'tests/support/loopback_only'}{os.pathsep}{CHECKOUT}",
        "STALL_FIRST_AGENT": str(tmp_path / "stalled"),
    }
    # To Ray, the parent is `uv run`. Its hook would upload the folder and start workers with uv, which is not here.
    (tmp_path / "run").write_text(f"'{sys.executable}' pipeline.py\nexit $?\n")
    script = subprocess.Popen(
        ["uv", "run"], executable="/bin/sh", cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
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
    assert (tmp_path / "stalled").exists()
    assert "blocked" not in log.read_text()
    assert list((home / ".cache" / "shardgen").glob("*.so")), "the actor did not use the real home folder"
    assert not (home / ".ray").exists()
    assert json.loads((tmp_path / "second" / "_summary.json").read_text())["rows"] == 6

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)), 30)


@pytest.mark.parametrize(
    ("program", "reason"), [("raise SystemExit('no room')", "no room"), ("input()", "did not start within 1 s")]
)
def test_a_start_that_fails_or_stalls_names_its_log(tmp_path, monkeypatch, program, reason):
    (tmp_path / "program.py").write_text(program)
    monkeypatch.setattr(head, "PROGRAM", tmp_path / "program.py")
    monkeypatch.setattr(head, "START_SECONDS", 1 if "within" in reason else 60)
    with pytest.raises(RunError, match=reason) as failure, head.private_head() as started:
        started.wait_for_address()
    Path(str(failure.value).rpartition("Its log is ")[2]).unlink()
