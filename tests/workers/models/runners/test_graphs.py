"""The runners' use of graphs. Without a GPU, a stand-in records torch's operations and repeats them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.caches import opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from tests.support.running import assert_logits_are_the_oracles, cache_for, load, related_rows, run_in_chunks
from tests.workers.models.devices import StandInDevices, split_models
from workers import loading
from workers.kernels.gpu import graphs
from workers.kernels.gpu.step import TritonStep
from workers.kernels.plan import KEY_END, AttentionPlan
from workers.kernels.reference import ReferenceKernels

WAITING = {"item", "is_nonzero", "nonzero", "_local_scalar_dense", "equal"}


class Recorder(TorchDispatchMode):
    """As with a CUDA graph, no Python of the action runs in a replay."""

    recording, num_replays = None, 0

    def record(self, action):
        action()
        operations = Recorder.recording = []
        try:
            with self:
                action()
        finally:
            Recorder.recording = None

        def replay():
            Recorder.num_replays += 1
            for operation, outputs in operations:
                for recorded, new in zip(tree_leaves(outputs), tree_leaves(operation()), strict=True):
                    if torch.is_tensor(new) and new.data_ptr() != recorded.data_ptr():
                        recorded.copy_(new)

        return replay

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in WAITING:
            raise RuntimeError(f"{function} waits for the device")
        return launch(lambda: function(*arguments, **options or {}))


def launch(operation):
    with _disable_current_modes():
        outputs = operation()
    if Recorder.recording is not None:
        Recorder.recording.append((operation, outputs))
    return outputs


def torch_attention(step, method, layer, pool, inputs, extra):
    """What Triton's kernels do with a graph's padded plan, in far less time than its interpreter takes."""
    passes = [part.spans.view(-1, 5)[:count].numpy() for part, count in zip(step.passes, step.span_counts, strict=True)]
    passes = [real for spans in passes if len(real := spans[spans[:, KEY_END] > 0])]
    count = int((step.slots >= 0).sum())
    out = inputs.new_zeros(len(step.slots), layer.heads, layer.shape.value_dim)
    if count:
        by_token = (array[:count].numpy() for array in (step.positions, step.last_keys, step.slots))
        plan = AttentionPlan(*by_token, step.block_tables.numpy(), passes)
        portable = ReferenceKernels().prepare(plan, inputs.device)
        if method == "attend_fused":
            if extra.is_by_token:
                extra = replace(extra, cos=extra.cos[:count], sin=extra.sin[:count])
            out.flatten(1)[:count] = portable.attend_fused(layer, pool, inputs[:count], extra)
        else:
            out[:count] = portable(layer, pool, inputs[:, :count], [new[:, :count] for new in extra])
    return out.flatten(1) if method == "attend_fused" else out


@pytest.fixture
def with_graphs(monkeypatch):
    for name in ("CpuKernels", "TritonKernels"):
        monkeypatch.setattr(loading, name, ReferenceKernels)
    monkeypatch.setattr(ReferenceKernels, "supports_graphs", True)
    monkeypatch.setattr(loading, "CudaRecorder", Recorder)
    monkeypatch.setattr(graphs, "SIZES", (8, 32))
    monkeypatch.setattr("workers.kernels.gpu.graph_inputs.MAX_TABLE_ENTRIES", 1024)
    for method in ("attend_fused", "__call__"):
        monkeypatch.setattr(
            TritonStep, method, lambda step, *rest, method=method: launch(lambda: torch_attention(step, method, *rest))
        )


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "gemma4_text"])
def test_replayed_steps_give_the_oracles_logits(zoo, family):
    runner, warnings = load(zoo.path(family))
    assert (runner.attention, warnings) == ("torch+graphs", [])
    Recorder.num_replays = 0
    # Steps of 36, 27, 16, 9 and 2 tokens: too many for a graph, and then both sizes.
    rows = [random_tokens(length, length) for length in (38, 24, 19, 9)]
    assert_logits_are_the_oracles(runner, zoo.path(family), rows, chunk=9)
    assert Recorder.num_replays == 4


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_device_replays_its_own_layers_and_the_logits_are_the_callers(zoo, monkeypatch, family):
    path, rows = zoo.path(family), [random_tokens(6, seed) for seed in range(2)]
    expected = [all_logits(path, row) for row in rows]
    split_models(monkeypatch)
    with StandInDevices() as devices:
        runner, warnings = load(path, device=torch.device("cpu", 0), num_devices=2)
        cache, devices.moves, Recorder.num_replays = cache_for(runner), [], 0
        found = [runner.run(cache.storage, cache.reserve([opened(cache, row)], [6]), np.array([6])) for row in rows]
    assert (warnings, Recorder.num_replays) == ([], 4)
    assert {move[:2] for move in devices.moves} == {(0, 1)}
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize(("fault", "reason"), [("replay", "logits differ"), ("record", "recording one failed")])
def test_graphs_that_fail_are_dropped_with_a_warning(zoo, monkeypatch, fault, reason):
    if fault == "replay":
        monkeypatch.setattr(Recorder, "record", lambda recorder, action: (action(), lambda: None)[1])
    else:
        monkeypatch.setattr(f"{__name__}.WAITING", {"linear"})
    runner, (warning,) = load(zoo.path())
    assert runner.attention == "torch"
    assert "without CUDA graphs" in warning
    assert reason in warning
    assert_logits_are_the_oracles(runner, zoo.path(), [random_tokens(9)], chunk=4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2", "mixtral"])
def test_a_gpu_gives_the_oracles_logits_with_graphs(zoo, family):
    runner, warnings = load(zoo.path(family), device=torch.device("cuda", 0))
    assert (runner.attention, warnings) == ("triton+graphs", [])
    assert_logits_are_the_oracles(runner, zoo.path(family), related_rows(), chunk=70)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_a_gpu_gives_the_same_bits_whatever_the_step(zoo, quantization):
    runner, _ = load(zoo.path("qwen3"), torch.bfloat16, quantization, device=torch.device("cuda", 0))
    short, long = (run_in_chunks(runner, cache_for(runner), related_rows(), chunk) for chunk in (3, 150))
    assert (runner.attention, runner.is_batch_invariant) == ("triton+graphs", True)
    assert all(map(torch.equal, short, long))
