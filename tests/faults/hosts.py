"""Hosts made of Linux namespaces, on a bridge that has no link to this machine's network, and no default route.

Each has its own network, processes, name, /tmp, /dev/shm, home folder and installed wheel. They share the root
filesystem and the dependencies, both read-only. Needs `unshare`, `nsenter` and `ip`, but not root.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

from pipeline.cluster.head import offline_head_environment
from pipeline.cluster.head_program import NO_TPU

INSIDE = "SHARDGEN_IN_NAMESPACES"
OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]  # all of them end when the first does
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate(["services", "head", "worker-1", "worker-2", "laptop"], 1)}
NOBODY = "02:00:00:00:00:01"  # a hardware address that no host has
SETUP = """
mount -o bind,ro "$2" "$1/libraries"
mount --rbind "$1" /tmp
mount -t tmpfs tmpfs /dev/shm
for name in hosts nsswitch.conf; do mount --bind /tmp/$name /etc/$name; done
mount -o remount,bind,ro /
hostname "$3"
echo ready
exec bash -c 'sleep infinity & wait'
"""


def leave_this_machines_network():
    """Starts the program again as the host `services`, which holds the bridge."""
    if INSIDE not in os.environ:
        command = ["unshare", "--user", "--map-root-user", "--net", *OWN_PROCESSES, sys.executable, *sys.orig_argv[1:]]
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        os.execvpe("unshare", command, environment | {INSIDE: "1"})
    assert psutil.net_if_stats().keys() == {"lo"}, "this is not a new network namespace"
    _ip("link add name eth0 address 02:00:00:00:00:02 type bridge")
    _bring_up("services")


def install_wheel(scratch):
    """Returns a virtual environment for hosts to copy. It has no path to the checkout."""
    venv, python = scratch / "venv", [sys.executable, "-m"]
    subprocess.run([*python, "hatchling", "build", "-t", "wheel", "-d", scratch], check=True, capture_output=True)
    subprocess.run([*python, "venv", "--without-pip", venv], check=True)
    pip = [*python, "pip", "--python", venv / "bin/python", "install", "--quiet", "--no-compile", "--no-index"]
    subprocess.run([*pip, "--no-deps", "--ignore-installed", *scratch.glob("*.whl")], check=True)
    packages = next(venv.glob("lib/*/site-packages"))
    (packages / "libraries.pth").write_text("/tmp/libraries\n")
    shutil.copy(Path(__file__).with_name("host_startup.py"), packages / "sitecustomize.py")
    return venv


class Host:
    def __init__(self, name, scratch, venv, environment):
        self.name, self.address, self._folder = name, ADDRESSES[name], scratch / name
        self._furnish(venv)
        self._environment = environment | offline_head_environment(self._folder / "home")
        self._environment |= {"HOME": "/tmp/home", "PATH": "/tmp/venv/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self._environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "HEAD_ADDRESS": f"{ADDRESSES['head']}:6379"}
        self._environment |= {"RAY_OVERRIDE_RESOURCES": json.dumps(NO_TPU), "PYTHONUNBUFFERED": "1"}
        setup = ["sh", "-ec", SETUP, "sh", self._folder, sysconfig.get_path("purelib"), name]
        self._first = subprocess.Popen(["unshare", "--net", "--uts", *OWN_PROCESSES, *setup], stdout=subprocess.PIPE)
        assert self._first.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._first.pid).children()[0].pid
        _ip(f"link add name {name} master eth0 up type veth peer name eth0 netns {self.pid}")
        _bring_up(name, self.pid)

    def write(self, name, text):
        """In the folder that commands start in."""
        (self._folder / "work" / name).write_text(text)

    def start(self, *command, log):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid", "env", "--chdir=/tmp/work"]
        with log.open("w") as file:
            return subprocess.Popen([*enter, *command], env=self._environment, stdout=file, stderr=file)

    def check_stayed_inside(self):
        """The kernel counts each attempt to reach an address that has no route."""
        lines = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()
        count = int(dict(zip(lines[0].split(), lines[1].split(), strict=True))["OutNoRoutes"])
        assert not count, f"{self.name} looked {count} times for a route out of the bridge's network"

    def _furnish(self, venv):
        for name in ("home", "work", "libraries"):
            (self._folder / name).mkdir(parents=True)
        lines = [f"{address} {name}\n" for name, address in (ADDRESSES | {"localhost": "127.0.0.1"}).items()]
        (self._folder / "hosts").write_text("".join(lines))
        (self._folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # no DNS
        shutil.copytree(venv, self._folder / "venv", symlinks=True)


class Cut:
    """Drops all packets between a host and some others. No carrier is lost, and no error comes back."""

    def __init__(self, host, others):
        """`others` may have None, for the host `services`."""
        self._ends = [(host.pid, other.address if other else ADDRESSES["services"]) for other in others]
        self._ends += [(other and other.pid, host.address) for other in others]

    def __enter__(self):
        for pid, address in self._ends:
            _ip(f"neighbour replace {address} lladdr {NOBODY} dev eth0 nud permanent", pid)

    def __exit__(self, *_):
        for pid, address in self._ends:
            _ip(f"neighbour delete {address} dev eth0", pid)


def _bring_up(name, pid=None):
    for command in ("link set lo up", f"address add {ADDRESSES[name]}/24 dev eth0", "link set eth0 up"):
        _ip(command, pid)


def _ip(command, pid=None):
    subprocess.run([*(["nsenter", f"--target={pid}", "--net"] if pid else []), "ip", *command.split()], check=True)
