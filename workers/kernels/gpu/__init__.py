"""Kernels in Triton, which comes with torch's CUDA builds."""

import importlib.util

import torch

from workers.kernels.interface import AttentionLayer, KernelsUnavailableError, StepAttention
from workers.kernels.plan import AttentionPlan

MAX_HEAD_DIM = 256


class TritonKernels:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        if importlib.util.find_spec("triton") is None:
            raise KernelsUnavailableError("Triton is not installed")
        self._device = device

    def adapt(self, model: torch.nn.Module, layers: list[AttentionLayer]) -> None:
        """The stock linear layers stay: cuBLAS is the best matrix product there is."""
        if (
            widest := max((max(each.shape.key_dim, each.shape.value_dim) for each in layers), default=0)
        ) > MAX_HEAD_DIM:
            raise KernelsUnavailableError(f"they do not handle attention heads of size {widest}")

    def prepare(self, plan: AttentionPlan) -> StepAttention:
        from workers.kernels.gpu.step import TritonStep

        return TritonStep(plan, self._device)
