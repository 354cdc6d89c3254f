"""Without a GPU, these run in Triton's interpreter (see tests/conftest.py)."""

import os
import sys

import pytest
import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from tests.kernels.test_attention import LAYERS, check_against_dense
from tests.support.commands import CHECKOUT, execute
from tests.support.engines import answers, family_requests, make_engine
from tests.support.oracle import greedy
from workers.kernels.gpu import TritonKernels, graphs
from workers.kernels.gpu.tasks import Room, Tasks
from workers.kernels.plan import FlatBatch
from workers.messages import Checkpoint
from workers.models import loading
from workers.models.weights import Form

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(("layer", "bits"), [(LAYERS[1], 4), (LAYERS[2], 8), (LAYERS[4], None)])
def test_it_equals_dense_attention(layer, bits):
    check_against_dense(TritonKernels(), layer, bits, DEVICE)


class LaunchRecorder:
    """Like a CUDA graph, it repeats an action that was given its tensors and sizes once."""

    replays = 0

    def record(self, action):
        def replay():
            LaunchRecorder.replays += 1
            action()

        return replay


@pytest.fixture
def on_triton(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(loading, "CpuKernels", TritonKernels)
        monkeypatch.setattr(loading, "CudaRecorder", LaunchRecorder)
    monkeypatch.setattr(graphs, "_room", small_room)


def small_room(size, *, has_wide):
    """The interpreter takes long over each spare task."""
    return Room(size, size, narrow=4, wide=2 * has_wide, partials=size + 4)


@pytest.mark.usefixtures("on_triton")
@pytest.mark.parametrize(("family", "attention"), [("qwen2", "triton+graphs"), ("t5", "triton")])
def test_an_engine_on_it_gives_the_oracles_tokens(zoo, family, attention):
    engine = make_engine(zoo.path(family), device=DEVICE, dtype="float32")
    requests, replays = family_requests(family, max_new_tokens=3)[1:4], LaunchRecorder.replays
    assert engine.runner.attention == attention
    assert answers(engine, requests) == [
        greedy(zoo.path(family), each.prompt, 3, source=next(iter(each.sources), None)) for each in requests
    ]
    assert (LaunchRecorder.replays > replays) == (DEVICE == "cpu" and family == "qwen2")


@pytest.mark.usefixtures("on_triton")
def test_graphs_that_replay_wrongly_are_dropped_with_a_warning(zoo, monkeypatch):
    class RunsOnlyWhileRecording:
        def record(self, action):
            action()
            return lambda: None

    monkeypatch.setattr(loading, "CudaRecorder", RunsOnlyWhileRecording)
    warnings = []
    runner = loading.load_runner(Checkpoint(zoo.path()), Form(torch.device(DEVICE), torch.float32), warnings.append)
    assert runner.attention == "triton"
    assert "without CUDA graphs" in warnings[0]


@pytest.mark.parametrize(("rows", "shared", "own"), [(512, 2000, 40), (1, 0, 100_000), (63, 160, 3000)])
def test_usual_decode_steps_fit_their_graph(rows, shared, own):
    layout = CacheLayout((LayerShape(1, 4, 4),), torch.float32)
    cache = CacheManager(PagedStorage(layout, 20_000, torch.device("cpu")), prefix_sharing=False)

    def extended(sequence, count):
        if count:
            cache.reserve(sequence, [0] * count)
            cache.commit(sequence, count)
        return sequence

    stem = extended(cache.open(), shared)
    tasks = Tasks.of(FlatBatch([cache.reserve(extended(cache.fork(stem), own), [0]) for _ in range(rows)]).plan(0))
    size = min(size for size in graphs.SIZES if size >= rows)
    assert graphs._room(size, has_wide=len(tasks.wide) > 0).holds(tasks.room)


@pytest.mark.parametrize("architecture", [80, 90])
def test_it_compiles_within_a_small_cards_shared_memory(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = execute(sys.executable, "-m", "tests.support.compile_triton", architecture, cwd=CHECKOUT, env=environment)
    assert result.returncode == 0, result.stderr
    launches, shared_bytes = map(int, result.stdout.split())
    assert (launches, shared_bytes <= 99 << 10) == (10, True)
