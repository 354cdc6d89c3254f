import sys

import pytest
import torch

from tests.support.commands import invoke
from workers.checks import doctor
from workers.kernels.cpu.sampler import CpuSampler
from workers.kernels.interface import KernelsUnavailableError


def test_doctor_describes_the_machine_and_checks_its_kernels():
    result = invoke("doctor")
    assert result.exit_code == 0, result.stdout
    facts, checks = (
        dict(line.strip().split(": ", 1) for line in part.splitlines())
        for part in result.stdout.split("\nSelf-checks:\n")
    )
    assert facts["torch"].startswith(torch.__version__)
    assert facts.keys() >= {
        "shardgen",
        "Python",
        "transformers",
        "triton",
        "ray",
        "C compiler",
        "NVIDIA driver",
        "GPUs",
    }
    assert not [value for value in facts.values() if value.startswith("unknown")]
    assert {checks[f"{name} on cpu"] for name in ("attention", "norm", "sampler", "gated delta net")} == {"ok"}


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("head.invalid:6379", "head.invalid:6379"),
        ("ann:se/c@ret@head.invalid:6379", "***@head.invalid:6379"),
        ("ray://secret@head.invalid:10001?token=secret", "ray://***@head.invalid:10001?***"),
    ],
)
def test_doctor_hides_credentials(monkeypatch, address, shown):
    monkeypatch.setattr(doctor, "self_checks", dict)
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert f"RAY_ADDRESS: {shown}\n" in invoke("doctor").stdout


def test_a_wrong_kernel_fails_its_own_check(monkeypatch):
    monkeypatch.setattr(CpuSampler, "sample", lambda self, scores, batch: torch.zeros(len(batch), dtype=torch.long))
    result = invoke("doctor")
    assert result.exit_code == 1
    assert result.stdout.count("FAILED") == 1
    assert "sampler on cpu: FAILED: the cpu-kernel sampler picks wrong tokens" in result.stdout


def test_a_broken_install_is_reported_without_a_traceback(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    for module in ("torch", "workers.checks.doctor"):
        monkeypatch.setitem(sys.modules, module, None)
    result = invoke("doctor")
    assert result.exit_code == 1
    for expected in ("torch: unknown (", "C compiler: unknown (", "loading the kernels: FAILED"):
        assert expected in result.stdout


def test_kernels_that_cannot_be_built_are_one_failure(monkeypatch):
    def refuse():
        raise KernelsUnavailableError("no C compiler")

    monkeypatch.setattr(doctor, "CpuKernels", refuse)
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "kernels on cpu: FAILED: no C compiler" in result.stdout
