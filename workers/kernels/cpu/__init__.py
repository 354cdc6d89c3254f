"""Float32 kernels in C, compiled for the CPU they run on."""

import torch

from workers.kernels.cpu.attention import CpuStep, check_supported
from workers.kernels.cpu.library import NATIVE, load_library
from workers.kernels.cpu.modules import swap_modules
from workers.kernels.interface import AttentionLayer, StepAttention
from workers.kernels.plan import AttentionPlan


class CpuKernels:
    name = "cpu-kernel"

    def __init__(self, target_flags: tuple[str, ...] = NATIVE) -> None:
        self._library = load_library(target_flags)

    def adapt(self, model: torch.nn.Module, layers: list[AttentionLayer]) -> None:
        for layer in layers:
            check_supported(layer)
        swap_modules(model, self._library)

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return CpuStep(self._library, plan)
