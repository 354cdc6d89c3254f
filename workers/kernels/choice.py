"""Chooses the fastest sampler that gives the reference's answers on a device."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from workers.kernels.cpu.sampler import CpuSampler
from workers.kernels.gpu.sampler import TritonSampler
from workers.kernels.interface import KernelsUnavailableError
from workers.kernels.sampler import NO_MASK, Sampler, SamplingBatch, TorchSampler

SAMPLER_KERNELS: dict[str, Callable[[], Sampler]] = {"cpu": CpuSampler, "cuda": TritonSampler}
CHECK_VOCABULARY = 5008  # more than a tile, not whole groups, and a multiple of 16 as most vocabularies are
CHECK_DRAWS = (  # row, temperature, top-k, top-p, min-p, mask
    (0, 0.0, 0, 1.0, 0.0, NO_MASK),
    (1, 0.0, 0, 1.0, 0.0, 1),
    (0, 2.0, 0, 1.0, 0.0, NO_MASK),
    (1, 3.0, 9, 1.0, 0.0, NO_MASK),
    (0, 2.0, 0, 0.2, 0.0, NO_MASK),
    (1, 3.0, 0, 1.0, 0.3, NO_MASK),
    (0, 2.5, 300, 0.5, 0.01, 0),
    (2, 1.0, 0, 1.0, 0.0, NO_MASK),  # the row with a NaN
)


def load_sampler(device: torch.device, warn: Callable[[str], None]) -> Sampler:
    if device.type not in SAMPLER_KERNELS:
        return TorchSampler()
    found = _checked_kernel(device)
    if isinstance(found, str):
        warn(f"tokens are sampled in plain torch, because a faster way failed: {found}")
        return TorchSampler()
    return found


def check_sampler(sampler: Sampler, device: torch.device) -> None:
    """Raises KernelsUnavailableError unless the sampler agrees with the reference, which runs on the CPU."""
    scores, batch = _check_inputs()
    reference = TorchSampler()
    # Triton compiles a kernel for each dtype; C reads only float32.
    dtypes = [torch.float32] if device.type == "cpu" else [torch.float32, torch.bfloat16, torch.float16]
    for rounded in map(scores.to, dtypes):
        on_device = rounded.to(device)
        if not torch.equal(sampler.sample(on_device, batch).cpu(), reference.sample(rounded, batch)):
            raise KernelsUnavailableError(f"the {sampler.name} sampler picks wrong tokens in {rounded.dtype}")
        found, expected = torch.stack(sampler.log_totals(on_device)), torch.stack(reference.log_totals(rounded))
        if not torch.allclose(found.cpu(), expected, atol=1e-4, equal_nan=True):
            raise KernelsUnavailableError(f"the {sampler.name} sampler sums probabilities wrongly in {rounded.dtype}")


@functools.cache
def _checked_kernel(device: torch.device) -> Sampler | str:
    """The device's sampler kernel, or what is wrong with it."""
    try:
        sampler = SAMPLER_KERNELS[device.type]()
        check_sampler(sampler, device)
    except Exception as error:  # a compiler can fail in any way
        return str(error) or type(error).__name__
    return sampler


def _check_inputs() -> tuple[torch.Tensor, SamplingBatch]:
    random = np.random.default_rng(0)
    scores = 2 * torch.from_numpy(random.standard_normal((3, CHECK_VOCABULARY), np.float32))
    scores[2, 4100] = torch.nan
    rows, temperatures, top_ks, top_ps, min_ps, mask_rows = map(np.array, zip(*CHECK_DRAWS, strict=True))
    batch = SamplingBatch(
        rows=rows,
        temperatures=temperatures.astype(np.float32),
        top_ks=top_ks,
        top_ps=top_ps,
        min_ps=min_ps,
        noise_keys=random.integers(2**64, size=len(rows), dtype=np.uint64),
        positions=np.arange(len(rows)),
        mask_rows=mask_rows,
        masks=random.integers(2**32, size=(2, -(-CHECK_VOCABULARY // 32)), dtype=np.uint32),
    )
    return scores, batch
