"""On a GPU, or else on a simulated one. tests/workers/models/runners/test_graphs.py has the runners' use of graphs."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from cachelib.layout import CacheLayout, LayerShape
from tests.support.caches import forked, make_cache, opened
from tests.support.running import CUDA
from tests.support.simulated_gpu import simulated_gpu
from workers.kernels.compare import Noise
from workers.kernels.gpu import TritonKernels, graph_inputs, graphs
from workers.kernels.gpu.graph_inputs import ArraySpec
from workers.kernels.gpu.graphs import GraphInputs, StepGraphs
from workers.kernels.gpu.tiles import TILING
from workers.kernels.interface import AttentionLayer, Rotary
from workers.kernels.plan import plan_attention

SPECS = {"tokens": ArraySpec(), "table": ArraySpec(-1, lambda size: (size // 2, 2))}


@pytest.fixture(autouse=True)
def gpu_with_small_graphs():
    gpu = nullcontext() if torch.cuda.is_available() else simulated_gpu(runs_warm_ups=True)
    with gpu, mock.patch.object(graphs, "SIZES", (4, 8)):
        yield


def make_graphs(forward, specs=SPECS, warn=pytest.fail, tiling=TILING):
    return StepGraphs(forward, CUDA, tiling, specs, warn)


def test_replayed_attention_equals_eager_attention_bit_for_bit(monkeypatch):
    monkeypatch.setattr(graph_inputs, "MAX_LAST_PROGRAMS", 3)  # so that a program takes several spans
    shapes = LayerShape(1, 8, 8), LayerShape(1, 8, 8, "window")
    layers = [AttentionLayer(shapes[0], 2, 0.4), AttentionLayer(shapes[1], 2, 0.4, window=20)]
    kernels, noise = TritonKernels(), Noise(CUDA)
    rotary = Rotary(noise(200, 4), noise(200, 4))

    def forward(storage, inputs):
        pairs = zip(layers, storage.layers, strict=True)
        return [inputs.steps[pool.group].attend_fused(layer, pool, inputs.hidden[0], rotary) for layer, pool in pairs]

    def run_eagerly(plans, qkv):
        steps = {group: kernels.prepare(plan, CUDA) for group, plan in plans.items()}
        return forward(cache.storage, GraphInputs(steps, {}, (qkv,)))

    def plans_for(sequences, counts):
        batch = cache.reserve(sequences, counts)
        cache.commit(sequences, counts)  # nothing else takes the pages before the step runs
        return {group: plan_attention(batch, group, kernels.tiling) for group in range(2)}

    cache = make_cache(40, CacheLayout(shapes, torch.float32, window=20), CUDA, prefix_sharing=False)
    cache.storage.pages.fill_(255)
    stem, step_graphs = opened(cache, [0] * 200), make_graphs(forward, {})
    run_eagerly(plans_for([stem], [130]), noise(130, 32))
    rows = [forked(cache, stem) for _ in range(3)]
    for sequences, counts, num_passes in [(rows, [1, 3, 2], 2), (rows[:1], [3], 1), (rows[1:], [1, 1], 2)]:
        plans, qkv = plans_for(sequences, counts), noise(sum(counts), 32)
        found = step_graphs.run(cache.storage, sum(counts), plans, {}, [qkv])
        pages = cache.storage.pages.clone()
        assert len(plans[0].passes) == num_passes
        assert all(map(torch.equal, found, run_eagerly(plans, qkv)))
        assert torch.equal(pages, cache.storage.pages)


def test_spare_rows_are_filled_and_recording_sees_only_those():
    totals, storage = torch.zeros(2, dtype=torch.long, device=CUDA), make_cache(1).storage

    def forward(storage, inputs):
        table, (hidden,) = inputs.arrays["table"], inputs.hidden
        totals.add_((table + 1).sum(0))  # like recurrent state, it must be updated exactly once
        return [hidden.mul_(2).sum().expand(len(hidden)), inputs.arrays["tokens"].flip(0).cumsum(0)]

    step_graphs = make_graphs(forward)
    for count in (7, 2, 5):
        arrays = {"tokens": np.full(count, 3), "table": np.tile([0, 9], (count // 2, 1))}
        sums, tokens = step_graphs.run(storage, count, {}, arrays, [torch.ones(count, 5, device=CUDA)])
        assert sums.tolist() == [10 * count] * count
        num_spare = -count % 4
        assert tokens.tolist() == ([0] * num_spare + list(range(3, 30, 3)))[:count]
    assert totals.tolist() == [6, 60]


@pytest.mark.parametrize(("num_tokens", "table_rows"), [(9, 0), (4, 3)])
def test_a_step_that_does_not_fit_gets_no_graph(num_tokens, table_rows):
    arrays = {"tokens": np.zeros(num_tokens, int), "table": np.zeros((table_rows, 2), int)}
    assert make_graphs(pytest.fail).run(make_cache(1).storage, num_tokens, {}, arrays) is None


def test_a_failed_recording_warns_once_and_gives_no_graph():
    def forward(storage, inputs):
        raise torch.OutOfMemoryError("no room")

    warnings, storage = [], make_cache(1).storage
    step_graphs = make_graphs(forward, {}, warnings.append)
    assert [step_graphs.run(storage, 2, {}, {}) for _ in range(2)] == [None, None]
    assert ["no room" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("rows", "shared", "unshared", "count"), [(512, 2000, 40, 4), (1, 0, 100_000, 1), (512, 32_000, 0, 1)]
)
def test_usual_steps_fit_their_graph(rows, shared, unshared, count):
    cache = make_cache(8000, CacheLayout((LayerShape(1, 4, 4),), torch.float32), prefix_sharing=False)

    def extended(sequence, length):
        if length:
            cache.reserve([sequence], [length])
            cache.commit([sequence], [length])
        return sequence

    stem = extended(opened(cache, [0] * (shared + unshared + count)), shared)
    sequences = [extended(forked(cache, stem), unshared) for _ in range(rows)]
    plan = plan_attention(cache.reserve(sequences, [count] * rows), 0, TILING)
    assert graph_inputs.PaddedArrays(rows * count, {}, [0], TILING).stage({0: plan}, {}) is not None
