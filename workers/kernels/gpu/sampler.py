"""Launches the kernels of `sampler_kernels.py`. Importing this module does not import Triton."""

import importlib.util

import torch

from cachelib.transfer import upload
from workers.kernels.interface import KernelsUnavailableError
from workers.kernels.sampler import GROUP_SIZE, SamplingBatch, check_draws, stage_draws

# The leading bits that a score can have set once it is widened to float32. A bisection makes a pass for each.
SCORE_BITS = {torch.bfloat16: 16, torch.float16: 19}
NUM_WARPS = 8


class TritonSampler:
    name = "triton"

    def __init__(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise KernelsUnavailableError("Triton is not installed")
        from workers.kernels.gpu import sampler_kernels

        self._kernels = sampler_kernels

    def sample(self, scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
        check_draws(batch, scores)
        tokens = scores.new_empty(len(batch), dtype=torch.long)
        if not len(batch):
            return tokens
        vocabulary = scores.shape[1]
        group_masses = scores.new_empty(len(batch), -(-vocabulary // GROUP_SIZE), dtype=torch.float32)
        with torch.cuda.device_of(scores):  # Triton launches on the current device
            self._kernels.sample[(len(batch),)](
                scores,
                scores.stride(0),
                vocabulary,
                upload(stage_draws(batch), scores.device),
                batch.masks.shape[1],
                group_masses,
                tokens,
                SCORE_BITS=SCORE_BITS.get(scores.dtype, 32),
                num_warps=NUM_WARPS,
                maxnreg=168,  # left to itself, the assembler may spill to stay within 128
            )
        return tokens

    def log_totals(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = logits.contiguous()
        num_rows, vocabulary = logits.shape
        highest, log_totals = (logits.new_empty(num_rows, dtype=torch.float32) for _ in range(2))
        if num_rows:
            with torch.cuda.device_of(logits):
                launch = self._kernels.log_totals[(num_rows,)]
                launch(logits, logits.stride(0), vocabulary, highest, log_totals, num_warps=NUM_WARPS)
        return highest, log_totals
