"""What kind of card a device is."""

from functools import cache

import torch

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Triton's interpreter, on a CPU, has every feature."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else HOPPER


def has_wide_tensor_cores(device: torch.device) -> bool:
    """Those of data-centre cards since Hopper take 64 rows at a time, and read them from shared memory."""
    return capability(device)[0] in (9, 10)
