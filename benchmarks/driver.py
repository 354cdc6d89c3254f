"""The driver alone, on real Ray with stand-in engines: `python -m benchmarks.driver --help`.

Rows go from JSON Lines through the chat template and the tokenizer to parquet.
"""

import itertools
import json
import os
import random
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.cores import CoreUse
from benchmarks.stand_in_engines import ACTORS_PER_PROCESS, MAX_SEQUENCES, ROWS_PER_SECOND, SLOT_LOGS
from benchmarks.workloads import Data, read_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K, BANKING77 = "openai/gsm8k", "mteb/banking77"
LONG_CHARACTERS = 5500  # of worked problems: about 2,000 tokens
RANKING_QUERY = "SELECT *, row_number() OVER (PARTITION BY id // 4 ORDER BY text) AS rank FROM input ORDER BY hash(id)"
app = typer.Typer(help=__doc__)


@dataclass(frozen=True)
class Texts:
    """Rows take these in turn, after their own number, so that no two rows are equal."""

    texts: list[str]
    max_new_tokens: int
    system: str | None = None


@dataclass(frozen=True)
class Measured:
    rows: int
    rows_computed: int
    prompt_tokens: int
    cpu_seconds: float  # of all threads of the driver's process
    peak_bytes: int
    seconds: float


@app.command()
def cpu(
    workload: str, rows: int = 50_000, replay: bool = False, gsm8k: str = GSM8K, banking77: str = BANKING77
) -> None:
    """The driver's CPU time and memory on `label` or `long`, at ROWS and at ten times as many."""
    texts = _texts(workload, Data(gsm8k, banking77))
    print("| Rows | Prompt tokens a row | Driver's CPU seconds | Rows a CPU second | Peak memory |\n|" + " --- |" * 5)
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            _append(Path(folder, "in", "a.jsonl"), texts, range(count))
            run = measure(Path(folder), texts, "InstantEngine", 1, replay)
        print(
            f"| {count:,} | {run.prompt_tokens / count:,.0f} | {run.cpu_seconds:.1f} | {count / run.cpu_seconds:,.0f} "
            f"| {run.peak_bytes / 1e6:,.0f} MB |",
            flush=True,
        )


@app.command()
def idle(actors: int = 64, processes: int = 64, seconds: int = 60, replay: bool = True, gsm8k: str = GSM8K) -> None:
    """The share of batch slots that stand empty, when actors have an H100's pace on `solve`."""
    if actors % processes:
        raise typer.BadParameter("actors must be a multiple of processes")
    os.environ[ACTORS_PER_PROCESS] = str(actors // processes)
    texts, count = _texts("solve", Data(gsm8k, BANKING77)), round(actors * seconds * ROWS_PER_SECOND)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as logs:
        os.environ[SLOT_LOGS] = logs
        _append(Path(folder, "in", "a.jsonl"), texts, range(count))
        core_use = CoreUse()
        run = measure(Path(folder), texts, "PacedEngine", processes, replay)
        times = np.concatenate([np.fromfile(log) for log in Path(logs).iterdir()]).reshape(-1, 4)
    times = times[np.argsort(times[:, 1])]
    _, first_copies = np.unique(times[:, 0], return_index=True)  # a row that ran twice counts once
    _, arrivals, starts, ends = times[first_copies].T
    print(f"{count:,} rows on {actors} actors in {processes} processes; driver: {run.cpu_seconds:.1f} CPU s")
    for title, until in (("the last row is sent", arrivals.max()), ("the last row is answered", ends.max())):
        span = until - arrivals.min()
        busy = (ends.clip(max=until) - starts.clip(max=until)).sum() / (actors * MAX_SEQUENCES * span)
        print(f"from the first row until {title} ({span:.1f} s): {1 - busy:.1%} of the slots idle")
    cores = core_use.between(arrivals.min(), arrivals.max())
    print("cores in use until the last row is sent:", ", ".join(f"{role} {use:.2f}" for role, use in cores.items()))


@app.command()
def top_up(rows: int = 1_000_000, gsm8k: str = GSM8K, banking77: str = BANKING77) -> None:
    """A first run on `label`, and then runs that find most or all of the rows done."""
    texts = _texts("label", Data(gsm8k, banking77))
    print("| Run | Rows | Computed | Driver's CPU seconds | Peak memory |\n|" + " --- |" * 5)
    with tempfile.TemporaryDirectory() as folder:
        for title, name, numbers in (
            ("First", "a", range(rows)),
            ("1% more, in a new file", "b", range(rows, rows + rows // 100)),
            ("1% more, appended", "a", range(2 * rows, 2 * rows + rows // 100)),
            ("Nothing new", "a", range(0)),
        ):
            _append(Path(folder, "in", f"{name}.jsonl"), texts, numbers)
            run = measure(Path(folder), texts, "InstantEngine", 1, replay=True)
            figures = f"{run.rows:,} | {run.rows_computed:,} | {run.cpu_seconds:.1f} | {run.peak_bytes / 1e6:,.0f} MB"
            print(f"| {title} | {figures} |", flush=True)


@app.command()
def choosing(rows: int = 1_000_000, gsm8k: str = GSM8K) -> None:
    """The driver's memory on `solve`: plain, with a query that ranks and sorts every row, and with a sample."""
    texts = _texts("solve", Data(gsm8k, BANKING77))
    print("| Input | Rows computed | Driver's CPU seconds | Peak memory |\n|" + " --- |" * 4)
    with tempfile.TemporaryDirectory() as folder:
        _append(Path(folder, "in", "a.jsonl"), texts, range(rows))
        for title, keys in (
            ("Plain", {}),
            ("`query`", {"query": RANKING_QUERY}),
            ("`sample`", {"sample": rows // 100}),
            ("Both", {"query": RANKING_QUERY, "sample": rows // 100}),
        ):
            run = measure(Path(folder), texts, "InstantEngine", 1, replay=True, input_keys=keys)
            shutil.rmtree(Path(folder, "out"))
            figures = f"{run.rows_computed:,} | {run.cpu_seconds:.1f} | {run.peak_bytes / 1e6:,.0f} MB"
            print(f"| {title} | {figures} |", flush=True)


def _texts(name: str, data: Data) -> Texts:
    if name == "long":
        worked = [f"{row['question']}\n{row['answer']}" for row in read_rows(data.gsm8k, "test", "main")]
        generator = random.Random(0)
        return Texts(["\n\n".join(generator.sample(worked, 40))[:LONG_CHARACTERS] for _ in range(500)], 48)
    workload = data.workload(name, scale=13)  # nearly all of GSM8K's test set
    first, *_ = workload.conversations[0]
    texts = [conversation[-1]["content"] for conversation in workload.conversations]
    return Texts(texts, workload.max_new_tokens, first["content"] if first["role"] == "system" else None)


def _append(path: Path, texts: Texts, numbers: range) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for number, text in zip(numbers, itertools.cycle(map(json.dumps, texts.texts))):
            file.write(f'{{"id": {number}, "text": {text}}}\n')


def measure(
    project: Path,
    texts: Texts,
    engine: str,
    actors: int,
    replay: bool,
    input_keys: dict[str, Any] | None = None,
    sections: dict[str, Any] | None = None,
) -> Measured:
    settings: dict[str, Any] = {
        "model": {"name": MODEL},
        "input": {"path": project / "in", "id_column": "id", **(input_keys or {})},
        "prompt": {"template": "{{ id }}. {{ text }}", "system": texts.system},
        "decoding": {"max_new_tokens": texts.max_new_tokens},
        "cluster": {"actors": actors, "min_actors": actors, "prompt_workers": 1 if replay else "auto"},
        "output": {"path": project / "out"},
        **(sections or {}),
    }
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": actors})  # they exist only in Ray's accounts
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # so that each run has its own peak
        return process.submit(_run, settings, engine, replay).result()


def _run(settings: dict[str, Any], engine: str, replay: bool) -> Measured:
    """Leaves out imports and Ray's start, which cost the same for any number of rows."""
    from jobs.tasks.registry import make_task
    from pipeline.cluster.connection import connect
    from pipeline.cluster.pool import ActorPool
    from pipeline.cluster.prompt_workers import PromptWorkers
    from pipeline.process import collecting_rarely
    from pipeline.run.driver import run_job
    from pipeline.spec.job import Job

    ActorPool.service = f"benchmarks.stand_in_engines:{engine}"
    if replay:
        PromptWorkers.service = "benchmarks.stand_in_prompts:ReplayedPrompts"
    with connect(), collecting_rarely():
        started = time.process_time()
        summary = run_job(Job(**settings), make_task)
        cpu_seconds = time.process_time() - started
    assert not summary.rows_failed, summary.first_error
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Measured(
        summary.rows, summary.rows_computed, summary.prompt_tokens, cpu_seconds, peak_bytes, summary.seconds
    )


if __name__ == "__main__":
    app()
