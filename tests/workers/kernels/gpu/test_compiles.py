"""Every kernel compiles at real shapes, without spills and within a small GPU's shared memory."""

import os
from collections import Counter

import pytest

from tests.support.compile_triton import OLDEST_TRITON, compiled_kernels
from tests.support.real_shapes import CASES

ARCHITECTURES = [80, 89, 90, 100]
MAX_SHARED_BYTES = 99 << 10  # of sm_86 and sm_89, the least of any GPU since Ampere
# A kernel that is compiled again for another batch size would stall a job. These have one for each tile and shape.
MAX_VERSIONS = {"multiply_tiles": 2, "multiply_quantized": 6, "multiply_by_experts": 2, "store_heads": 2}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("triton_folder", [OLDEST_TRITON, None], ids=["oldest", "installed"])
def test_the_kernels_compile_once_and_do_not_spill(triton_folder, architecture):
    if triton_folder and not triton_folder.exists():
        pytest.skip("`make install` provides the oldest Triton")
    cases = list(CASES)
    if not os.environ.get("COMPILE_ALL"):  # for half the time, the two Tritons take the cases in turn
        cases = cases[(ARCHITECTURES.index(architecture) + bool(triton_folder)) % 2 :: 2]
    kernels = compiled_kernels(architecture, cases, triton_folder)
    assert {kernel["case"] for kernel in kernels} == set(cases)
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["shared_bytes"] > MAX_SHARED_BYTES] == []
    versions = Counter((kernel["case"], kernel["name"]) for kernel in kernels)
    assert [(case, name) for (case, name), count in versions.items() if count > MAX_VERSIONS.get(name, 1)] == []
