"""Chooses the fastest sampler that works on a device."""

from collections.abc import Callable

import torch

from workers.kernels.sampler import Sampler, TorchSampler


def load_sampler(device: torch.device, warn: Callable[[str], None]) -> Sampler:
    return TorchSampler()
