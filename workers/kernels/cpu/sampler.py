"""Calls `sampler.c`."""

import torch

from workers.kernels.cpu.library import NATIVE, address, load_library
from workers.kernels.sampler import SamplingBatch, check_draws, stage_draws


class CpuSampler:
    name = "cpu-kernel"

    def __init__(self, target_flags: tuple[str, ...] = NATIVE) -> None:
        self._library = load_library(target_flags)

    def sample(self, scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
        check_draws(batch, scores)
        scores, staged = scores.float(), stage_draws(batch)
        tokens = torch.empty(len(batch), dtype=torch.long)
        draws = staged.ctypes.data, len(batch), batch.masks.shape[1]
        if self._library.sample(*_located(scores), *draws, tokens.data_ptr(), torch.get_num_threads()):
            raise MemoryError("no memory for sampling")
        return tokens

    def log_totals(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = logits.float().contiguous()
        highest, log_totals = logits.new_empty(2, len(logits))
        outputs = address(highest), address(log_totals)
        self._library.log_totals(*_located(logits), len(logits), *outputs, torch.get_num_threads())
        return highest, log_totals


def _located(scores: torch.Tensor) -> tuple[int, int, int]:
    return address(scores), scores.stride(0), scores.shape[1]
