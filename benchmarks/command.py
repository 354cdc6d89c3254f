"""Runs the real command, through Ray to parquet."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers import Measurement


def run_job(model: str, rows: pa.Table | list[dict], *overrides: str) -> tuple[dict, pa.Table]:
    """The summary and the output. A list is given as JSON Lines."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = (
            Path(folder) / ("rows.jsonl" if isinstance(rows, list) else "rows.parquet"),
            Path(folder) / "out",
        )
        if isinstance(rows, list):
            source.write_text("\n".join(map(json.dumps, rows)))
        else:
            pq.write_table(rows, source)
        command = ["generate", "--model", model, "--input", str(source), "--output", str(output)]
        settings = ["cluster.gpus_per_actor=0", *overrides]
        subprocess.run([sys.executable, "-m", "shardgen", *command, *settings], stdout=sys.stderr, check=True)
        return json.loads((output / "_summary.json").read_text()), pq.read_table(output)


def run_shardgen(model: str, rows: pa.Table, *overrides: str) -> Measurement:
    summary, output = run_job(model, rows, *overrides)
    memory = max(actor["peak_memory_bytes"] for actor in summary["actors"])
    return Measurement(summary["generation_seconds"], output["generated_tokens"].to_pylist(), memory)


def seconds_to_start(model: str) -> float:
    """Until the job's record appears, which the driver writes once its first actor has loaded."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder) / "rows.jsonl", Path(folder) / "out"
        source.write_text('{"prompt": "Hello"}')
        options = ["--model", model, "--input", str(source), "--output", str(output), "decoding.max_new_tokens=1"]
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "shardgen", "generate", *options], stdout=sys.stderr) as command:
            while not (output / "_job.json").exists():
                if command.poll():
                    raise SystemExit(command.returncode)
                time.sleep(0.05)
            return time.perf_counter() - start
