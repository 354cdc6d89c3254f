"""Each test breaks the kernels in a way that only one part of the probe can see."""

from dataclasses import replace

import pytest
import torch

from tests.support.running import assert_logits_are_the_oracles, load, related_rows
from workers.kernels.cpu import CpuKernels
from workers.kernels.cpu.attention import CpuStep
from workers.kernels.plan import KEY_END, KEY_START
from workers.models.runners import flat
from workers.models.runners.fused import FusedRunner
from workers.models.runners.transformers import TransformersRunner


def change_plans(monkeypatch, change):
    prepare = CpuKernels.prepare
    monkeypatch.setattr(CpuKernels, "prepare", lambda kernels, plan, device: prepare(kernels, change(plan), device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_passes_right_positions_and_rejects_wrong_ones(zoo, monkeypatch, dtype):
    runner, warnings = load(zoo.path(), dtype)
    assert (type(runner), runner.layout.dtype, f"torch.{runner.weights}") == (FusedRunner, dtype, str(dtype))
    assert warnings == []

    plan_attention = flat.plan_attention

    def with_places_as_positions(*arguments):
        plan = plan_attention(*arguments)
        return replace(plan, positions=plan.positions.argsort())

    monkeypatch.setattr(flat, "plan_attention", with_places_as_positions)
    runner, (warning,) = load(zoo.path(), dtype)
    assert type(runner) is TransformersRunner  # it takes its positions from the batch, not from the plan
    assert "differ from an uncached forward" in warning


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.slow
def test_it_reaches_cascade_attention(zoo, monkeypatch, family):
    def without_the_first_keys(plan):
        passes = [spans.copy() for spans in plan.passes]
        for spans in passes[:-1]:
            spans[:, KEY_END] = spans[:, KEY_START] + 64
        return replace(plan, passes=passes)

    change_plans(monkeypatch, without_the_first_keys)
    runner, (warning,) = load(zoo.path(family))
    assert runner.attention == "torch"
    assert "logits differ" in warning


def test_it_reaches_past_a_window_of_more_than_a_tile(zoo, monkeypatch):
    attend_fused, attend = CpuStep.attend_fused, CpuStep.__call__
    for name, method in (("attend_fused", attend_fused), ("__call__", attend)):
        monkeypatch.setattr(
            CpuStep, name, lambda step, layer, *rest, method=method: method(step, replace(layer, window=None), *rest)
        )
    runner, (warning,) = load(zoo.path("mistral", sliding_window=125))
    assert runner.attention == "torch"
    assert "logits differ" in warning


@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("mistral", {"sliding_window": 4096})])
@pytest.mark.slow
def test_it_reaches_thousands_of_keys_back(zoo, monkeypatch, family, keys):
    path, attend = zoo.path(family, max_position_embeddings=8192, **keys), CpuStep.__call__
    assert load(path)[1] == []
    monkeypatch.setattr(
        CpuStep, "__call__", lambda step, layer, *rest: attend(step, replace(layer, window=4000), *rest)
    )
    runner, (warning,) = load(path)
    assert runner.attention == "torch"
    assert "over 4,400 keys" in warning


def test_it_notices_a_last_bit_that_depends_on_the_step_only_in_a_long_context(zoo, monkeypatch):
    plans, attend = [], CpuStep.__call__
    change_plans(monkeypatch, lambda plan: (plans.append(plan), plan)[1])

    def with_a_split_sum(*arguments):
        is_split = len(plans[-1].passes) > 1 and plans[-1].positions.max() > 4000
        return attend(*arguments) * (1 + 2**-23 if is_split else 1)

    monkeypatch.setattr(CpuStep, "__call__", with_a_split_sum)
    runner, warnings = load(zoo.path(max_position_embeddings=8192))
    assert (warnings, runner.is_batch_invariant) == ([], False)


def test_fused_layers_that_fail_step_down_to_those_of_transformers_on_the_same_kernels(zoo, monkeypatch):
    make = CpuKernels.norm_mlp
    monkeypatch.setattr(
        CpuKernels, "norm_mlp", lambda kernels, norm, mlp: make(kernels, norm, replace(mlp, activation="gelu"))
    )
    runner, (warning,) = load(zoo.path())
    assert (type(runner), runner.attention, runner.is_batch_invariant) == (TransformersRunner, "cpu-kernel", False)
    assert "transformers' layers, because a faster way failed: its logits differ" in warning
    assert_logits_are_the_oracles(runner, zoo.path(), related_rows(), chunk=70)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.slow
def test_a_fault_with_a_quantized_cache_is_found_only_for_a_job_that_has_one(zoo, monkeypatch, family):
    def faulty(method):
        return lambda step, layer, pool, *rest: method(step, layer, pool, *rest) * (-1 if pool.keys.quantizer else 1)

    assert load(zoo.path(family), cache_bits=4)[1] == []
    for name in ("attend_fused", "__call__"):
        monkeypatch.setattr(CpuStep, name, faulty(getattr(CpuStep, name)))
    assert load(zoo.path(family))[1] == []
    runner, (warning,) = load(zoo.path(family), cache_bits=4)
    assert runner.attention == "torch"
    assert "over an int4 KV cache" in warning


@pytest.mark.parametrize("is_affected", [lambda plan: len(plan.passes) > 1, lambda plan: len(plan.positions) > 64])
def test_it_notices_a_last_bit_that_depends_on_the_step(zoo, monkeypatch, is_affected):
    plans, attend = [], CpuStep.attend_fused
    change_plans(monkeypatch, lambda plan: (plans.append(plan), plan)[1])
    monkeypatch.setattr(CpuStep, "attend_fused", lambda *rest: attend(*rest) * (1 + 2**-23 * is_affected(plans[-1])))
    runner, warnings = load(zoo.path())
    assert (type(runner), warnings, runner.is_batch_invariant) == (FusedRunner, [], False)
