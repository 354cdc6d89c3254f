import json

import pytest

from tests.support.ray_cluster import RayCluster


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    """Its two GPUs exist only in Ray's accounts."""
    cluster = RayCluster(tmp_path_factory.mktemp("ray"), "--num-cpus=2", "--num-gpus=2")
    yield cluster
    cluster.close()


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
