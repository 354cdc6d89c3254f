import platform

import pytest
import torch

from workers.kernels.cpu.library import NATIVE

# Narrower vectors compile to other tile sizes, so they are run too where this CPU can.
TARGETS = {"native": NATIVE}
if platform.machine() == "x86_64":
    TARGETS["sse2"] = ("-march=x86-64",)
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        TARGETS["avx2"] = ("-mavx2", "-mfma")
        TARGETS["avx512"] = ("-march=skylake-avx512",)  # which has no VNNI


@pytest.fixture(params=TARGETS)
def target_flags(request):
    torch.set_num_threads(2)  # so that the kernels' work is shared out
    yield TARGETS[request.param]
    torch.set_num_threads(1)
