"""Compiles the kernels for a GPU that is not here, just as the launches of `real_shapes.py` would.

`python -m tests.support.compile_triton 90 [CASE ...]` prints each kernel's use of registers and memory.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from subprocess import run
from types import SimpleNamespace
from unittest import mock

# `make install` puts the Triton of the oldest supported torch here. The environment's own is that of the newest.
OLDEST_TRITON = Path(sys.prefix) / "oldest-triton"


def compiled_kernels(architecture, cases, triton_folder=None):
    """A dictionary for each version of a kernel that these cases compile."""
    # A process of its own, because Triton chooses between its interpreter and its compiler on import.
    command = [sys.executable, "-m", __name__, str(architecture), *cases]
    paths = [*filter(None, [triton_folder, os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        result = run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def main(architecture, cases):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from tests.support.real_shapes import CASES

    absent_gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(absent_gpu)
    launch, versions = JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        versions[compiled.hash] = compiled

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("workers.device.capability", return_value=divmod(architecture, 10)),
    ):
        for case in cases or CASES:
            versions.clear()
            CASES[case]()
            for compiled in versions.values():
                usage = _resources(compiled, triton.knobs.nvidia.cuobjdump.path)
                print(json.dumps({"triton": triton.__version__, "case": case} | usage), flush=True)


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
    main(int(sys.argv[1]), sys.argv[2:])
