"""Whole models on Triton's kernels."""

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.caches import forked, opened
from tests.support.engines import answers, family_requests, make_engine, random_tokens
from tests.support.oracle import greedy
from tests.support.running import assert_logits_are_the_oracles, cache_for
from tests.support.triton_runs import DEVICE
from workers.checks.kernels import CheckedKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.plan import plan_attention
from workers.models.matching.decoder import match_decoder
from workers.models.runners.fused import FusedRunner
from workers.models.weights.load import WeightConfig, load_model
from workers.protocol.engine import Checkpoint


@torch.inference_mode()
def fused_runner(path, kernels, quantization=None):
    """Without the load probe, which would take the interpreter minutes."""
    model, _ = load_model(Checkpoint(path), WeightConfig(DEVICE, torch.float32, quantization))
    return FusedRunner(model, match_decoder(model), kernels)


def test_a_fused_model_gives_the_oracles_logits(zoo):
    path = zoo.path("qwen2")
    runner = fused_runner(path, CheckedKernels(TritonKernels(), torch.float32, pytest.fail))
    assert_logits_are_the_oracles(runner, path, [random_tokens(11, 1), random_tokens(3, 2)], chunk=9)


@pytest.mark.gpu
def test_an_encoder_decoder_gives_the_oracles_tokens(zoo):
    path, requests = zoo.path("t5"), family_requests("t5", max_new_tokens=8)
    engine = make_engine(path, device="cuda", dtype="float32")
    assert engine.runner.attention == "triton"
    expected = [greedy(path, request.prompt, 8, source=request.encoder_inputs[0]) for request in requests]
    assert answers(engine, requests) == expected


class Launches(TorchDispatchMode):
    """Names each kernel of torch's that runs, and each of Triton's, which it does not run."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []

        def launcher(kernel, grid):
            return lambda *arguments, **constants: self.names.append(kernel.fn.__name__)

        monkeypatch.setattr(triton.KernelInterface, "__getitem__", launcher)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("family", "quantization", "bits", "expected"),
    [
        ("llama", None, None, 11),
        ("gemma3_text", None, None, 11),
        ("qwen2", "fp8", None, 12),
        ("qwen3", "int8", None, 12),
        ("qwen3", None, 4, 12),
    ],
)
def test_a_layer_has_at_most_twelve_launches_with_two_levels_of_cascade_attention(
    zoo, monkeypatch, family, quantization, bits, expected
):
    kernels = TritonKernels()
    no_page_leaves = {"sliding_window": 256} if family == "gemma3_text" else {}
    runner = fused_runner(zoo.path(family, **no_page_leaves), kernels, quantization)
    cache = cache_for(runner, bits, prefix_sharing=False)

    def extended(sequence, count):
        cache.reserve([sequence], [count])
        cache.commit([sequence], [count])
        return sequence

    stem = extended(opened(cache, [0] * 200), 128)
    boughs = [extended(forked(cache, stem), 64) for _ in range(8)]
    batch = cache.reserve([forked(cache, bough) for bough in boughs for _ in range(2)], np.ones(16, int))
    assert len(plan_attention(batch, 0, kernels.tiling).passes) == 3
    with Launches(monkeypatch) as launches:
        runner.run(cache.storage, batch, batch.counts)
    # From one layer's cache write to the next's.
    writes = [index for index, name in enumerate(launches.names) if name == "rotate_and_store_heads"]
    assert len(writes) == len(runner.layout.layers)
    assert max(np.diff(writes)) == expected, launches.names
