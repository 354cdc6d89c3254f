"""A pytest plugin that writes each result to a JSON Lines file at once, so that a killed run loses none."""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--result-log", type=Path, required=True)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # pytest-xdist's controller sees every worker's results
        config.pluginmanager.register(ResultLog(config.option.result_log))


class ResultLog:
    def __init__(self, path):
        self._path = path

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def _write(self, report):
        result = {
            "test": report.nodeid,
            "outcome": report.outcome,
            "seconds": getattr(report, "duration", 0),
            "properties": dict(getattr(report, "user_properties", ())),
            "failure": report.longreprtext if report.failed else "",
        }
        with self._path.open("a") as file:
            print(json.dumps(result), file=file)
