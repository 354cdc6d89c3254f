"""The checks that stand between a wrong kernel and a user."""

from dataclasses import replace

import pytest
import torch

from tests.support.triton_runs import DEVICE, HALF
from tests.workers.kernels.gpu.test_layers import WIDTH, make_block
from workers.checks.doctor import kernel_checks
from workers.checks.kernels import CheckedKernels
from workers.kernels.compare import MismatchError, Noise
from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import ResidualNorm
from workers.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")


def failures(kernels, device=CPU, dtype=torch.float32):
    failed = []
    for name, check in kernel_checks(kernels, device, dtype).items():
        try:
            check()
        except MismatchError:
            failed.append(name)
    return failed


def test_tritons_kernels_pass():
    assert failures(TritonKernels(), DEVICE, HALF) == []


class ForgetsTheUpdatesNorm(CpuKernels):
    def norm(self, norm):
        return super().norm(ResidualNorm(norm.norm))


class KnowsOnlySilu(CpuKernels):
    def gated_mlp(self, mlp):
        return super().gated_mlp(replace(mlp, activation="silu"))


class ChangesLayers(CpuKernels):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def prepare(self, plan, device):
        step = super().prepare(plan, device)
        attend = step.attend_fused
        step.attend_fused = lambda layer, *rest: attend(self.change(layer, plan), *rest)
        return step


@pytest.mark.parametrize("option", ["window", "softcap", "sinks", "bias"])
def test_an_ignored_option_of_attention_is_named(option):
    kernels = ChangesLayers(lambda layer, plan: replace(layer, **{option: None}))
    assert failures(kernels) == ["attention with a window, a soft cap, sinks and a bias"]


def test_other_rounding_in_cascade_attention_is_named():
    kernels = ChangesLayers(lambda layer, plan: replace(layer, scale=layer.scale * (1 + 1e-6 * len(plan.passes))))
    assert failures(kernels) == ["attention's batch invariance"]


def test_wrong_layer_kernels_are_named():
    assert failures(ForgetsTheUpdatesNorm()) == ["norm"]
    assert failures(KnowsOnlySilu()) == ["gated MLP with gelu", "gated MLP with gelu_tanh"]


class CannotCompile(CpuKernels):
    def gated_mlp(self, mlp):
        raise RuntimeError("out of registers")


@pytest.mark.parametrize(("make_kernels", "reason"), [(KnowsOnlySilu, "differ"), (CannotCompile, "out of registers")])
def test_a_failing_op_steps_down_alone_with_one_warning(make_kernels, reason):
    noise, warnings = Noise(CPU), []
    (norm, mlp), inputs = make_block(noise, "gelu"), noise(4, WIDTH)
    kernels = CheckedKernels(make_kernels(), torch.float32, warnings.append)
    for _ in range(2):
        assert torch.equal(
            kernels.norm_mlp(norm, mlp)(None, inputs), ReferenceKernels().norm_mlp(norm, mlp)(None, inputs)
        )
    assert type(kernels.linear(mlp.down)) is type(CpuKernels().linear(mlp.down))
    assert not kernels.is_batch_invariant
    (warning,) = warnings
    assert "gated MLP runs in plain torch" in warning
    assert reason in warning
