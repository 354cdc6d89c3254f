"""Kernels in Triton, which comes with torch's CUDA builds."""

import importlib.util

import torch

from cachelib.transfer import upload
from workers.kernels.gpu.tasks import Tasks
from workers.kernels.interface import AttentionLayer, KernelsUnavailableError, StepAttention
from workers.kernels.plan import AttentionPlan

MAX_HEAD_DIM = 256


class TritonKernels:
    name = "triton"

    def __init__(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise KernelsUnavailableError("Triton is not installed")

    def adapt(self, model: torch.nn.Module, layers: list[AttentionLayer]) -> None:
        """The stock linear layers stay: cuBLAS is the best matrix product there is."""
        widest = max((max(each.shape.key_dim, each.shape.value_dim) for each in layers), default=0)
        if widest > MAX_HEAD_DIM:
            raise KernelsUnavailableError(f"they do not handle attention heads of size {widest}")

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        from workers.kernels.gpu.step import TritonStep

        tasks = Tasks.of(plan)
        return TritonStep(upload(tasks.packed(tasks.room), device), tasks.room)
