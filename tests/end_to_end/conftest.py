import json
import os

import pytest

from tests.support.commands import CHECKOUT
from tests.support.ray_cluster import RayCluster


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    """Its two GPUs exist only in Ray's accounts."""
    home = tmp_path_factory.mktemp("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPBACK_LOG", str(home / "network.log"))
        patch.setenv("PYTHONPATH", str(CHECKOUT / "tests/support/loopback_only"), prepend=os.pathsep)
        cluster = RayCluster(home, "--num-cpus=2", "--num-gpus=2")
    yield cluster
    cluster.close()
    assert "blocked" not in (home / "network.log").read_text()


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", shared_cluster.address)
    return shared_cluster


@pytest.fixture
def settings(zoo, tmp_path):
    """A small job on one CPU actor."""
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"id": i, "prompt": f"question {i}"}) + "\n" for i in range(6)))
    return {
        "model": {"name": zoo.path()},
        "input": {"path": str(rows)},
        "decoding": {"max_new_tokens": 6},
        "cluster": {"gpus_per_actor": 0, "actors": 1, "cpus_per_actor": 1},
        "output": {"path": str(tmp_path / "out")},
    }
