"""The benchmark's simulated GPUs, on a clock that only their own work moves."""

import re

import pytest

from benchmarks import host
from benchmarks.simulated import MODELS, Timeline, simulate
from workers.engine.hardware import Hardware


@pytest.fixture
def steady_host(monkeypatch):
    """Takes 2 ms for each step."""
    launch = Timeline.launch

    def after_planning(timeline, device, seconds):
        if device == 0:
            timeline.wait_until(timeline.now + 0.002)
        launch(timeline, device, seconds)

    monkeypatch.setattr(Timeline, "host_seconds", 0)
    monkeypatch.setattr(Timeline, "launch", after_planning)


def least_busy_share(model):
    timeline = simulate("solve", MODELS[model])
    return min(timeline.busy_seconds) / timeline.now


@pytest.mark.usefixtures("steady_host")
def test_a_second_step_in_flight_hides_the_host(monkeypatch):
    assert least_busy_share("8B") > 0.99
    monkeypatch.setattr(Hardware, "steps_ahead", 0)
    assert least_busy_share("8B") < 0.9


@pytest.mark.usefixtures("steady_host")
def test_all_gpus_of_a_split_model_work_at_once():
    assert least_busy_share("70B") > 0.85


def test_the_benchmark_prints_a_line_for_each_workload(capsys, monkeypatch):
    monkeypatch.setattr(host, "MODELS", {"8B": MODELS["8B"]})
    host.main(scale=0.02)
    lines = re.findall(r"^(\w+): host \d+\.\d+ s$", capsys.readouterr().out, re.MULTILINE)
    assert lines == ["label", "solve", "sample", "long"]
