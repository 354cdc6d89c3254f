"""Checks and times shardgen on this machine's GPU, and writes one Markdown file: `make gpu-check`.

Each stage is a process of its own with a time limit, so a failure, a crash or a hang costs only that stage.
This process never imports torch, so it holds no GPU memory. Nothing needs the network.
"""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "triton", "transformers", "accelerate", "numpy", "vllm")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each of many processes compiles torch and transformers again
}
ASK_TORCH = """
import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps(gpu and [f"{gpu.name} (sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda})", gpu.total_memory]))
"""
GPU_TESTS = "(gpu or triton) and not (triton_compile or simulated_gpu or download)"
SMALL_TESTS = "tests/workers/kernels/test_experts.py"  # Triton's interpreter would take many minutes for all
TABLE = ("model", "path", "kernels", "dtype", "mean error", "largest error", "batch invariant")
MAX_WORKERS, GPU_BYTES_PER_WORKER = 16, 2 << 30
UNTIMED_SHARE = 0.6  # of the time limit, if the benchmark follows
TEST_SECONDS = 200
SHOWN_CHARACTERS = 4000


class StageName(StrEnum):
    DOCTOR = "doctor"
    TESTS = "tests"
    FAMILIES = "families"
    COUNTS = "counts"
    BENCHMARK = "benchmark"


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int


class Stage:
    """A Python process, and its section of the report."""

    def __init__(self, name: str, arguments: list[str], folder: Path, *, prints_markdown: bool = False) -> None:
        self.name, self.status, self.seconds = name, "not run", 0.0
        self._arguments, self._prints_markdown = arguments, prints_markdown
        self._stdout, self._stderr = folder / f"{name}.out", folder / f"{name}.err"

    def start(self, environment: dict[str, str]) -> None:
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, *self._arguments],
                cwd=ROOT,
                env=os.environ | ENVIRONMENT | environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.status, self._start = "running", time.monotonic()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def stop(self, reason: str) -> None:
        """Ends the process and all that it started. `reason` is the status if it was still running."""
        code = self._process.poll()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process inside a hung driver call may never go
            self._process.wait(10)
        self.status = "passed" if code == 0 else f"FAILED: {reason if code is None else f'exit status {code}'}"
        self.seconds = time.monotonic() - self._start

    def section(self) -> list[str]:
        output = self._stdout.read_text(errors="replace")
        errors = "" if self.status == "passed" else self._stderr.read_text(errors="replace")
        return [output.strip() if self._prints_markdown else _block(output), _block(_shortened(errors))]


class PytestStage(Stage):
    def __init__(self, name: str, selection: list[str], workers: int, folder: Path) -> None:
        self._log = folder / f"{name}.jsonl"
        self._log.touch()
        options = [
            *("-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"),
            *("-p", "tests.support.result_log", f"--result-log={self._log}", f"--basetemp={folder / name}"),
            *("-n", str(workers), "--dist=load", "--maxschedchunk=1", "--max-worker-restart=100"),
            *(f"--timeout={TEST_SECONDS}", "-o", f"faulthandler_timeout={TEST_SECONDS + 10}"),
        ]
        super().__init__(name, ["-m", "pytest", *options, *selection], folder)

    def section(self) -> list[str]:
        results: dict[str, dict[str, Any]] = {}
        for line in self._log.read_text().split("\n")[:-1]:  # what follows the last newline is unfinished
            result = json.loads(line)
            # A test has a second result if its teardown fails or ends its worker. The first failure says the most.
            if results.get(result["test"], {}).get("outcome") != "failed":
                results[result["test"]] = result
        outcomes = Counter(result["outcome"] for result in results.values())
        parts = [", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "No test finished"]
        if results:
            slowest = max(results.values(), key=lambda result: result["seconds"])
            parts[0] += f". The slowest took {slowest['seconds']:.0f} s: `{slowest['test']}`."
        rows = [
            [*(result["properties"].get(column, "") for column in TABLE), result["outcome"]]
            for result in results.values()
            if "model" in result["properties"]
        ]
        if rows:
            parts.append("Errors are those of each answer token's log-probability, against transformers in float32.")
            parts.append(_table([*TABLE, "result"], sorted(rows)))
        for test, result in results.items():
            if result["outcome"] == "failed":
                parts += [f"### Failed: `{test}`", _block(_shortened(result["failure"]))]
        if self.status != "passed":
            logs = (path.read_text(errors="replace") for path in (self._stdout, self._stderr))
            parts += ["### The end of pytest's output", *(_block(log[-SHOWN_CHARACTERS:]) for log in logs)]
        return parts


def main(
    stage: Annotated[list[StageName] | None, typer.Option(help="Run only these stages. May be repeated.")] = None,
    shape: Annotated[str | None, typer.Option(help="The benchmark's model: 8b on a GPU, and else tiny.")] = None,
    engine: Annotated[
        list[str] | None, typer.Option(help="The benchmark's engines: shardgen, and vllm if it is installed.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, help="The time limit for all stages together.")] = 560,
    out: Annotated[Path, typer.Option(help="The report, which is rewritten after each stage.")] = Path(
        "out/gpu-check.md"
    ),
) -> None:
    """Exits with status 1 if any stage fails. Without a GPU it runs at tiny sizes on the CPU."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages are stopped too
    start, gpu, names = time.monotonic(), _find_gpu(), set(stage or StageName)
    introduction = _introduction(gpu)
    print(introduction[0], flush=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        untimed = [each for each in _untimed_stages(gpu, names, Path(folder)) if each.name in names]
        timed = [_benchmark(gpu, shape, engine, Path(folder))] if StageName.BENCHMARK in names else []

        def write_report() -> None:
            out.write_text(_report(introduction, untimed + timed))

        untimed_seconds = seconds * (UNTIMED_SHARE if timed else 1)
        run_side_by_side(untimed, {"OMP_NUM_THREADS": "1"}, start + untimed_seconds, write_report)
        run_side_by_side(timed, {}, start + seconds, write_report)
    print(f"Wrote {out} after {time.monotonic() - start:.0f} s.")
    if any(each.status != "passed" for each in untimed + timed):
        raise typer.Exit(1)


def run_side_by_side(
    stages: list[Stage], environment: dict[str, str], deadline: float, on_change: Callable[[], None]
) -> None:
    try:
        for stage in stages:
            stage.start(environment)
        on_change()
        while running := [stage for stage in stages if stage.status == "running"]:
            time.sleep(0.2)
            for stage in running:
                if stage.has_exited or time.monotonic() > deadline:
                    stage.stop("stopped at the time limit")
                    print(f"{stage.name}: {stage.status} ({stage.seconds:.0f} s)", flush=True)
                    on_change()
    finally:
        for stage in stages:
            if stage.status == "running":
                stage.stop("interrupted")
        on_change()


def _find_gpu() -> Gpu | None:
    try:
        answer = subprocess.run([sys.executable, "-c", ASK_TORCH], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        sys.exit("error: torch did not answer within two minutes whether there is a GPU; check `nvidia-smi`")
    if answer.returncode:
        sys.exit(f"error: {sys.executable} cannot use torch; `shardgen doctor` says more:\n{answer.stderr[-500:]}")
    found = json.loads(answer.stdout.splitlines()[-1])
    return Gpu(*found) if found else None


def _untimed_stages(gpu: Gpu | None, names: set[StageName], folder: Path) -> list[Stage]:
    if gpu:
        # Compiling Triton kernels on the CPU takes most of the time. One stage ends first, so they overlap a little.
        sharers = max(len(names & {StageName.TESTS, StageName.FAMILIES}), 1)
        cores = min(_cores(), MAX_WORKERS) * (1 if sharers == 1 else 2 / 3)
        workers = max(int(min(cores, gpu.total_bytes / GPU_BYTES_PER_WORKER / sharers)), 1)
        tests, families = ["-m", GPU_TESTS, *_files_with_gpu_tests()], ["-m", "gpu", "tests/gpu"]
    else:
        workers, tests, families = 1, ["-m", GPU_TESTS, SMALL_TESTS], ["-m", "not gpu", "tests/gpu"]
    return [
        Stage(StageName.DOCTOR, ["-m", "shardgen", "doctor"], folder),
        PytestStage(StageName.TESTS, tests, workers, folder),
        PytestStage(StageName.FAMILIES, families, workers, folder),
        Stage(StageName.COUNTS, ["-m", "benchmarks.counts"], folder, prints_markdown=True),
    ]


def _files_with_gpu_tests() -> list[str]:
    """Only these are collected, since other tests import packages that a GPU machine may lack."""
    paths = (path for folder in ("workers", "cachelib") for path in (ROOT / "tests" / folder).rglob("test_*.py"))
    pattern = re.compile(r"mark\.gpu|triton|kernels\.gpu", re.IGNORECASE)
    return sorted(str(path.relative_to(ROOT)) for path in paths if pattern.search(path.read_text()))


def _benchmark(gpu: Gpu | None, shape: str | None, engines: list[str] | None, folder: Path) -> Stage:
    engines = engines or (["shardgen", "vllm"] if gpu and _version("vllm") else ["shardgen"])
    options = [f"--shape={shape or ('8b' if gpu else 'tiny')}", *(f"--engine={name}" for name in engines)]
    return Stage(StageName.BENCHMARK, ["-m", "benchmarks.gpu", *options, *([] if gpu else ["--scale=0.05"])], folder)


def _introduction(gpu: Gpu | None) -> list[str]:
    machine = "**No GPU was found. This ran at tiny sizes on the CPU, and says nothing about any GPU.**"
    if gpu:
        machine = f"On {gpu.name}, with {gpu.total_bytes / (1 << 30):.0f} GiB."
    versions = [
        ["Date", f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"],
        ["Commit", _commit()],
        ["Python", f"{platform.python_version()} on {platform.platform()}, {_cores()} cores"],
        *([package, _version(package) or "not installed"] for package in PACKAGES),
    ]
    return [machine, _table(["", "Version"], versions)]


def _report(introduction: list[str], stages: list[Stage]) -> str:
    summary = [[stage.name, stage.status, f"{stage.seconds:.0f}"] for stage in stages]
    parts = ["# GPU check", *introduction, _table(["Stage", "Result", "Seconds"], summary)]
    for stage in stages:
        if stage.status not in ("not run", "running"):
            parts += [f"## {stage.name.capitalize()}", *stage.section()]
    return "\n\n".join(filter(None, parts)) + "\n"


def _cores() -> int:
    return len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count() or 1


def _commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, text=True).strip()
    return "unknown"


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _block(text: str) -> str:
    return f"````\n{text.rstrip()}\n````" if text.strip() else ""


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


if __name__ == "__main__":
    typer.run(main)
