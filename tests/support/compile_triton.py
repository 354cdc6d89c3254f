"""Compiles Triton kernels for a GPU that is not here, just as their real launches would.

    def launch_my_kernels(architecture):  # at the top level of a module
        my_wrapper(torch.empty(8, 4096, dtype=torch.bfloat16))  # CPU tensors of real sizes; nothing is run

    @pytest.mark.parametrize("architecture", [80, 90])
    def test_they_compile(architecture):
        assert check_compiles(launch_my_kernels, architecture).keys() == {"my_kernel"}

`python -m tests.support.compile_triton MODULE FUNCTION 90` prints each kernel's use of registers and memory.
"""

import importlib
import json
import os
import re
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from subprocess import run
from types import SimpleNamespace
from unittest import mock

from packaging.version import Version

MAX_SHARED_BYTES = 99 << 10  # of sm_86 and sm_89, the least of any card since Ampere
# Triton 3.6, which comes with torch 2.11, spills a few registers in three kernels.
MAX_SPILLED_BYTES = 0 if Version(version("triton")) >= Version("3.9") else 16


def check_compiles(launch, architecture):
    """Fails on a spill, or too much shared memory. Returns how many versions of each kernel were compiled."""
    # A process of its own, because Triton chooses between its interpreter and its compiler on import.
    command = [sys.executable, "-m", __name__, launch.__module__, launch.__name__, str(architecture)]
    result = run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert kernels, "nothing was launched"
    for kernel in kernels:
        assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES, kernel
    return Counter(kernel["name"] for kernel in kernels)


def _compile_launches(module, function, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    absent_gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(absent_gpu)
    launch, seen = JITFunction.run, set()

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            constants = {name: value for name, value in options.items() if isinstance(value, int | float | str)}
            print(json.dumps(_resources(compiled, triton.knobs.nvidia.cuobjdump.path) | {"constants": constants}))

    with mock.patch.object(JITFunction, "run", compile_only):
        getattr(importlib.import_module(module), function)(architecture)


def _resources(compiled, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        report = run([cuobjdump, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", report)}
    return {
        "name": compiled.name,
        "registers": usage["REG"],
        "spilled_bytes": usage["STACK"] + usage["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache)
        _compile_launches(sys.argv[1], sys.argv[2], int(sys.argv[3]))
