"""`shardgen doctor`: what a bug report needs to know about this machine. It starts no Ray, and loads no model.

torch is imported only inside steps that may fail, since a broken install is among the things to report.
"""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from importlib import metadata

from pipeline.errors import first_line

PACKAGES = ("transformers", "triton", "ray")
COMMAND_SECONDS = 30


def run_doctor(write: Callable[[str], None]) -> bool:
    """Whether every check passed. Lines are written as they come, so a crash shows how far it got."""
    facts: dict[str, Callable[[], str]] = {
        "shardgen": partial(_version, "shardgen"),
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "torch": _torch_build,
        **{package: partial(_version, package) for package in PACKAGES},
        "RAY_ADDRESS": _ray_address,
        "CPU": _cpu,
        "C compiler": _compiler,
        "NVIDIA driver": _driver,
        "GPUs": _gpus,
        "GPU kernels": _gpu_kernels,
        "CUDA_VISIBLE_DEVICES": lambda: os.environ.get("CUDA_VISIBLE_DEVICES", "not set"),
    }
    for name, find in facts.items():
        try:
            write(f"{name}: {find()}")
        except Exception as error:
            write(f"{name}: unknown ({first_line(error)})")

    write("\nSelf-checks:")
    try:
        from workers.checks.doctor import self_checks

        passed = [_run_check(name, check, write) for name, check in self_checks().items()]
    except Exception as error:
        write(f"  loading the kernels: FAILED: {_one_line(error)}")
        return False
    return all(passed)


def _run_check(name: str, check: Callable[[], None], write: Callable[[str], None]) -> bool:
    try:
        check()
    except Exception as error:  # a compiler or a driver can fail in any way
        write(f"  {name}: FAILED: {_one_line(error)}")
        return False
    write(f"  {name}: ok")
    return True


def _one_line(error: Exception) -> str:
    """All of it: a compiler gives its reason last."""
    return " ".join(str(error).split()) or type(error).__name__


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _torch_build() -> str:
    import torch

    if torch.version.hip:
        return f"{torch.__version__}, built for ROCm {torch.version.hip}"
    return f"{torch.__version__}, built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPUs only'}"


def _ray_address() -> str:
    """It may lack a scheme, so this hides more than `without_credentials` would."""
    address = os.environ.get("RAY_ADDRESS") or "not set"
    address = re.sub(r"\?[^@]*=.*", "?***", address)
    return re.sub(r"^(\w+://)?.*@", r"\1***@", address)


def _cpu() -> str:
    import torch

    return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} threads"


def _compiler() -> str:
    from workers.kernels.cpu.library import compiler_command

    return _output_of(*compiler_command(), "--version")[0]


def _driver() -> str:
    from workers.device import driver_cuda_version

    if (cuda := driver_cuda_version()) is None:
        return "none"
    versions = _ask_nvidia_smi("driver_version") or ["present"]
    return f"{versions[0]}, for CUDA up to {cuda[0]}.{cuda[1]}"


def _gpus() -> str:
    """nvidia-smi sees them even when torch cannot."""
    if gpus := _ask_nvidia_smi("name,memory.total"):
        return "; ".join(gpus)
    import torch

    return "; ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none"


def _gpu_kernels() -> str:
    import torch

    from workers.device import cuda_problem, triton_problem

    if cuda_problem():
        return "none"
    problem = triton_problem(torch.device("cuda", 0))
    return f"plain torch, because {problem}" if problem else "Triton"


def _ask_nvidia_smi(fields: str) -> list[str]:
    """A line for each GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    return _output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")


def _output_of(*command: str) -> list[str]:
    result = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_SECONDS, check=False)
    if result.returncode:
        raise OSError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout.splitlines()
