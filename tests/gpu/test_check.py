"""`make gpu-check` goes on past whatever goes wrong. These tests need no GPU."""

import time

import psutil
import pytest

from benchmarks.gpu_check import PytestStage, Stage, run_side_by_side

HANGS_WITH_A_CHILD = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
TESTS = """
import os

def test_fails(record_property):
    record_property("model", "broken")
    assert 1 + 1 == 3

def test_crashes():
    os._exit(1)

def test_passes(record_property):
    record_property("model", "sound")
    record_property("kernels", "triton")
"""


@pytest.mark.slow
def test_a_failure_a_crash_and_a_hang_cost_only_their_own_stages(tmp_path):
    programs = {
        "fails": "raise ValueError('the reason')",
        "crashes": "import os; os.kill(os.getpid(), 9)",
        "hangs": HANGS_WITH_A_CHILD,
        "passes": "print('fine')",
    }
    stages = [Stage(name, ["-c", program], tmp_path) for name, program in programs.items()]
    run_side_by_side(stages, {}, time.monotonic() + 5, lambda: None)
    assert [stage.status for stage in stages] == [
        "FAILED: exit status 1",
        "FAILED: exit status -9",
        "FAILED: stopped at the time limit",
        "passed",
    ]
    assert "ValueError: the reason" in "".join(stages[0].section())
    child = int((tmp_path / "hangs.out").read_text())
    running = [process.pid for process in psutil.process_iter(["status"]) if process.info["status"] != "zombie"]
    assert child not in running


@pytest.mark.slow
def test_tests_go_on_after_one_ends_its_worker(tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    stage = PytestStage("tests", [f"--rootdir={tmp_path}", str(tmp_path / "test_sample.py")], 1, tmp_path)
    run_side_by_side([stage], {}, time.monotonic() + 300, lambda: None)
    section = "\n".join(stage.section())
    assert stage.status == "FAILED: exit status 1"
    assert "2 failed, 1 passed" in section
    assert "| sound |  | triton |" in section
    assert "### Failed: `test_sample.py::test_crashes`" in section
    assert "assert (1 + 1) == 3" in section
