"""The NEON kernels, cross-compiled and emulated, against this CPU's. `make test-arm` installs what that needs."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from workers.kernels.cpu.library import FLAGS, NATIVE, SOURCES, compiler_command

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
PARTS = ("linear.c", "matmul.c", "pool.c", "softmax_int16.c", "threads.c")


def outputs(program, compiler, emulator=()):
    sources = [Path(__file__).with_name("instruction_sets.c"), *(SOURCES / name for name in PARTS)]
    subprocess.run([*compiler, *FLAGS, f"-I{SOURCES}", *sources, "-o", program, "-lm"], check=True)
    lines = [line.split() for line in subprocess.check_output([*emulator, program], text=True).splitlines()]
    return [np.array([float.fromhex(value) for name, value in lines if name == op]) for op in ("matmul", "attention")]


@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)), reason=f"needs {CROSS_COMPILER} and {EMULATOR}"
)
@pytest.mark.slow
def test_neon_gives_this_cpus_results(tmp_path):
    matmul, attention = outputs(tmp_path / "native", [*compiler_command(), *NATIVE])
    arm_matmul, arm_attention = outputs(tmp_path / "arm", [CROSS_COMPILER, "-static"], [EMULATOR])
    assert len(set(matmul)) > 1000
    assert arm_matmul.tobytes() == matmul.tobytes()
    # The softmax sums floats in the order of a vector's lanes.
    assert attention.std() > 0.1
    np.testing.assert_allclose(arm_attention, attention, atol=2e-4, equal_nan=False)
