"""Quotas and sockets, as files like the system's describe them; and the kernels' pool of threads."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from pipeline.cluster.sizing import Node, plan_actors
from pipeline.spec.resources import ClusterSpec
from workers import cores
from workers.kernels.cpu import CpuKernels
from workers.kernels.linear import FloatWeights


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs, whose numbers alternate between two sockets. Returns a function that writes its files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    for name, path in {"CGROUP": "cgroup", "OWN_CGROUPS": "own", "CPUS": "cpus"}.items():
        monkeypatch.setattr(cores, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write({f"cpus/cpu{cpu}/topology/physical_package_id": str(cpu % 2) for cpu in range(8)})
    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"own": "0::/", "cgroup/cpu.max": "max 100000"}, 8),
        ({"own": "0::/", "cgroup/cpu.max": "50000 100000"}, 1),
        ({"own": "0::/a/b", "cgroup/a/cpu.max": "350000 100000", "cgroup/a/b/cpu.max": "600000 100000"}, 3),
        (
            {
                "own": "2:cpu,cpuacct:/docker/1",
                "cgroup/cpu/cpu.cfs_quota_us": "2000",
                "cgroup/cpu/cpu.cfs_period_us": "1000",
            },
            2,
        ),
        ({"own": "1:cpu:/", "cgroup/cpu/cpu.cfs_quota_us": "-1", "cgroup/cpu/cpu.cfs_period_us": "1000"}, 8),
    ],
)
def test_threads_stay_within_the_quota(machine, files, threads):
    machine(files)
    assert (cores.usable_threads(16), cores.usable_threads(1)) == (threads, 1)


def test_actors_take_the_emptiest_socket_that_has_room(machine, monkeypatch):
    chosen = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: chosen.append(cpus), raising=False)
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda _: 3, raising=False)
    machine({"own": "0::/", "cgroup/cpu.max": "400000 100000"})
    cores.stay_on_one_socket(1)
    machine({"cgroup/cpu.max": "max 100000"})
    for threads in (5, 2, 3, 3, 2, 1, 1):
        cores.stay_on_one_socket(threads)
    assert chosen == [{1, 3, 5, 7}, {0, 2, 4, 6}] * 2


@pytest.mark.parametrize(("cpus", "sockets", "actors", "size"), [(16, 1, 1, 16), (16, 2, 2, 8), (48, 2, 4, 12)])
def test_actors_are_sized_to_fit_sockets(cpus, sockets, actors, size):
    resources = {"CPU": cpus, "memory": 1 << 40}
    plan = plan_actors(ClusterSpec(), [Node(resources, resources, sockets=sockets)], 1 << 30, 1000)
    assert (plan.count, plan.size.cpus) == (actors, size)


def test_callers_with_more_threads_than_cores_get_their_own_results():
    linear, inputs = CpuKernels().linear(FloatWeights(torch.randn(300, 200))), torch.randn(100, 200)
    expected = linear(inputs)

    def is_always_right(threads):
        torch.set_num_threads(threads)
        return all(torch.equal(linear(inputs[:rows]), expected[:rows]) for rows in [1, 100, 7] * 100)

    with ThreadPoolExecutor(3) as callers:
        found = list(callers.map(is_always_right, [2, 8, 3]))
    torch.set_num_threads(1)
    assert found == [True] * 3
