"""The device that an engine runs on, and the sizes that suit it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch

from workers.memory import free_host_bytes, release_cached_memory
from workers.models.weights.load import WeightConfig
from workers.protocol.engine import CPU_SEQUENCES, GPU_SEQUENCES, DtypeName


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    memory_share: float = 1.0  # of the GPU or the node, where actors share one
    num_devices: int = 1

    @property
    def is_own_memory(self) -> bool:
        """A CPU's is also that of the driver, Ray and the file cache."""
        return self.device.type != "cpu"

    @property
    def chunk_tokens(self) -> int:
        """A CPU is at its full rate by 1,024, and slows once activations outgrow its caches.

        In a pipeline every device waits for the longest step, so there prefills are cut to about a decode's length.
        """
        return 1024 if self.device.type == "cpu" or self.num_devices > 1 else 8192

    @property
    def max_sequences(self) -> int:
        return CPU_SEQUENCES if self.device.type == "cpu" else GPU_SEQUENCES

    @property
    def steps_ahead(self) -> int:
        """In flight besides one for each device. A GPU runs while the host plans; a CPU does one or the other."""
        return 0 if self.device.type == "cpu" else 1

    @property
    def min_overlapped_tokens(self) -> int:
        """About where a GPU's matmuls take as long as reading their weights."""
        return 256

    @property
    def scored_logit_bytes(self) -> int:
        """In one step, whatever the vocabulary and however long the texts that are scored."""
        return (128 if self.device.type == "cpu" else 1024) << 20

    def weight_config(self, name: DtypeName) -> WeightConfig:
        is_fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        fastest = torch.bfloat16 if is_fast else torch.float32
        if name == "int8" or name == "fp8":
            return WeightConfig(self.device, fastest, name, self.num_devices)
        if name == "int16":
            return WeightConfig(self.device, torch.float32, None, self.num_devices, is_int16=True)
        if name == "auto":
            return WeightConfig(
                self.device, fastest, None, self.num_devices, is_auto=True, is_int16=self.device.type == "cpu"
            )
        return WeightConfig(self.device, getattr(torch, name), None, self.num_devices)

    def free_bytes(self) -> int:
        """What this actor may still take, on its fullest device. Call it with the weights loaded."""
        if self.device.type == "cpu":
            return int(free_host_bytes() * self.memory_share)
        self.release_memory()
        return min(
            min(free, int(total * self.memory_share) - torch.cuda.memory_reserved(number))
            for number, (free, total) in enumerate(map(torch.cuda.mem_get_info, range(self.num_devices)))
        )

    def release_memory(self) -> None:
        if self.device.type == "cuda":
            gc.collect()
            release_cached_memory()

    def peak_bytes(self, action: Callable[[], None]) -> int:
        """The most that the action takes on any of the GPUs."""
        self.release_memory()
        before = [torch.cuda.memory_reserved(number) for number in range(self.num_devices)]
        for number in range(self.num_devices):
            torch.cuda.reset_peak_memory_stats(number)
        action()
        return max(torch.cuda.max_memory_reserved(number) - held for number, held in enumerate(before))
