"""The device that an engine runs on, and the sizes that suit it."""

import ctypes
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from workers.messages import DtypeName

# The rest is for activations, logits and, on a CPU, the other processes.
CACHE_SHARE_OF_FREE = {"cpu": 0.5, "cuda": 0.8}
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    memory_share: float = 1.0  # of the GPU or the node, where actors share one

    @property
    def chunk_tokens(self) -> int:
        """A CPU is at its full rate by here, and slows once activations outgrow its caches."""
        return 1024 if self.device.type == "cpu" else 8192

    @property
    def max_sequences(self) -> int:
        return 128 if self.device.type == "cpu" else 512

    @property
    def scored_logit_bytes(self) -> int:
        """In one step, whatever the vocabulary and however long the texts that are scored."""
        return (128 if self.device.type == "cpu" else 1024) << 20

    def dtype(self, name: DtypeName) -> torch.dtype:
        if name == "auto":
            is_fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if is_fast else torch.float32
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]

    def free_bytes(self) -> int:
        """What this actor may still take. Call it with the weights loaded."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(self.device)
            return min(free, int(total * self.memory_share) - torch.cuda.memory_reserved(self.device))
        return int(min(psutil.virtual_memory().available, _container_free_bytes()) * self.memory_share)

    def default_cache_bytes(self) -> int:
        return int(self.free_bytes() * CACHE_SHARE_OF_FREE[self.device.type])


def keep_freed_memory() -> None:
    """By default glibc returns a step's activations to the system, and the next step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 512), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


def _container_free_bytes() -> float:
    """psutil reports the host's memory; a container is killed at its own limit."""
    for limit, statistics, used in (
        ("memory.max", "memory.stat", "anon"),  # cgroup v2
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),  # v1
    ):
        try:
            counts = dict(line.split() for line in (CGROUP / statistics).read_text().splitlines())
            return int((CGROUP / limit).read_text()) - int(counts[used])
        except (OSError, KeyError, ValueError):  # another version, or the limit is "max"
            continue
    return float("inf")
