"""Every kernel compiles at real shapes, without spills and within a small GPU's shared memory."""

import os
from collections import Counter

import pytest

from tests.support.compile_triton import OLDEST_TRITON, compiled_kernels
from tests.support.real_shapes import CASES

ARCHITECTURES = [80, 89, 90, 100]
MAX_SHARED_BYTES = 99 << 10  # of sm_86 and sm_89, the least of any GPU since Ampere
# A kernel that is compiled again for another batch size would stall a job. These have one for each tile and shape.
MAX_VERSIONS = {
    "multiply_tiles": 2,
    "multiply_quantized": 6,
    "multiply_by_experts": 2,
    "store_heads": 2,
    "rotate_runs": 2,
}
# Together these launch every kernel. The other cases vary their shapes and formats.
MAIN_CASES = [
    "llama",
    "gpt_oss",
    "int4_cache",
    "bfloat16",
    "fp8",
    "fp8_blocks",
    "awq",
    "experts",
    "delta_net",
    "sampler",
]
TRITONS = {"oldest": OLDEST_TRITON, "installed": None}


def builds():
    """By default each GPU gets one Triton and the main cases, and each other case meets both Tritons."""
    if os.environ.get("COMPILE_ALL"):
        return [(triton, architecture, list(CASES)) for triton in TRITONS for architecture in ARCHITECTURES]
    others = [case for case in CASES if case not in MAIN_CASES]
    turns = [("oldest", 80, 0), ("installed", 90, 0), ("installed", 89, 1), ("oldest", 100, 1)]
    return [(triton, architecture, MAIN_CASES + others[turn::2]) for triton, architecture, turn in turns]


@pytest.mark.parametrize(
    ("triton", "architecture", "cases"), [pytest.param(*build, id=f"{build[0]}-{build[1]}") for build in builds()]
)
def test_the_kernels_compile_once_and_do_not_spill(triton, architecture, cases):
    if (triton_folder := TRITONS[triton]) and not triton_folder.exists():
        pytest.skip("`make install` provides the oldest Triton")
    kernels = compiled_kernels(architecture, cases, triton_folder)
    assert {kernel["case"] for kernel in kernels} == set(cases)
    assert {kernel["name"] for kernel in kernels if kernel["case"] in MAIN_CASES} == {one["name"] for one in kernels}
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["shared_bytes"] > MAX_SHARED_BYTES] == []
    versions = Counter((kernel["case"], kernel["name"]) for kernel in kernels)
    assert [(case, name) for (case, name), count in versions.items() if count > MAX_VERSIONS.get(name, 1)] == []
