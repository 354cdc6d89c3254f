"""The pipeline alone, with an engine that answers at once: `python -m benchmarks.driver --help`."""

import gc
import json
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import typer

from workers.messages import EngineInfo, Report, Request, Result, Sample

WORDS = ("card", "payment", "refund", "transfer", "account", "pending", "declined", "fee", "late", "my", "the", "why")
ANSWER = Sample("The customer asks about a payment that has not arrived.", list(range(1000, 1012)), "stop")


class InstantEngine:
    def __init__(self, *_: object) -> None:
        self._steps = 0
        gc.freeze()  # as the real service does

    def ready(self) -> EngineInfo:
        return EngineInfo("cpu", "float32", 1, "none", "none", 8192, 512, None)

    def exchange(self, requests: list[Request]) -> Report:
        self._steps += 1
        return Report([Result(request.row, [ANSWER]) for request in requests], steps=self._steps)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rows: int = 1_000_000) -> None:
    """JSON Lines in, through the chat template, the tokenizer and a real Ray actor, to parquet."""
    print("| Run | Rows | Computed | Seconds | Rows a second | Driver's peak memory |\n|" + " --- |" * 6)
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        for title, project, name, numbers in (
            ("First", small, "a", range(rows // 10)),
            ("First", large, "a", range(rows)),
            ("1% more, in a new file", large, "b", range(rows, rows + rows // 100)),
            ("1% more, appended", large, "a", range(2 * rows, 2 * rows + rows // 100)),
            ("Nothing new", large, "a", range(0)),
        ):
            _append(project / "in" / f"{name}.jsonl", numbers)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:  # so that each has its own peak
                total, computed, seconds, peak = process.submit(_run, model, project).result()
            rate = f"{computed / seconds:,.0f}" if computed == total else ""
            print(f"| {title} | {total:,} | {computed:,} | {seconds:.1f} | {rate} | {peak / 1e6:,.0f} MB |", flush=True)


def _append(path: Path, numbers: range) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    generator = random.Random(numbers.start)
    with path.open("a") as file:
        for number in numbers:
            file.write(json.dumps({"id": number, "text": " ".join(generator.choices(WORDS, k=14))}) + "\n")


def _run(model: str, project: Path) -> tuple[int, int, float, int]:
    from pipeline.cluster.connection import connect
    from pipeline.cluster.pool import ActorPool
    from shardgen import Job, run

    ActorPool.service = "benchmarks.driver:InstantEngine"
    settings: dict[str, Any] = {
        "model": {"name": model},
        "input": {"path": project / "in", "id_column": "id"},
        "prompt": {"template": "Summarise: {{ text }}"},
        "cluster": {"actors": 1, "cpus_per_actor": 1, "gpus_per_actor": 0},
        "output": {"path": project / "out"},
    }
    with connect():  # as on a cluster, Ray is running already
        summary = run(Job(**settings))
    return (
        summary.rows,
        summary.rows_computed,
        summary.seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


if __name__ == "__main__":
    typer.run(main)
