"""Runs a job on a head and two workers that share only an object store, and cuts their links in mid-job.

Each host has the built wheel, and gets a tiny random-weight model from a stand-in for the Hub. A fourth host submits
the jobs and watches them. Ray keeps its own limits for a silent node. Every output must equal an undisturbed run's.
"""

import argparse
import itertools
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import psutil

from pipeline.output.names import JOURNAL
from tests.faults.hosts import ADDRESSES, Cut, Host, install_wheel, leave_this_machines_network
from tests.faults.outcome import Outcome
from tests.support.hub import Hub
from tests.support.s3 import S3Server

SAMPLES = 2
LIMIT_SECONDS = 1800  # for anything that is waited for, on a busy machine
RAY = ["python", "-m", "ray.scripts.scripts"]
# With these, Ray starts on a busy machine too.
PATIENCE = {
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
}
PORT_OPTIONS = ("dashboard-agent-grpc-port", "runtime-env-agent-port", "metrics-export-port")
JOB = f"""
model: {{name: tiny/llama}}
input: {{path: "s3://cuts/rows.jsonl", id_column: id}}
decoding: {{max_new_tokens: 100, min_new_tokens: 100, temperature: 1, n: {SAMPLES}}}
engine: {{max_sequences: 16, cache_memory: 64MB}}
cluster: {{actors: 2, min_actors: 2, cpus_per_actor: 1}}
"""
STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - STARTED:6.0f} s  {text}", flush=True)


def wait_for(condition, what):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited {LIMIT_SECONDS} s for {what}"
        time.sleep(0.5)


class Site:
    """The hosts, with Ray on them, and the two services."""

    def __init__(self, scratch, num_rows):
        self.num_rows = num_rows
        self.scratch, store, hub = scratch, S3Server(ADDRESSES["services"]), Hub(ADDRESSES["services"])
        keys = {name: value for name, value in store.environment.items() if name != "AWS_MAX_ATTEMPTS"}
        self.s3 = boto3.client(
            "s3", keys["AWS_DEFAULT_REGION"], endpoint_url=keys["AWS_ENDPOINT_URL"], **_credentials(keys)
        )
        self.s3.create_bucket(Bucket="cuts")
        rows = "".join(json.dumps({"id": n, "prompt": f"row {n % 1000}"}) + "\n" for n in range(num_rows))
        self.s3.put_object(Bucket="cuts", Key="rows.jsonl", Body=rows)
        make_model = "import sys, pathlib, tests.support.models as m; m.ModelZoo(pathlib.Path(sys.argv[1])).path()"
        making = subprocess.Popen([sys.executable, "-c", make_model, scratch / "hub"], stderr=subprocess.DEVNULL)
        venv = install_wheel(scratch)
        environment = keys | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_worker_niceness": "0"}
        environment |= PATIENCE
        self.hosts = [Host(name, scratch, venv, environment) for name in list(ADDRESSES)[1:]]
        self.head, *self.workers, self.laptop = self.hosts
        self.laptop.write("job.yaml", JOB)
        self._nodes, self._ports = {}, itertools.count(7001)
        self._start_ray(self.head, "--head", "--num-cpus=0", f"--dashboard-host={self.head.address}")
        for worker in self.workers:
            self._join(worker)
        assert making.wait() == 0
        hub.repositories["tiny/llama"] = next((scratch / "hub").iterdir())

    def cut_off(self, host):
        return Cut(host, [None, *(other for other in self.hosts if other is not host)])

    def rejoin(self, worker):
        """A node that Ray has given up stops once it hears of that."""
        wait_for(lambda: self._nodes[worker].poll() is not None, "the lost node to stop")
        self._join(worker)

    def actors(self):
        found = []
        for process in psutil.process_iter(["cmdline"]):  # only our own processes are in this namespace
            found += [process] * "".join(process.info["cmdline"] or ()).startswith("ray::ShardgenActor")
        return found

    @contextmanager
    def slowed(self):
        """The actors run for a thirtieth of the time, so that a small job outlasts a long cut."""

        def stutter():
            while not is_over.wait(0.05):
                for action, seconds in ((psutil.Process.suspend, 1.5), (psutil.Process.resume, 0)):
                    for actor in actors:
                        with suppress(psutil.NoSuchProcess):
                            action(actor)
                    time.sleep(seconds)

        is_over, actors = threading.Event(), self.actors()
        (thread := threading.Thread(target=stutter)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def files(self, prefix):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket="cuts", Prefix=prefix)
        keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return {key.partition("/")[2]: self.s3.get_object(Bucket="cuts", Key=key)["Body"].read() for key in keys}

    def _join(self, worker):
        self._start_ray(worker, f"--address={self.head.address}:6379", "--num-cpus=1")

    def _start_ray(self, host, *options):
        log = self.scratch / f"{host.name}.log"
        options += ("--block", f"--node-ip-address={host.address}", "--object-store-memory=100000000")
        # Each start has its own ports, since those of a node that was cut off may still be taken.
        options += tuple(f"--{name}={next(self._ports)}" for name in PORT_OPTIONS)
        self._nodes[host] = node = host.start(*RAY, "start", *options, log=log)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, f"Ray on {host.name}")
        assert node.poll() is None, log.read_text()
        host.check_stayed_inside()
        say(f"Ray runs on {host.name}")


def _credentials(keys):
    return {name.lower(): keys[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}


class Run:
    """One `ray job submit`, from the laptop."""

    def __init__(self, site, name, *keys, attempt=1):
        self._site, self._name, self._log = site, name, site.scratch / f"{name}-{attempt}.log"
        self._url = f"s3://cuts/{name}/out"
        submit = [*RAY, "job", "submit", f"--address=http://{site.head.address}:8265", "--working-dir=.", "--"]
        command = ["python", "-m", "shardgen", "run", "job.yaml", f"output.path={self._url}", *keys]
        self._process = site.laptop.start(*submit, *command, log=self._log)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_rows(self):
        """Until more rows are done than now, and some are stored."""
        before = self._rows_done()
        self._wait_while_running(lambda: self._rows_done() > before, "more rows")
        self._wait_while_running(lambda: self._site.files(f"{self._name}/out/{JOURNAL}/"), "the journal")
        say(f"{self._rows_done()} rows are done")

    def wait_for_line(self, text):
        self._wait_while_running(lambda: text in self.log, repr(text))
        say(next(line for line in self.log.splitlines() if text in line))

    def peek(self):
        log = self._site.scratch / "peek.log"
        peek = self._site.laptop.start("python", "-m", "shardgen", "peek", self._url, "--json", log=log)
        assert peek.wait(LIMIT_SECONDS) == 0, log.read_text()
        found = json.loads(log.read_text())
        say(f"peek from the laptop: {found['state']}, {found['answers']} answers")
        assert 0 < found["answers"] < self._site.num_rows * SAMPLES

    def fail(self):
        assert self._process.wait(LIMIT_SECONDS), "the job succeeded"
        assert "Traceback" not in self.log, self.log
        assert "failed with exit code 1" in self.log, self.log
        say(next(line for line in self.log.splitlines() if line.startswith("error:")))

    def finish(self):
        """Returns the outcome and the summary."""
        assert self._process.wait(LIMIT_SECONDS) == 0, self.log
        for host in self._site.hosts:
            host.check_stayed_inside()
        files = self._site.files(f"{self._name}/")
        summary = json.loads(files["out/_summary.json"])
        shares = ", ".join(f"{actor['rows']} on {actor['node']}" for actor in summary["actors"])
        say(f"finished: {summary['rows_reused']} rows reused, {shares}; {summary['actors_lost']} actor(s) lost")
        return Outcome(files), summary

    def _wait_while_running(self, condition, what):
        wait_for(lambda: self._process.poll() is not None or condition(), what)
        assert self._process.poll() is None, f"the job ended before {what}: {self.log}"

    def _rows_done(self):
        with suppress(self._site.s3.exceptions.NoSuchKey):  # a new run has just removed its predecessor's record
            if records := self._site.files(f"{self._name}/out/_state/runs/"):
                return json.loads(records[max(records)])["progress"].get("rows_done", 0)
        return 0


def short_cuts(site):
    """A worker's link, and then the driver's link to the store, come back before Ray or the driver gives up."""
    run = Run(site, "short", "cluster.prompt_workers=2")
    run.wait_for_rows()
    with site.slowed():
        for cut, seconds in ((site.cut_off(site.workers[0]), 15), (Cut(site.head, [None]), 75)):
            with cut:
                say(f"cutting a link for {seconds} s")
                end = time.monotonic() + seconds
                time.sleep(seconds - 15)
                if seconds > 15:
                    run.peek()
                time.sleep(max(end - time.monotonic(), 0))
            run.wait_for_rows()
    outcome, _ = run.finish()
    assert "process died" not in run.log
    return outcome


def lost_worker(site):
    """The cut outlasts Ray's health check. The host then joins again, and gets a new actor."""
    run = Run(site, "lost")
    run.wait_for_rows()
    with site.slowed():
        with site.cut_off(site.workers[0]):
            say("cutting worker-1 off")
            run.peek()
            run.wait_for_line("its node is gone")
        site.rejoin(site.workers[0])
        run.wait_for_rows()
    outcome, summary = run.finish()
    assert (summary["actors_lost"], len(summary["actors"])) == (1, 3)
    return outcome


def lost_store(site):
    """The driver gives up, and releases its actors. The same command then resumes."""
    run = Run(site, "store")
    run.wait_for_rows()
    with site.slowed(), Cut(site.head, [None]):
        say("cutting the head off from the store")
        run.peek()
        run.fail()
    wait_for(lambda: not site.actors(), "the actors to end")
    outcome, summary = Run(site, "store", attempt=2).finish()
    assert 0 < summary["rows_reused"] < site.num_rows
    return outcome


CASES = {case.__name__: case for case in (short_cuts, lost_worker, lost_store)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=list(CASES), help="all by default")
    parser.add_argument("--rows", type=int, default=1500, help="a fast machine may need more, or jobs end too soon")
    options = parser.parse_args()
    leave_this_machines_network()
    scratch = Path(tempfile.mkdtemp(prefix="shardgen-cuts-"))
    say(f"the logs are in {scratch}, and stay if a check fails")
    site = Site(scratch, options.rows)
    expected, _ = Run(site, "undisturbed").finish()
    assert [row["id"] for row in expected.listed["out"]] == [n for n in range(site.num_rows) for _ in range(SAMPLES)]
    assert not any(row["error"] for row in expected.listed["out"])
    failed = []
    for name in (name for name in CASES if name in (options.case or CASES)):
        say(f"{name}: {CASES[name].__doc__}")
        try:
            CASES[name](site).check_equals(expected, has_same_history=True)
            say("its output equals the undisturbed run's")
        except AssertionError:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
