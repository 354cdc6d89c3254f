"""A GPU that torch cannot use. torch's build, the driver and the GPU are stand-ins."""

import subprocess
import warnings

import pytest
import torch

from tests.support.commands import invoke
from workers import device, service
from workers.checks import doctor
from workers.protocol.engine import Placement, SetupError


@pytest.fixture
def machine(monkeypatch):
    def pretend(built_for, driver, error=None, warning=None):
        def run_a_kernel():
            if warning:
                warnings.warn(warning, stacklevel=1)
            if error:
                raise RuntimeError(error)

        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(device, "_run_a_kernel", run_a_kernel)
        for module in (device, doctor):
            monkeypatch.setattr(module, "driver_cuda_version", lambda: driver)

    return pretend


@pytest.fixture
def claim():
    """The device of an actor that was given this many GPUs."""
    return lambda gpus: service._claim(Placement(threads=1, gpus=gpus)).device.type


def test_a_driver_that_is_too_old_is_an_error_that_names_both_versions(machine, claim):
    machine("13.0", (12, 4), "CUDA driver initialization failed")
    with pytest.raises(SetupError, match=r"CUDA up to 12\.4.*built for CUDA 13\.0; update the driver, or install"):
        claim(1)
    assert claim(0) == "cpu"


@pytest.mark.parametrize("driver", [None, (12, 2), (13, 0)])
def test_other_causes_are_given_in_torchs_words(machine, driver):
    machine("12.8", driver, "no kernel image is available\nhints for debugging", "This GPU\n  is sm_60.")
    assert device.cuda_problem() == "This GPU is sm_60. no kernel image is available"


def test_a_gpu_that_runs_a_kernel_is_usable_whatever_the_versions(machine, claim):
    machine("13.0", (12, 4), warning="something harmless")
    assert claim(1) == "cuda"


def test_a_cpu_build_still_runs_on_the_cpu(machine, claim):
    machine(None, (12, 4))
    assert claim(1) == "cpu"


@pytest.mark.parametrize(("built_for", "cause"), [(None, "built for CPUs only"), ("13.0", "update the driver")])
def test_doctor_says_why_a_gpu_is_unusable(machine, monkeypatch, tmp_path, built_for, cause):
    machine(built_for, (12, 4), "CUDA driver initialization failed")
    smi = tmp_path / "nvidia-smi"
    smi.write_text('#!/bin/sh\ncase "$1" in *driver*) echo 550.54;; *) echo "NVIDIA L4, 23034 MiB";; esac\n')
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "NVIDIA driver: 550.54, for CUDA up to 12.4\nGPUs: NVIDIA L4, 23034 MiB\n" in result.stdout
    assert cause in result.stdout.partition("torch on the GPU: FAILED")[2]


def test_the_drivers_version_is_read_from_its_library(monkeypatch, tmp_path):
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int *version) { *version = 12040; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", "driver.so"], cwd=tmp_path, check=True)
    monkeypatch.setattr(device, "DRIVER_LIBRARY", str(tmp_path / "driver.so"))
    assert device.driver_cuda_version() == (12, 4)
    monkeypatch.setattr(device, "DRIVER_LIBRARY", str(tmp_path / "absent.so"))
    assert device.driver_cuda_version() is None
